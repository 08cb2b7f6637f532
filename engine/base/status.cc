#include "engine/base/status.h"

#include <array>
#include <bit>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "engine/base/text.h"

namespace ballast {
namespace {

// The payload is the reason's byte, then the subject.
constexpr const char* kPayload = "ballast/reason";

const absl::Status kHostOutOfMemory = absl::ResourceExhaustedError("the host ran out of memory");

absl::StatusCode CodeFor(Reason reason) {
  switch (reason) {
    case Reason::kWeightNotFound:
    case Reason::kProgramNotFound:
    case Reason::kWorkspaceLost:
    case Reason::kTensorNotFound:
      return absl::StatusCode::kNotFound;
    case Reason::kWrongPosition:
    case Reason::kWeightReplaced:
    case Reason::kSourceChanged:
      return absl::StatusCode::kFailedPrecondition;
    case Reason::kOverBudget:
    case Reason::kOverloaded:
      return absl::StatusCode::kResourceExhausted;
    case Reason::kDeviceFailed:
      return absl::StatusCode::kUnavailable;
    case Reason::kNameTaken:
      return absl::StatusCode::kAlreadyExists;
    case Reason::kNone:
      break;
  }
  return absl::StatusCode::kUnknown;
}

}  // namespace

absl::Status Error(Reason reason, std::string_view subject, std::string_view message) {
  absl::Status status(CodeFor(reason), internal::Printable(message));
  status.SetPayload(kPayload, absl::Cord(static_cast<char>(reason) + std::string(subject)));
  return status;
}

Reason ReasonOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kPayload);
  return payload ? static_cast<Reason>((*payload)[0]) : Reason::kNone;
}

std::string SubjectOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kPayload);
  return payload ? std::string(*payload).substr(1) : "";
}

absl::Status HostOutOfMemory() { return kHostOutOfMemory; }

absl::Status InContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status result(status.code(), Cat(context, ": ", std::string(status.message())));
  if (auto payload = status.GetPayload(kPayload)) result.SetPayload(kPayload, *std::move(payload));
  return result;
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 300;
  const std::string shown(Shortened(text, kLongest));
  const bool printable = IsUtf8(shown) && !HasWideControl(shown);
  const std::string escaped = printable ? absl::Utf8SafeCHexEscape(shown) : absl::CHexEscape(shown);
  return Cat("'", absl::StrReplaceAll(escaped, {{"\\\"", "\""}}), shown == text ? "'" : "'...");
}

std::string ByteCount(int64_t bytes) {
  if (bytes < 1024) return Cat(bytes, " bytes");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const int power = (static_cast<int>(std::bit_width(static_cast<uint64_t>(bytes))) - 1) / 10;
  const double amount = static_cast<double>(bytes) / static_cast<double>(int64_t{1} << 10 * power);
  return absl::StrFormat("%.1f %s (%d bytes)", amount, kUnits[power - 1], bytes);
}

}  // namespace ballast
