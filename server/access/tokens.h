// Bearer tokens from a file of `ROLE TOKEN` lines. Thread-safe.
//
// Only digests are kept, every one is compared in constant time, and no message quotes the file.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/caller.h"
#include "server/access/reloaded.h"
#include "server/access/role.h"

namespace ballast::server {

class Tokens {
 public:
  struct Grant {
    Role role = Role::kAnyone;
    TokenId token = kNoToken;
    bool operator==(const Grant&) const = default;
  };

  // Without a path, everyone has every role. With one, nobody has any until Reload() succeeds.
  explicit Tokens(std::string path) : path_(std::move(path)) {}

  // While the file has any fault, no token is valid.
  Reloaded Reload();

  // Of the client that sent this `authorization` header, or UNAUTHENTICATED.
  absl::StatusOr<Grant> Authenticate(std::string_view authorization) const;

  // Whether a file without faults has left it out. If it returns, it has another id.
  bool IsWithdrawn(TokenId token) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  struct Entry {
    Digest digest;
    Grant grant;
    bool operator==(const Entry&) const = default;
  };

  static Digest DigestOf(std::string_view token);
  static absl::StatusOr<Entry> ParseLine(std::string_view line);
  absl::StatusOr<std::vector<Entry>> Read() const;

  const std::string path_;
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  std::map<Digest, TokenId> ids_;  // Of the last file without faults.
  TokenId last_id_ = kNoToken;
};

}  // namespace ballast::server
