// Takes a weight from a client, or from another weight that has its checksum.
#pragma once

#include <memory>

#include "engine/weights/catalog.h"
#include "engine/weights/weights.h"

namespace ballast {

absl::StatusOr<std::unique_ptr<WeightUpload>> BeginUpload(Catalog& catalog, UploadHeader header,
                                                          const Caller& caller);

}  // namespace ballast
