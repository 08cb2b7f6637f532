// Bearer tokens from a file of `ROLE TOKEN` lines. Thread-safe.
//
// Only digests are kept, every one is compared in constant time, and no message quotes the file.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/access/reloaded.h"
#include "server/access/role.h"

namespace ballast::server {

class Tokens {
 public:
  // Without a path, everyone has every role. With one, nobody has any until Reload() succeeds.
  explicit Tokens(std::string path) : path_(std::move(path)) {}

  // While the file has any fault, no token is valid.
  Reloaded Reload();

  // The role of the client that sent this `authorization` header, or UNAUTHENTICATED.
  absl::StatusOr<Role> Authenticate(std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  struct Entry {
    Digest digest;
    Role role;
    bool operator==(const Entry&) const = default;
  };

  static Digest DigestOf(std::string_view token);
  static absl::StatusOr<Entry> ParseLine(std::string_view line);
  absl::StatusOr<std::vector<Entry>> Read() const;

  const std::string path_;
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace ballast::server
