// Whose a name is, and so what a load may do with it.
//
// A name belongs to the model that it was loaded from, however the path is spelt and whatever has
// happened to the file since. Bytes are compared by version, so a load that brings the bytes that a
// name has already disturbs nobody. For one load, on one thread.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/io/model.h"
#include "engine/weights/catalog.h"
#include "engine/weights/weights.h"

namespace ballast {

// What a load does with one name on one device.
enum class NameAction : uint8_t {
  kPut,      // It is free, or its weight is replaced.
  kKeep,     // It has these bytes.
  kRefresh,  // It has these bytes, which are no longer where its origin says.
  kAdopt,    // It has these bytes from another file, and the load takes it over.
  kYield,    // It has other bytes, and a preload leaves them.
};

class Ownership {
 public:
  // Each must outlive this.
  Ownership(const Catalog& catalog, const Model& model, const LoadRequest& request);

  // Whether `held` was loaded from this model, and quantized as `wanted` is.
  bool Owns(const WeightSpec& held, const WeightSpec& wanted);

  // If it is, `wanted` keeps the path that first led to the file, so that the name does not come to
  // follow a link which may later lead elsewhere.
  void Inherit(const WeightSpec& held, WeightSpec& wanted);

  // Gives a CRC to each of `specs` that must be compared with a weight of its name. Only those
  // whose file's stamp has changed are read.
  absl::Status Checksum(std::span<WeightSpec> specs, const Caller& caller);

  // After Checksum(). Reason::kNameTaken if the name is another's.
  absl::StatusOr<NameAction> Decide(const WeightCache::Found& held, const WeightSpec& wanted);

  // Those under which one of `caches` has all of `specs` from this model, in order.
  std::vector<std::string> LoadedPrefixes(std::span<WeightCache* const> caches,
                                          std::span<const WeightSpec> specs);

 private:
  using FileId = std::pair<uint64_t, uint64_t>;  // Its file system, and its inode there.

  std::optional<std::string> Resolved(const std::string& path) const;
  std::optional<FileId> IdOf(const std::string& path);
  bool IsFromThisModel(const WeightSpec& held);
  bool MayReplace(const WeightSpec& held, const WeightSpec& wanted);
  bool HasLeftItsFile(const WeightSpec& held);

  const Catalog& catalog_;
  const LoadRequest& request_;
  const std::optional<std::string> named_;  // What the request's path leads to.
  std::set<FileId> files_;

  // So that the disk is asked once for each path, and not for each tensor.
  std::map<std::pair<std::string, std::string>, bool> from_this_model_;  // By path and file.
  std::map<std::string, std::optional<FileStamp>> stamps_;
  std::map<std::string, std::optional<FileId>> ids_;
};

}  // namespace ballast
