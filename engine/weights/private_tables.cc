#include "engine/weights/private_tables.h"

#include <algorithm>

namespace ballast {

const WeightTable* PrivateTables::Find(TokenId owner) const {
  const auto found = spaces_.find(owner);
  return found == spaces_.end() ? nullptr : &found->second.table;
}

std::vector<TokenId> PrivateTables::owners() const {
  std::vector<TokenId> owners;
  owners.reserve(spaces_.size());
  for (const auto& [owner, space] : spaces_) owners.push_back(owner);
  return owners;
}

int64_t PrivateTables::bytes() const {
  int64_t bytes = 0;
  for (const auto& [owner, space] : spaces_) bytes += space.table.fixed_bytes();
  return bytes;
}

absl::Status PrivateTables::Reserve(TokenId owner, std::string_view name, int64_t bytes,
                                    bool bounded) {
  Space& space = spaces_[owner];
  space.bounded = bounded;
  if (bounded) BALLAST_RETURN_IF_ERROR(CheckLimits(space, name, bytes));
  space.reserved_bytes += bytes;
  ++space.uploads;
  return absl::OkStatus();
}

void PrivateTables::Release(TokenId owner, int64_t bytes) {
  Space& space = spaces_.at(owner);
  space.reserved_bytes -= bytes;
  --space.uploads;
}

void PrivateTables::Tidy() {
  std::erase_if(spaces_, [](const auto& item) {
    return item.second.uploads == 0 && item.second.table.entries().empty();
  });
}

absl::Status PrivateTables::CheckLimits(const Space& space, std::string_view name,
                                        int64_t bytes) const {
  const WeightTable::Entry* replaced = space.table.Find(name);
  if (!replaced && std::ssize(space.table.entries()) + space.uploads >= limits_.max_weights) {
    return Error(Reason::kOverBudget, name,
                 Cat("this token has ", limits_.max_weights,
                     " private weights, which is --max_private_weights"));
  }
  int64_t others = 0;
  for (const auto& [owner, other] : spaces_) {
    if (&other != &space && other.bounded) others += other.bytes();
  }
  const int64_t shared_out = Share().Of(pool_bytes_, others);
  const int64_t limit = std::min(limits_.max_bytes, shared_out);
  // The limit falls as other tokens take theirs, and what a token has can still be replaced.
  const int64_t after = space.bytes() + bytes - (replaced ? replaced->resident->buffer.bytes() : 0);
  if (after <= std::max(limit, space.table.fixed_bytes())) return absl::OkStatus();
  return Error(Reason::kOverBudget, name,
               Cat("this token's private weights would take ", ByteCount(after), ", and ",
                   limit < shared_out ? "--max_private_bytes" : "its part of --private_share",
                   " is ", ByteCount(limit)));
}

}  // namespace ballast
