#include "engine/state/workspace.h"

#include <algorithm>
#include <utility>

#include "kernels/common.h"

namespace ballast {

int64_t Workspace::resident_bytes() const {
  int64_t bytes = pages_.empty() ? 0 : std::ssize(pages_) * pages_.front().bytes();
  for (const auto& [name, tensor] : tensors_) bytes += tensor.buffer.bytes();
  return bytes;
}

WorkspaceInfo Workspace::Describe() const {
  WorkspaceInfo info = {.id = id_,
                        .device = device_,
                        .length = length_,
                        .resident_bytes = resident_bytes(),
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

absl::StatusOr<std::vector<void*>> Workspace::PrepareAppend(const Executable& appender,
                                                            int64_t position, int64_t tokens,
                                                            Change& change) const {
  if (position != length_) {
    return Error(Reason::kWrongPosition, id_,
                 Cat("the step is at position ", position, ", but the workspace holds ", length_,
                     " tokens"));
  }
  BALLAST_RETURN_IF_ERROR(CheckAppender(appender));

  const int64_t pages = CeilDiv(length_ + tokens, kernels::kPageTokens);
  const int64_t page_bytes = appender.graph.cache.page_bytes;
  if (pages > memory_.capacity() / page_bytes) {  // Refused before it evicts anything in vain.
    return Error(Reason::kOverBudget, device_,
                 Cat(length_ + tokens, " tokens take ", pages, " pages of ", ByteCount(page_bytes),
                     ", and ", device_, " has ", ByteCount(memory_.capacity()), " in all"));
  }
  if (const int64_t added = pages - std::ssize(pages_); added > 1) {  // Likewise.
    BALLAST_RETURN_IF_ERROR(memory_.CheckShare(client_, added * DeviceMemory::Charge(page_bytes)));
  }
  std::vector<void*> addresses;
  addresses.reserve(pages);
  for (const DeviceBuffer& page : pages_) addresses.push_back(page.data());
  while (std::ssize(addresses) < pages) {
    BALLAST_ASSIGN_OR_RETURN(change.pages.emplace_back(),
                             memory_.Allocate(MemoryKind::kWorkspaces, page_bytes, client_));
    addresses.push_back(change.pages.back().data());
  }
  change.appender = &appender;
  change.tokens = tokens;
  return addresses;
}

absl::Status Workspace::CheckAppender(const Executable& appender) const {
  if (length_ == 0 || appender.serial == last_appender_) return absl::OkStatus();
  if (appender.graph.cache != layout_) {
    return absl::FailedPreconditionError(Cat("the program's ", appender.graph.cache.layers.size(),
                                             " cache(s) differ from the ", layout_.layers.size(),
                                             " that the workspace holds, in name, dtype or shape"));
  }
  const std::vector<std::string>& names = appender.program->weights();
  for (size_t i = 0; i < names.size(); ++i) {
    const auto known = versions_.find(names[i]);
    if (known != versions_.end() && known->second != appender.versions[i]) {
      return Error(Reason::kWeightReplaced, names[i],
                   Cat("weight ", Quote(names[i]),
                       " was replaced after the workspace's caches were filled: truncate it to 0"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> Workspace::PrepareKeep(const std::string& name, const TensorType& type,
                                                  Change& change) const {
  if (name.empty() || change.tensors.contains(name)) {
    return InvalidArgument("the name to keep, ", Quote(name), ", is empty or given twice");
  }
  const size_t added = std::ranges::count_if(
      change.tensors, [this](const auto& entry) { return !tensors_.contains(entry.first); });
  if (!tensors_.contains(name) && tensors_.size() + added >= max_tensors_) {
    return absl::ResourceExhaustedError(
        Cat("the workspace is full: --max_kept_tensors is ", max_tensors_));
  }
  BALLAST_ASSIGN_OR_RETURN(DeviceBuffer buffer,
                           memory_.Allocate(MemoryKind::kWorkspaces, type.bytes(), client_));
  std::byte* data = buffer.data();
  change.tensors.emplace(name, Tensor{type, std::move(buffer)});
  return data;
}

void Workspace::Commit(Change change) {
  for (auto& [name, tensor] : change.tensors) tensors_.insert_or_assign(name, std::move(tensor));
  if (change.tokens == 0) return;

  length_ += change.tokens;
  for (DeviceBuffer& page : change.pages) pages_.push_back(std::move(page));
  const Executable& appender = *change.appender;
  if (std::exchange(last_appender_, appender.serial) == appender.serial) return;
  layout_ = appender.graph.cache;
  for (size_t i = 0; i < appender.versions.size(); ++i) {
    versions_[appender.program->weights()[i]] = appender.versions[i];
  }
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
  pages_.resize(CeilDiv(length_, kernels::kPageTokens));
  if (length_ == 0) {
    layout_ = {};
    versions_.clear();
    last_appender_ = 0;
  }
  return absl::OkStatus();
}

}  // namespace ballast
