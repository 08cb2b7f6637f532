#include "engine/weights/checksum.h"

#include <isa-l/crc.h>
#include <openssl/evp.h>
#include <zlib.h>

#include <array>

#include "absl/strings/escaping.h"

namespace ballast {

uint32_t Crc32(std::span<const std::byte> data, uint32_t before) {
  // The same sum as zlib's, which is too slow to keep up with an upload.
  return crc32_gzip_refl(before, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

uint32_t JoinCrc32(uint32_t first, uint32_t second, int64_t second_bytes) {
  return crc32_combine(first, second, second_bytes);
}

bool Sha256::IsWellFormed(std::string_view text) {
  return text.size() == kDigits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

Sha256::Sha256()
    : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free),
      ok_(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1) {}

void Sha256::Add(std::span<const std::byte> data) {
  ok_ = ok_ && EVP_DigestUpdate(context_.get(), data.data(), data.size()) == 1;
}

absl::StatusOr<std::string> Sha256::Finish() {
  std::array<unsigned char, kDigits / 2> digest;
  if (!ok_ || EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) != 1) {
    return absl::InternalError("OpenSSL could not compute a SHA-256");
  }
  return absl::BytesToHexString(std::string(digest.begin(), digest.end()));
}

}  // namespace ballast
