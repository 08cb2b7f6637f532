// The two checksums: SHA-256 names an upload's contents, and CRC-32, which can be taken of pieces
// in parallel, guards everything that is read back from a disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "engine/base/tensor.h"

struct evp_md_ctx_st;

namespace ballast {

// Of `data` following bytes whose CRC is `before`.
uint32_t Crc32(std::span<const std::byte> data, uint32_t before = 0);
uint32_t JoinCrc32(uint32_t first, uint32_t second, int64_t second_bytes);

// SHA-256 of the type's text, a newline and the bytes.
class UploadChecksum {
 public:
  static constexpr size_t kDigits = 64;

  static bool IsWellFormed(std::string_view text);

  explicit UploadChecksum(const TensorType& type);

  void Add(std::span<const std::byte> data);
  absl::StatusOr<std::string> Finish();  // In lower-case hex.

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
  bool ok_;
};

}  // namespace ballast
