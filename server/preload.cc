#include "server/preload.h"

#include <filesystem>
#include <map>

#include "absl/strings/str_format.h"

namespace ballast::server {
namespace {

LoadRequest ParseEntry(const std::string& entry) {
  const size_t equals = entry.find('=');
  if (equals == std::string::npos) return {.path = entry};
  return {.path = entry.substr(equals + 1), .prefix = entry.substr(0, equals)};
}

// A relative path is a root's, as a client's is. But this one was typed in a shell, so it may also
// be the working directory's.
absl::StatusOr<LoadResult> Load(Weights& weights, LoadRequest request, const Caller& caller) {
  absl::StatusOr<LoadResult> result = weights.Load(request, caller);
  std::error_code error;
  const bool not_in_a_root =
      absl::IsNotFound(result.status()) || absl::IsPermissionDenied(result.status());
  if (!not_in_a_root || !std::filesystem::exists(request.path, error)) return result;
  request.path = std::filesystem::absolute(request.path, error);
  return weights.Load(request, caller);
}

// Before anything is loaded, so that a start that is refused leaves the store as it was.
absl::Status CheckNamesAreDistinct(Weights& weights, const Options& options, const Caller& caller) {
  if (options.preload.size() < 2) return absl::OkStatus();
  std::map<std::string, std::pair<std::string, std::string_view>> owners;  // Source and entry.
  for (const std::string& entry : options.preload) {
    LoadRequest request = ParseEntry(entry);
    request.validate_only = true;
    const absl::StatusOr<LoadResult> result = Load(weights, request, caller);
    if (!result.ok()) return InContext(Cat("--preload ", Quote(entry)), result.status());
    for (const WeightInfo& weight : result->weights) {
      const auto& [source, other] =
          owners.try_emplace(weight.name, result->source, entry).first->second;
      if (source == result->source) continue;
      return InvalidArgument("--preload ", Quote(other), " and ", Quote(entry),
                             " would both be loaded as ", Quote(weight.name),
                             ": give each a prefix of its own, as in a/=", request.path);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Preload(Weights& weights, const Options& options, const Caller& caller) {
  BALLAST_RETURN_IF_ERROR(CheckNamesAreDistinct(weights, options, caller));
  for (const std::string& entry : options.preload) {
    const Clock::time_point start = Clock::now();
    LoadRequest request = ParseEntry(entry);
    request.devices = options.preload_devices;
    request.preload = true;
    const absl::StatusOr<LoadResult> result = Load(weights, request, caller);
    if (!result.ok()) return InContext(Cat("--preload ", Quote(entry)), result.status());
    for (const LoadResult::Skipped& skipped : result->skipped) {
      Log(Level::kWarning, "skipped tensor ", Quote(skipped.name), ": ", skipped.reason);
    }
    Log(Level::kInfo, "loaded ", result->weights.size(), " weights, ",
        ByteCount(result->total_bytes), ", from ", Quote(request.path),
        absl::StrFormat(" in %.2f s", Seconds(Clock::now() - start).count()));
  }
  return absl::OkStatus();
}

}  // namespace ballast::server
