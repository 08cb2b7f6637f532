#include "engine/engine.h"

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "absl/strings/str_join.h"
#include "engine/backends/host_limits.h"
#include "engine/backends/watched_backend.h"
#include "engine/base/brief_mutex.h"
#include "engine/base/lru_cache.h"
#include "engine/passes/passes.h"
#include "engine/run/device.h"
#include "engine/run/self_test.h"
#include "engine/state/workspace_table.h"
#include "engine/weights/weights.h"

namespace ballast {

// Members are destroyed from the last to the first, and each uses only those above it.
struct Engine::State {
  State(std::vector<std::unique_ptr<Backend>> opened, EngineOptions chosen)
      : options(std::move(chosen)),
        backends(std::move(opened)),
        host_pool(*backends.front(), options.max_inflight_bytes, options.client_share),
        workspaces(options.max_workspaces, options.max_kept_tensors, options.client_share),
        programs(options.max_programs, options.run.program_cache_bytes / 4) {}

  absl::StatusOr<Device*> Named(std::string_view name) const;
  absl::StatusOr<Device*> Choose(std::string_view name, const Program* program,
                                 TokenId token) const;
  // Also borrows the request's workspace, if it has one.
  absl::StatusOr<Device*> Place(const Request& request, WorkspaceTable::Loan& workspace);
  void AddRoom(Backend& backend, Device& device);

  const EngineOptions options;
  const std::vector<std::unique_ptr<Backend>> backends;
  HostPool host_pool;
  std::vector<std::unique_ptr<Device>> devices;
  std::map<const Device*, Room> rooms;
  std::unique_ptr<Weights> weights;
  WorkspaceTable workspaces;

