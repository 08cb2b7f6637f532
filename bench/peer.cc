#include "bench/peer.h"

#include <stdexcept>

namespace ballast::bench {

std::unique_ptr<Peer> TakePeer(Flags& flags, [[maybe_unused]] const Device& device) {
  if (!flags.Has("peer")) return nullptr;
#ifdef BALLAST_HAS_GGML
  return OpenGgml(flags.Take("peer", ""), device.on_gpu());
#else
  throw std::runtime_error(
      "--peer needs ggml, and this build found none: configure with -Dggml_ROOT=PREFIX");
#endif
}

}  // namespace ballast::bench
