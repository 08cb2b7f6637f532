// For what every request touches for a moment. A batch's requests all come at once, and a thread
// that slept for such a lock would lose far longer than it is held. So it spins a little first.
#pragma once

#include <pthread.h>

#include <mutex>

namespace ballast {

struct BriefMutex : std::mutex {
  BriefMutex() { *native_handle() = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP; }
};

}  // namespace ballast