  BriefMutex programs_mutex;
  LruCache<std::pair<TokenId, std::string>, std::shared_ptr<const Program>> programs;
};

absl::StatusOr<Device*> Engine::State::Named(std::string_view name) const {
  std::vector<std::string> names;
  for (const std::unique_ptr<Device>& device : devices) {
    if (device->name() == name) return device.get();
    names.push_back(device->name());
  }
  return InvalidArgument("there is no device ", Quote(name), ": this server has ",
                         absl::StrJoin(names, ", "));
}

// The named device, or else the first that has all of the program's weights.
absl::StatusOr<Device*> Engine::State::Choose(std::string_view name, const Program* program,
                                              TokenId token) const {
  if (!name.empty()) return Named(name);
  if (program == nullptr || devices.size() == 1) return devices.front().get();
  for (const std::unique_ptr<Device>& device : devices) {
    if (device->WeightTypes(*program, token).ok()) return device.get();
  }
  // None has them all. The one that has the first will say which it lacks.
  for (const std::unique_ptr<Device>& device : devices) {
    if (device->cache().TypeOf(program->weights().front(), token).ok()) return device.get();
  }
  return devices.front().get();
}

absl::StatusOr<Device*> Engine::State::Place(const Request& request,
                                             WorkspaceTable::Loan& workspace) {
  if (request.workspace.empty()) {
    return Choose(request.device, request.program.get(), request.caller.token);
  }
  BALLAST_ASSIGN_OR_RETURN(workspace,
                           workspaces.Borrow(request.workspace, request.caller, request.may_wait));
  if (!request.device.empty() && request.device != workspace->device()) {
    return InvalidArgument("the request names device ", Quote(request.device),
                           ", but its workspace is on ", workspace->device());
  }
  return Named(workspace->device());
}

void Engine::State::AddRoom(Backend& backend, Device& device) {
  const int64_t swap_bytes = options.pages.max_swap_bytes.value_or(
      std::min(4 * backend.info().budget_bytes, UsableMemoryBytes() / 4 / std::ssize(backends)));
  Room& room = rooms
                   .try_emplace(&device, backend, device.memory(), options.pages.prefix_sharing,
                                swap_bytes, options.weights.room_timeout)
                   .first->second;
  device.memory().set_sharing({
      .share = options.client_share,
      .needed_by_weights =
          [&device, keeps_room = options.client_share.fraction < 1](uint64_t client) {
            return device.cache().FixedBytes() +
                   (keeps_room ? device.working_sets().BytesFor(client) : 0);
          },
      .drop_prefixes = [&room](int64_t bytes) { room.pages().DropUnheld(bytes); },
      .abandoned_bytes = [this, &room] { return workspaces.AbandonedBytes(room); },
      .delete_one_abandoned = [this,
                               &device] { return workspaces.DeleteOneAbandoned(device.name()); },
      .spare_bytes = [&room] { return room.SpareBytes(); },
      .give_up_spare = [&room](int64_t bytes) { return room.GiveUpSpare(bytes); },
  });
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(
    std::vector<std::unique_ptr<Backend>> backends, EngineOptions options) {
  if (backends.empty()) return InvalidArgument("an engine needs a device");
  for (auto& backend : backends) backend = Watched(std::move(backend), options.run.device_timeout);
  auto state = std::make_unique<State>(std::move(backends), std::move(options));
  std::vector<WeightCache*> caches;
  for (const std::unique_ptr<Backend>& backend : state->backends) {
    BALLAST_ASSIGN_OR_RETURN(state->devices.emplace_back(),
                             Device::Create(*backend, state->host_pool, state->options));
    Device& device = *state->devices.back();
    state->AddRoom(*backend, device);
    device.cache().set_bytes_in_use(
        std::bind_front(&WorkingSets::BytesFor, &device.working_sets()));
    caches.push_back(&device.cache());
  }
  BALLAST_ASSIGN_OR_RETURN(state->weights,
                           Weights::Create(std::move(caches), state->options.weights));
  return std::unique_ptr<Engine>(new Engine(std::move(state)));
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}

Engine::~Engine() = default;

Weights& Engine::weights() { return *state_->weights; }

HostPool& Engine::host_pool() { return state_->host_pool; }

absl::StatusOr<Reply> Engine::Run(const Request& request) {
  WorkspaceTable::Loan workspace;
  BALLAST_ASSIGN_OR_RETURN(Device * device, state_->Place(request, workspace));
  return device->Run(request, workspace.get());
}

std::vector<absl::StatusOr<Reply>> Engine::RunTogether(std::span<const Request> requests,
                                                       std::span<const Repeat> repeats) {
  std::vector<WorkspaceTable::Loan> workspaces;
  WeightCache::SharedLeases leases;
  std::deque<Job> jobs;
  Device* shared = nullptr;
  const auto admit = [&](const Request& request, const Repeat* repeat) -> absl::Status {
    WorkspaceTable::Loan workspace;
    BALLAST_ASSIGN_OR_RETURN(Device * device, state_->Place(request, workspace));
    if (shared != nullptr && device != shared) {
      return InvalidArgument("the workspace is on ", device->name(),
                             ", and an earlier one of the request is on ", shared->name());
    }
    shared = device;
    BALLAST_ASSIGN_OR_RETURN(Job job, device->Admit(request, workspace.get(), leases, repeat));
    workspaces.push_back(std::move(workspace));
    jobs.push_back(std::move(job));
    return absl::OkStatus();
  };

  std::vector<absl::StatusOr<Reply>> replies(requests.size());
  std::vector<size_t> places;
  std::vector<Job*> admitted;
  for (size_t i = 0; i < requests.size(); ++i) {
    absl::Status status = admit(requests[i], repeats.empty() ? nullptr : &repeats[i]);
    if (status.ok()) {
      places.push_back(i);
      admitted.push_back(&jobs.back());
    } else {
      replies[i] = std::move(status);
    }
  }
  if (admitted.empty()) return replies;
  std::vector<absl::StatusOr<Reply>> results = shared->RunTogether(admitted);
  for (size_t i = 0; i < places.size(); ++i) replies[places[i]] = std::move(results[i]);
  return replies;
}

absl::StatusOr<std::vector<NamedValueType>> Engine::StoreProgram(
    const std::shared_ptr<const Program>& program, std::string_view device, TokenId token) {
  BALLAST_ASSIGN_OR_RETURN(Device * chosen, state_->Choose(device, program.get(), token));
  BALLAST_ASSIGN_OR_RETURN(const std::vector<TensorType> types,
                           chosen->WeightTypes(*program, token));
  BALLAST_ASSIGN_OR_RETURN(auto outputs, DescribeOutputs(*program, types));
  const TokenId owner = chosen->cache().IsAnyPrivate(program->weights(), token) ? token : kNoToken;
  const std::scoped_lock lock(state_->programs_mutex);
  state_->programs.Insert({owner, program->id()}, program, program->bytes());
  return outputs;
}

absl::StatusOr<std::shared_ptr<const Program>> Engine::FindProgram(std::string_view id,
                                                                   TokenId token) {
  const std::scoped_lock lock(state_->programs_mutex);
  for (const TokenId owner : {kNoToken, token}) {
    if (const auto* program = state_->programs.Find(std::pair(owner, std::string(id))))
      return *program;
  }
  return Error(Reason::kProgramNotFound, id,
               Cat("program ", Quote(id), " is not stored: create it again"));
}

absl::StatusOr<WorkspaceInfo> Engine::CreateWorkspace(std::string_view device,
                                                      const Program* program,
                                                      std::optional<Seconds> idle_timeout,
                                                      const Caller& caller) {
  const Seconds longest = state_->options.workspace_idle_timeout;
  const Seconds timeout = idle_timeout.value_or(longest);
  if (timeout <= Seconds(0) || timeout > longest) {
    return InvalidArgument("the idle timeout is ", timeout.count(),
                           " s, and must be positive and at most --workspace_idle_timeout, ",
                           longest.count(), " s");
  }
  BALLAST_ASSIGN_OR_RETURN(Device * chosen, state_->Choose(device, program, caller.token));
  return state_->workspaces.Create(state_->rooms.at(chosen), timeout, caller);
}

absl::StatusOr<WorkspaceInfo> Engine::ForkWorkspace(std::string_view id, const Caller& caller) {
  return state_->workspaces.Fork(id, caller);
}

absl::StatusOr<WorkspaceInfo> Engine::GetWorkspace(std::string_view id, const Caller& caller) {
  BALLAST_ASSIGN_OR_RETURN(const auto workspace, state_->workspaces.Borrow(id, caller));
  return workspace->Describe();
}

absl::StatusOr<WorkspaceInfo> Engine::TruncateWorkspace(std::string_view id,
                                                        std::optional<int64_t> length,
                                                        std::span<const std::string> drop_tensors,
                                                        const Caller& caller) {
  BALLAST_ASSIGN_OR_RETURN(const auto workspace, state_->workspaces.Borrow(id, caller));
  BALLAST_RETURN_IF_ERROR(workspace->Truncate(length, drop_tensors));
  return workspace->Describe();
}

absl::Status Engine::DeleteWorkspace(std::string_view id) { return state_->workspaces.Delete(id); }

std::vector<WorkspaceSummary> Engine::ListWorkspaces(std::string_view after, size_t count) {
  return state_->workspaces.List(after, count);
}

absl::Status Engine::SelfTest() {
  for (const std::unique_ptr<Device>& device : state_->devices) {
    BALLAST_RETURN_IF_ERROR(InContext(Cat(device->name(), " failed its self-test"),
                                      ballast::SelfTest(*device, state_->host_pool)));
  }
  return absl::OkStatus();
}

void Engine::DeleteIdleWorkspaces() {
  state_->workspaces.DeleteIdle();
  for (auto& [device, room] : state_->rooms) room.Trim(state_->options.workspace_idle_timeout);
}

absl::Status Engine::Health() {
  for (const std::unique_ptr<Backend>& backend : state_->backends) {
    BALLAST_RETURN_IF_ERROR(backend->Health());
  }
  return absl::OkStatus();
}

std::vector<DeviceStats> Engine::Stats() {
  std::vector<DeviceStats> all;
  for (const std::unique_ptr<Device>& device : state_->devices) {
    all.push_back(device->Stats());
    all.back().pages = state_->rooms.at(device.get()).stats();
    all.back().workspaces = state_->workspaces.CountOn(device->name());
  }
  return all;
}

}  // namespace ballast
