// JSON from a file, which is untrusted.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "engine/base/status.h"

namespace ballast {

using Json = nlohmann::json;

// It is refused before it is parsed if it nests deeply or has millions of values.
absl::StatusOr<Json> ParseObject(std::string_view text);

// Null if `object` is not one, or lacks `key`.
const Json& Member(const Json& object, const char* key);

}  // namespace ballast
