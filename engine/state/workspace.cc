#include "engine/state/workspace.h"

#include <algorithm>
#include <utility>

#include "kernels/common.h"

namespace ballast {
namespace {

// As a rule it is one of the two, which saves copying hundreds of names for each new text.
std::shared_ptr<const WeightVersions> Union(const std::shared_ptr<const WeightVersions>& known,
                                            const std::shared_ptr<const WeightVersions>& more) {
  if (known == nullptr) return more;
  if (std::ranges::includes(*known, *more)) return known;
  auto all = std::make_shared<WeightVersions>(*known);
  all->insert(more->begin(), more->end());
  return all;
}

}  // namespace

using kernels::kPageTokens;

Endpoint Workspace::Tensor::endpoint() const {
  if (page) return {.data = page->on_device.data(), .on_host = false};
  return {.data = indices.data(), .on_host = true};
}

Workspace::Workspace(std::string id, Room& room, Seconds idle_timeout, size_t max_tensors)
    : id_(std::move(id)), room_(room), idle_timeout_(idle_timeout), max_tensors_(max_tensors) {
  room_.Register(tenant_);
}

Workspace::Workspace(std::string id, const Workspace& parent, uint64_t client)
    : id_(std::move(id)),
      room_(parent.room_),
      idle_timeout_(parent.idle_timeout_),
      max_tensors_(parent.max_tensors_),
      length_(parent.length_),
      filler_(parent.filler_) {
  ChargeTo(client);
  room_.Register(tenant_, &parent.tenant_);
  KvPages& pages = room_.pages();
  for (const KvPages::Ref& page : parent.pages_) pages_.push_back(pages.Share(tenant_, page));
  for (const auto& [name, kept] : parent.tensors_) {
    tensors_[name] = {kept.type, kept.page ? pages.Share(tenant_, kept.page) : KvPages::Ref(),
                      kept.indices, kept.digest};
  }
}

Workspace::~Workspace() { ShortenTo(0); }

// From the end, so that a prefix outlasts what follows it.
void Workspace::ShortenTo(size_t pages) {
  while (pages_.size() > pages) pages_.pop_back();
}

WorkspaceInfo Workspace::Describe() const {
  const KvPages::Holdings held = holdings();
  WorkspaceInfo info = {.id = id_,
                        .device = device(),
                        .length = length_,
                        .resident_bytes = held.device_bytes,
                        .swapped_bytes = held.host_bytes,
                        .idle_timeout = idle_timeout_};
  for (const auto& [name, tensor] : tensors_) info.tensors.push_back({name, tensor.type});
  return info;
}

absl::StatusOr<const Workspace::Tensor*> Workspace::Find(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    return Error(Reason::kTensorNotFound, name, Cat("the workspace keeps no tensor ", Quote(name)));
  }
  return &found->second;
}

absl::Status Workspace::PrepareAppend(const Executable& appender, const Request& request,
                                      const Arguments& arguments, Change& change) {
  if (*request.position != length_) {
    return Error(Reason::kWrongPosition, id_,
                 Cat("the step is at position ", *request.position, ", but the workspace holds ",
                     length_, " tokens"));
  }
  BALLAST_RETURN_IF_ERROR(CheckAppender(appender));
  const int64_t end = length_ + arguments.shape.tokens;
  const int64_t count = CeilDiv(end, kPageTokens);
  const int64_t page_bytes = appender.graph.cache.page_bytes;
  if (const int64_t capacity = room_.memory().capacity(); count > capacity / page_bytes) {
    return Error(Reason::kOverBudget, device(),
                 Cat(end, " tokens take ", count, " pages of ", ByteCount(page_bytes), ", and ",
                     device(), " has ", ByteCount(capacity), " in all"));
  }
  change.appender = &appender;
  change.tokens = arguments.shape.tokens;
  change.pages_kept = pages_.size();
  if (change.tokens == 0) return absl::OkStatus();

  const int64_t first = length_ / kPageTokens;
  change.labels.resize(count - first);
  if (CanTrace(appender)) {
    BALLAST_ASSIGN_OR_RETURN(const StepOrigins origins, OriginsOf(appender, request, arguments));
    BALLAST_RETURN_IF_ERROR(Trace(origins, change));
  }
  KvPages& pages = room_.pages();
  // The last token is computed, for the outputs, and so is the rest of its page.
  for (int64_t index = first; appender.recipe.skips && index < count - 1; ++index) {
    KvPages::Ref found = pages.Find(tenant_, change.labels[index - first].key);
    if (!found) break;
    change.pages.push_back(std::move(found));
    change.reused = (index + 1) * kPageTokens - length_;
  }
  // A listed page is worth a copy, unless there is no room for one.
  const bool in_place = change.reused == 0 && first < std::ssize(pages_) &&
                        (pages.MakeWritable(pages_.back(), /*unlist=*/false) ||
                         (!room_.HasFree(tenant_.client, (count - first) * pages_.back()->bytes) &&
                          pages.MakeWritable(pages_.back(), /*unlist=*/true)));
  if (!in_place) change.pages_kept = first;
  while (std::cmp_less(change.pages_kept + change.pages.size(), count)) {
    change.pages.push_back(pages.New(tenant_, page_bytes, /*movable=*/true));
  }
  return absl::OkStatus();
}

int64_t Workspace::PrepareSteps(int64_t steps, Change& change) {
  const int64_t page_bytes = change.appender->graph.cache.page_bytes;
  const int64_t held = CeilDiv(length_ + 1, kPageTokens);
  const int64_t more = CeilDiv(length_ + steps, kPageTokens) - held;
  if (more > 0 && !room_.HasFree(tenant_.client, (more + std::ssize(change.pages)) * page_bytes)) {
    return held * kPageTokens - length_;
  }
  for (int64_t i = 0; i < more; ++i) {
    change.pages.push_back(room_.pages().New(tenant_, page_bytes, /*movable=*/true));
  }
  return steps;
}

