// The server's whole life: flags, devices, listeners, preload, self-test, serving and drain.
#pragma once

#include <functional>
#include <memory>

#include "engine/backends/backend.h"

namespace ballast::server {

// Stands something between the engine and each device, as tests do to inject faults.
using WrapBackend = std::function<std::unique_ptr<Backend>(std::unique_ptr<Backend>)>;

// Returns the exit status: 0 after a signal, 1 after a failure, 2 for bad flags. Call it before
// starting any thread, since it takes over SIGTERM and SIGINT.
int Main(int argc, char** argv, const WrapBackend& wrap = {});

}  // namespace ballast::server
