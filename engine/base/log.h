// One line a message on standard error: "2030-01-31T12:00:00.000Z INFO text". Pass anything that a
// client or a file chose through Quote().
#pragma once

#include <cstdint>
#include <string_view>

#include "engine/base/status.h"

namespace ballast {

enum class Level : uint8_t { kDebug, kInfo, kWarning, kError };

// Messages below `level` are dropped. kInfo at start.
void SetLogLevel(Level level);

void WriteLog(Level level, std::string_view message);

template <class... Parts>
void Log(Level level, const Parts&... parts) {
  WriteLog(level, Cat(parts...));
}

}  // namespace ballast
