// Errors. Everything in the engine that can fail returns an absl::Status whose code and message are
// fit to show to the client.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define BALLAST_RETURN_IF_ERROR(expression)                                                      \
  do {                                                                                           \
    if (absl::Status ballast_status = (expression); !ballast_status.ok()) return ballast_status; \
  } while (false)

// BALLAST_ASSIGN_OR_RETURN(auto value, FunctionReturningStatusOr());
#define BALLAST_ASSIGN_OR_RETURN(target, ...) \
  BALLAST_ASSIGN_VIA(BALLAST_JOIN(ballast_result_, __LINE__), target, __VA_ARGS__)
#define BALLAST_ASSIGN_VIA(result, target, ...)          \
  auto result = (__VA_ARGS__);                           \
  if (!(result).ok()) return std::move(result).status(); \
  target = *std::move(result)
#define BALLAST_JOIN(a, b) BALLAST_JOIN_EXPANDED(a, b)
#define BALLAST_JOIN_EXPANDED(a, b) a##b

namespace ballast {

// The values, and the code that goes with each, are those of ballast.v1.ErrorReason.
enum class Reason : uint8_t {
  kNone,
  kWeightNotFound,
  kProgramNotFound,
  kWorkspaceLost,
  kTensorNotFound,
  kWrongPosition,
  kWeightReplaced,
  kSourceChanged,
  kOverBudget,
  kOverloaded,
  kDeviceFailed,
  kNameTaken,
};

// An error that a program can act on. `subject` names the weight, workspace or such.
absl::Status Error(Reason reason, std::string_view subject, std::string_view message);
Reason ReasonOf(const absl::Status& status);
std::string SubjectOf(const absl::Status& status);

// What a std::bad_alloc becomes. It allocates nothing.
absl::Status HostOutOfMemory();

// `status` with "context: " before its message.
absl::Status InContext(std::string_view context, const absl::Status& status);

// Text from a client or a file, made safe for a message or a log line: in single quotes, with
// control characters and broken UTF-8 escaped, and cut short if very long.
std::string Quote(std::string_view text);

// Such as "48.0 MiB (50331648 bytes)".
std::string ByteCount(int64_t bytes);

namespace internal {

// The distributions' Abseil has a string_view of its own, which std::string_view does not become.
inline absl::string_view Printable(std::string_view text) { return {text.data(), text.size()}; }
template <class T>
  requires(!std::is_convertible_v<const T&, std::string_view>)
const T& Printable(const T& part) {
  return part;  // NOLINT(bugprone-return-const-ref-from-parameter): used within one expression.
}

}  // namespace internal

// absl::StrCat that also takes std::string_view.
template <class... Parts>
std::string Cat(const Parts&... parts) {
  return absl::StrCat(internal::Printable(parts)...);
}

template <class... Parts>
absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(Cat(parts...));
}

}  // namespace ballast