void Workspace::SettleSteps(const Request& request, const Arguments& arguments, bool is_traceable,
                            Change& change) const {
  change.tokens = arguments.shape.tokens;
  const int64_t count = CeilDiv(length_ + change.tokens, kPageTokens);
  change.pages.resize(count - change.pages_kept);
  change.labels.assign(count - length_ / kPageTokens, {});
  if (!is_traceable || !CanTrace(*change.appender)) return;
  const absl::StatusOr<StepOrigins> origins = OriginsOf(*change.appender, request, arguments);
  if (origins.ok())
    Trace(*origins, change).IgnoreError();  // A page without a key is only not shared.
}

absl::Status Workspace::CheckAppender(const Executable& appender) const {
  if (length_ == 0 || appender.serial == filler_.last_appender) return absl::OkStatus();
  if (appender.graph.cache != filler_.layout) {
    return absl::FailedPreconditionError(
        Cat("the program's ", appender.graph.cache.layers.size(), " cache(s) differ from the ",
            filler_.layout.layers.size(), " that the workspace holds, in name, dtype or shape"));
  }
  for (const auto& [name, version] : *appender.versions) {
    const auto known = filler_.versions->find(name);
    if (known != filler_.versions->end() && known->second != version) {
      return Error(Reason::kWeightReplaced, name,
                   Cat("weight ", Quote(name),
                       " was replaced after the workspace's caches were filled: truncate it to 0"));
    }
  }
  return absl::OkStatus();
}

absl::Status Workspace::PrepareKeep(const std::string& name, const TensorType& type,
                                    Change& change) {
  if (name.empty() || change.tensors.contains(name)) {
    return InvalidArgument("the name to keep, ", Quote(name), ", is empty or given twice");
  }
  const size_t added = std::ranges::count_if(
      change.tensors, [this](const auto& entry) { return !tensors_.contains(entry.first); });
  if (!tensors_.contains(name) && tensors_.size() + added >= max_tensors_) {
    return absl::ResourceExhaustedError(
        Cat("the workspace is full: --max_kept_tensors is ", max_tensors_));
  }
  Tensor& tensor = change.tensors[name] = {.type = type};
  if (!IsIndex(type.dtype()) || type.bytes() > std::ssize(tensor.indices)) {
    tensor.page = room_.pages().New(tenant_, type.bytes(), /*movable=*/false);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<void*>> Workspace::Enter(const Request& request, Change& change) {
  std::vector<Page*> needed;
  needed.reserve(pages_.size() + change.pages.size());
  for (const auto& [name, tensor] : change.tensors) {
    if (tensor.page) needed.push_back(tensor.page.get());
  }
  std::vector<void*> addresses;
  if (change.appender == nullptr && needed.empty()) return addresses;
  for (const KvPages::Ref& page : pages_) needed.push_back(page.get());
  for (const KvPages::Ref& page : change.pages) {
    // After a truncate, the page that was found can be the one that it replaces.
    if (pages_.empty() || page != pages_.back()) needed.push_back(page.get());
  }
  BALLAST_ASSIGN_OR_RETURN(change.stay,
                           room_.Enter(tenant_, needed, request.caller, request.may_wait));
  if (change.appender == nullptr) return addresses;

  if (change.pages_kept < pages_.size() && change.reused == 0) {
    BALLAST_RETURN_IF_ERROR(room_.backend().CopyAside(change.pages.front()->on_device.data(),
                                                      pages_.back()->on_device.data(),
                                                      filler_.layout.page_bytes));
  }
  addresses.reserve(change.pages_kept + change.pages.size());
  for (size_t i = 0; i < change.pages_kept; ++i) addresses.push_back(pages_[i]->on_device.data());
  for (const KvPages::Ref& page : change.pages) addresses.push_back(page->on_device.data());
  return addresses;
}

void Workspace::Commit(Change change) {
  for (auto& [name, tensor] : change.tensors) tensors_.insert_or_assign(name, std::move(tensor));
  if (change.tokens == 0) return;

  ShortenTo(change.pages_kept);
  for (KvPages::Ref& page : change.pages) pages_.push_back(std::move(page));
  const int64_t first = length_ / kPageTokens;
  for (int64_t index = (length_ + change.reused) / kPageTokens; index < std::ssize(pages_);
       ++index) {
    Change::Label& label = change.labels[index - first];
    room_.pages().Label(pages_[index], std::move(label.origins), std::move(label.key));
  }
  length_ += change.tokens;
  room_.CountAppended(change.tokens, change.reused);

  const Executable& appender = *change.appender;
  if (std::exchange(filler_.last_appender, appender.serial) == appender.serial) return;
  filler_.layout = appender.graph.cache;
  filler_.versions = Union(filler_.versions, appender.versions);
}

absl::Status Workspace::Truncate(std::optional<int64_t> length,
                                 std::span<const std::string> drop_tensors) {
  const int64_t wanted = length.value_or(length_);
  if (wanted < 0 || wanted > length_) {
    return absl::OutOfRangeError(
        Cat("cannot truncate to ", wanted, " tokens: the workspace holds ", length_));
  }
  for (const std::string& name : drop_tensors) tensors_.erase(name);
  length_ = wanted;
  ShortenTo(CeilDiv(length_, kPageTokens));
  if (length_ == 0) filler_ = {};
  return absl::OkStatus();
}

}  // namespace ballast
