#include "server/access/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "engine/base/status.h"
#include "server/config/text_file.h"
#include "server/config/values.h"

namespace ballast::server {
namespace {

// The first word of `text` in lower case, and the rest.
std::pair<std::string, std::string_view> SplitWord(std::string_view text) {
  const size_t end = std::min(text.find_first_of(" \t"), text.size());
  return {absl::AsciiStrToLower(std::string(text.substr(0, end))), Trim(text.substr(end))};
}

}  // namespace

Tokens::Digest Tokens::DigestOf(std::string_view token) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::StatusOr<Tokens::Entry> Tokens::ParseLine(std::string_view line) {
  const auto [role, rest] = SplitWord(line);
  const std::string_view token = Unquote(rest);
  if ((role != "compute" && role != "manage") || token.empty()) {
    return InvalidArgument("expected `compute TOKEN` or `manage TOKEN`");
  }
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return InvalidArgument("a token must be printable ASCII without spaces");
  }
  return Entry{DigestOf(token), {role == "manage" ? Role::kManage : Role::kCompute}};
}

absl::StatusOr<std::vector<Tokens::Entry>> Tokens::Read() const {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<Line> lines, ReadLines(path_));
  std::vector<Entry> entries;
  for (const Line& line : lines) {
    absl::StatusOr<Entry> entry = ParseLine(line.text);
    if (!entry.ok()) return InContext(Cat(Quote(path_), ", line ", line.number), entry.status());
    entries.push_back(*entry);
  }
  if (entries.empty()) return InvalidArgument(Quote(path_), " holds no tokens");
  return entries;
}

Reloaded Tokens::Reload() {
  if (path_.empty()) return {};
  const absl::StatusOr<std::vector<Entry>> read = Read();
  std::vector<Entry> entries = read.value_or(std::vector<Entry>());
  const std::scoped_lock lock(mutex_);
  std::map<Digest, TokenId> ids;
  for (Entry& entry : entries) {
    const auto known = ids_.find(entry.digest);
    const TokenId id = known != ids_.end() ? known->second : ++last_id_;
    entry.grant.token = ids.emplace(entry.digest, id).first->second;
  }
  if (read.ok()) ids_ = std::move(ids);
  entries_.swap(entries);
  return {.changed = entries_ != entries, .fault = InContext("--token_file", read.status())};
}

absl::StatusOr<Tokens::Grant> Tokens::Authenticate(std::string_view authorization) const {
  if (path_.empty()) return Grant{Role::kManage, kNoToken + 1};
  const auto [scheme, token] = SplitWord(Trim(authorization));
  if (scheme != "bearer") {
    return absl::UnauthenticatedError("this server needs the header `authorization: Bearer TOKEN`");
  }
  const Digest digest = DigestOf(token);
  Grant grant;
  const std::scoped_lock lock(mutex_);
  if (entries_.empty()) {
    return absl::UnauthenticatedError("no token is valid: the server cannot use its token file");
  }
  for (const Entry& entry : entries_) {
    const bool equal = CRYPTO_memcmp(entry.digest.data(), digest.data(), digest.size()) == 0;
    if (equal && entry.grant.role > grant.role) grant = entry.grant;
  }
  if (grant.role == Role::kAnyone) return absl::UnauthenticatedError("the token is not valid");
  return grant;
}

bool Tokens::IsWithdrawn(TokenId token) const {
  const std::scoped_lock lock(mutex_);
  return !path_.empty() &&
         std::ranges::none_of(ids_, [&](const auto& known) { return known.second == token; });
}

}  // namespace ballast::server
