#include "engine/state/origins.h"

#include <algorithm>

#include "engine/weights/checksum.h"

namespace ballast {

absl::StatusOr<std::string> Sha256Of(std::span<const std::byte> bytes) {
  Sha256 digest;
  digest.Add(bytes);
  return digest.Finish();
}

absl::Status StepOrigins::AddCommon(std::string_view digest) {
  context_ += digest;
  BALLAST_ASSIGN_OR_RETURN(context_, Sha256Of(std::as_bytes(std::span(context_))));
  return absl::OkStatus();
}

absl::Status StepOrigins::AddRows(std::span<const std::byte> rows) {
  const size_t width = rows.size() / rows_.size();
  for (std::string& noted : rows_) {
    const std::span<const std::byte> row = rows.first(width);
    rows = rows.subspan(width);
    if (noted.size() + width <= kPlainBytes) {
      noted.append(reinterpret_cast<const char*>(row.data()), width);
      continue;
    }
    Sha256 digest;
    digest.Add(std::as_bytes(std::span(noted)));
    digest.Add(row);
    BALLAST_ASSIGN_OR_RETURN(noted, digest.Finish());
  }
  return absl::OkStatus();
}

int64_t Origins::tokens() const {
  int64_t total = 0;
  for (const Run& run : runs_) total += run.tokens;
  return total;
}

Origins Origins::First(int64_t tokens) const {
  Origins first;
  for (const Run& run : runs_) {
    const int64_t taken = std::min(tokens, run.tokens);
    if (taken == 0) break;
    first.runs_.push_back(
        {run.context, taken, run.rows.substr(0, run.rows.size() / run.tokens * taken)});
    tokens -= taken;
  }
  return first;
}

void Origins::Append(const StepOrigins& step, int64_t first_token, int64_t end_token) {
  if (runs_.empty() || runs_.back().context != step.context_) runs_.push_back({step.context_});
  Run& run = runs_.back();
  for (int64_t token = first_token; token < end_token; ++token) run.rows += step.rows_[token];
  run.tokens += end_token - first_token;
}

absl::StatusOr<std::string> Origins::KeyAfter(std::string_view previous) const {
  std::string text = Cat(previous, ";");
  for (const Run& run : runs_) {
    text += Cat(run.context, ",", run.tokens, ",", run.rows.size(), ":", run.rows);
  }
  return Sha256Of(std::as_bytes(std::span(text)));
}

}  // namespace ballast
