// The quick ways to compute a Map that is not empty. map.cu chooses, and has the one for any Map.
#pragma once

#include <optional>

#include "kernels/cuda/cuda.h"

namespace ballast::kernels::cuda {

// For an op whose CopiedInput() is `source`.
cudaError_t LaunchCopy(const Map& op, const Strided& source, Context& context);

// Launches nothing, and gives nothing, unless every value is a float or a BOOL, 32 bits can index
// every array, and a row has several elements.
std::optional<cudaError_t> LaunchFloatMap(const Map& op, Context& context);

}  // namespace ballast::kernels::cuda
