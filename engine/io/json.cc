#include "engine/io/json.h"

namespace ballast {
namespace {

// A parsed value takes about 100 bytes of memory, however short its text.
constexpr int64_t kMaxJsonValues = 2'500'000;
constexpr int kMaxJsonDepth = 32;

absl::Status CheckJsonLimits(std::string_view text) {
  int64_t values = 0;
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      if (c == '\\') ++i;
      continue;
    }
    if (c == '[' || c == '{') ++depth;
    if (c == ']' || c == '}') --depth;
    if (c == '[' || c == '{' || c == ',') ++values;
    if (depth > kMaxJsonDepth || values > kMaxJsonValues) {
      return InvalidArgument("its JSON nests over ", kMaxJsonDepth, " deep or has over ",
                             kMaxJsonValues, " values");
    }
  }
  return absl::OkStatus();
}

}  // namespace

// The parser itself skips a byte-order mark.
absl::StatusOr<Json> ParseObject(std::string_view text) {
  BALLAST_RETURN_IF_ERROR(CheckJsonLimits(text));
  try {
    Json json = Json::parse(text);
    if (!json.is_object()) return InvalidArgument("its JSON is not an object");
    return json;
  } catch (const Json::exception& error) {
    return InvalidArgument("its JSON is damaged or cut short: ", Quote(error.what()));
  }
}

const Json& Member(const Json& object, const char* key) {
  static const Json kNull;
  const auto member = object.find(key);
  return member == object.end() ? kNull : *member;
}

}  // namespace ballast
