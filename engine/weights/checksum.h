// The two checksums: SHA-256 names an upload's file and a model's settings. CRC-32, which can be
// taken of pieces in parallel, gives each weight its version and guards what is read from a disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "engine/base/status.h"

struct evp_md_ctx_st;

namespace ballast {

// Of `data` following bytes whose CRC is `before`.
uint32_t Crc32(std::span<const std::byte> data, uint32_t before = 0);
uint32_t JoinCrc32(uint32_t first, uint32_t second, int64_t second_bytes);

class Sha256 {
 public:
  static constexpr size_t kDigits = 64;

  static bool IsWellFormed(std::string_view text);

  Sha256();

  void Add(std::span<const std::byte> data);
  absl::StatusOr<std::string> Finish();  // In lower-case hex.

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
  bool ok_;
};

}  // namespace ballast
