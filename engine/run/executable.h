// A checked program, tied to the addresses that its weights have on one device.
//
// It holds no lease. Whoever runs it must hold leases that it Matches(); once a weight has been
// replaced or evicted no lease does, so its addresses are never used again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/program/checked.h"
#include "engine/run/options.h"
#include "engine/weights/lease.h"

namespace ballast {

struct Executable {
  // `leases` are those of program->weights(). A batch takes fewer tokens than the options allow if
  // its values would take more than `value_bytes`.
  static absl::StatusOr<std::shared_ptr<const Executable>> Make(
      std::shared_ptr<const Program> program, std::span<const WeightLease> leases,
      const RunOptions& options, int64_t value_bytes);

  bool Matches(std::span<const WeightLease> leases) const;

  // The error for a bad index that one of its Gather ops met.
  absl::Status DescribeFault(const kernels::IndexFault& fault) const;

  uint64_t serial = 0;  // Unique in the process.
  std::shared_ptr<const Program> program;
  CheckedProgram checked;
  std::vector<kernels::Matrix> weights;
  std::vector<uint64_t> generations;
  std::vector<uint64_t> residencies;
  int64_t batch_tokens = 1;
};

}  // namespace ballast
