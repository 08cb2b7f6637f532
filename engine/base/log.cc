#include "engine/base/log.h"

#include <array>
#include <atomic>
#include <cstdio>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace ballast {
namespace {

std::atomic<Level> threshold = Level::kInfo;

}  // namespace

void SetLogLevel(Level level) { threshold = level; }

void WriteLog(Level level, std::string_view message) {
  if (level < threshold) return;
  constexpr std::array kNames = {" DEBUG ", " INFO ", " WARNING ", " ERROR "};
  const std::string line =
      Cat(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()),
          kNames[static_cast<size_t>(level)], message, "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace ballast
