// A piece of workspace memory, and who holds it. KvPages' lock guards both.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include "engine/backends/device_memory.h"
#include "engine/base/caller.h"
#include "engine/state/origins.h"
#include "engine/state/swap_space.h"

namespace ballast {

// A workspace, as its device sees it.
struct Tenant {
  std::atomic<uint64_t> client = 0;  // The last to use it.
  int64_t device_bytes = 0;          // Of all that it holds, shared or not.
  int64_t host_bytes = 0;
  int64_t absent_pages = 0;  // Those that a step could not use as they are.

  // Where room is short, the lower goes first: when its turn began, and a number of its own.
  std::pair<Clock::time_point, uint64_t> rank;
  Clock::time_point turn_start;  // Later than that by the time that it has waited since.
  Clock::time_point last_used;
  bool waiting = false;
  bool running = false;    // Its pages stay where they are.
  uint64_t wanted_in = 0;  // The last round in which a waiting step asked for its room.
};

// 64 tokens of every layer's keys and values, or a kept tensor.
struct Page {
  enum class Place : uint8_t { kNowhere, kDevice, kHost };

  int64_t bytes = 0;    // As charged.
  bool movable = true;  // Kept tensors stay on the device.

  // While it is moving, `place` is where it is going, and its memory is the mover's alone.
  Place place = Place::kNowhere;
  bool moving = false;
  DeviceBuffer on_device;
  SwapSpace::Block on_host;

  std::vector<Tenant*> holders;
  uint64_t payer = 0;  // The one client whose share it comes out of.

  // These change only while it has one holder and is not listed, so a holder needs no lock to read.
  Origins origins;
  std::string key;  // Empty unless it is full, and the origins of its whole text are known.

  bool listed = false;  // It can be found by its key.
  Clock::time_point released;
  std::list<Page>::iterator self;
};

}  // namespace ballast
