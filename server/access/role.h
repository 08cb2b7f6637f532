// What a client may do. Each role includes those before it.
#pragma once

#include <cstdint>

namespace ballast::server {

enum class Role : uint8_t {
  kAnyone,   // Health and reflection.
  kCompute,  // Compute, and read weights.
  kManage,   // Change weights and published models.
};

}  // namespace ballast::server
