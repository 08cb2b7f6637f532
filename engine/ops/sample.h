#pragma once

#include <string_view>

#include "kernels/sample.h"

namespace ballast {

// Why a row of a `sample` op has no token, for its client.
std::string_view Explain(kernels::SampleFault fault);

}  // namespace ballast
