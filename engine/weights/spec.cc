#include "engine/weights/spec.h"

#include "absl/strings/str_format.h"
#include "engine/weights/checksum.h"

namespace ballast {

std::string WeightSpec::Version() const {
  if (!crc) return "";
  std::string form = type.ToString();
  if (origin && origin->big_endian) form += " big-endian";
  if (origin && origin->quantized_from) form += Cat(" from ", Info(*origin->quantized_from).name);
  return absl::StrFormat("%08x%08x", *crc, Crc32(BytesOf(form)));
}

}  // namespace ballast
