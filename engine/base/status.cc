#include "engine/base/status.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"

namespace ballast {
namespace {

// The payload is the reason's byte, then the subject.
constexpr const char* kPayload = "ballast/reason";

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
    case Reason::kNone:
      break;
  }
  return absl::StatusCode::kUnknown;
}

// The length of the well-formed, printable character that `text` starts with, or 0.
size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  constexpr std::array<uint32_t, 3> kSmallest = {0xa0, 0x800, 0x10000};  // Under 0xa0: controls.
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kSmallest[length - 2] && code <= 0x10ffff && !surrogate ? length : 0;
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

absl::Status InContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status result(status.code(), Cat(context, ": ", std::string(status.message())));
  if (auto payload = status.GetPayload(kPayload)) result.SetPayload(kPayload, *std::move(payload));
  return result;
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 300;
  std::string quoted = "'";
  while (!text.empty() && quoted.size() < kLongest) {
    const size_t length = PrintableLength(text);
    if (length == 0) absl::StrAppendFormat(&quoted, "\\x%02x", static_cast<uint8_t>(text[0]));
    quoted += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return quoted + (text.empty() ? "'" : "'...");
}

std::string ByteCount(int64_t bytes) {
  if (bytes < 1024) return Cat(bytes, " bytes");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const int power = (static_cast<int>(std::bit_width(static_cast<uint64_t>(bytes))) - 1) / 10;
  const double amount = static_cast<double>(bytes) / static_cast<double>(int64_t{1} << 10 * power);
  return absl::StrFormat("%.1f %s (%d bytes)", amount, kUnits[power - 1], bytes);
}

}  // namespace ballast
