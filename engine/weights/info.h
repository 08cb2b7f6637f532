// How a weight is described and chosen. The fields are those of ballast/v1/weights.proto.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/base/caller.h"
#include "engine/base/tensor.h"

namespace ballast {

struct WeightInfo {
  std::string name;
  std::string device;
  TensorType type;  // Its bytes() are the size as uploaded, or in its file.
  int64_t resident_bytes = 0;
  bool resident = false;
  bool pinned = false;
  bool restorable = false;
  uint64_t generation = 0;
  std::string path;
  std::string sha256;
  std::string version;
  bool is_private = false;
};

struct Access {
  TokenId token = kNoToken;
  bool may_manage = true;  // If not, it may change only its private weights.
};

struct WeightSelector {
  std::vector<std::string> names;
  std::optional<std::string> prefix;
  std::string device;  // Empty: every device.
};

}  // namespace ballast
