// Loads the files that --preload names.
#pragma once

#include "engine/weights/weights.h"
#include "server/config/flags.h"

namespace ballast::server {

absl::Status Preload(Weights& weights, const Options& options, const Caller& caller);

}  // namespace ballast::server
