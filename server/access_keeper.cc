#include "server/access_keeper.h"

#include <cmath>

namespace ballast::server {

absl::Status AccessKeeper::Start() {
  BALLAST_RETURN_IF_ERROR(authorities_.Reload().fault);
  return tokens_.Reload().fault;
}

void AccessKeeper::Maintain() {
  const Clock::time_point now = Clock::now();
  if (authorities_in_force_ && now >= *authorities_in_force_) {
    authorities_in_force_.reset();
    RetireConnections();
  }
  // A fault may be only a file caught half-written, so it is looked at again without delay.
  if (fault_.ok() && now < next_reload_) return;
  next_reload_ = After(now, interval_);
  absl::Status fault = ReloadTokens();
  fault.Update(ReloadAuthorities());
  if (!fault.ok() && fault != fault_) {
    Log(Level::kError, "refusing every client: ", std::string(fault.message()));
  }
  fault_ = std::move(fault);
}

absl::Status AccessKeeper::ReloadTokens() {
  const Reloaded tokens = tokens_.Reload();
  if (tokens.changed) {
    Log(Level::kInfo, "the tokens have changed");
    watchdog_.RetireStreams("the server's tokens have changed");
    watchdog_.EndRevoked();
  }
  return tokens.fault;
}

absl::Status AccessKeeper::ReloadAuthorities() {
  const Reloaded authorities = authorities_.Reload();
  connections_.set_refusing(!authorities.fault.ok());
  if (!authorities.changed) return authorities.fault;
  Log(Level::kInfo, "the client authorities have changed");
  if (!authorities.fault.ok()) RetireConnections();
  // gRPC reads the file by a clock of its own, in whole seconds. Until it surely has, a connection
  // may have been let in by an authority that is gone.
  if (authorities.fault.ok()) {
    authorities_in_force_ = After(Clock::now(), Seconds(std::ceil(interval_.count()) + 0.5));
  }
  return authorities.fault;
}

void AccessKeeper::RetireConnections() {
  connections_.RetireAll();
  watchdog_.RetireStreams("the server's client authorities have changed");
}

}  // namespace ballast::server
