// First inputs for request_fuzzer.cc: between them, every RPC and every op, on its weights.
#pragma once

#include <string>
#include <vector>

namespace ballast::samples {

std::vector<std::string> RequestSeeds();

}  // namespace ballast::samples
