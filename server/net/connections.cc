#include "server/net/connections.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "engine/base/status.h"

namespace ballast::server {
namespace {

constexpr std::chrono::milliseconds kSweepInterval{400};
// What a call last wrote may not have left yet.
constexpr std::chrono::milliseconds kTimeToFlush{100};
constexpr std::chrono::milliseconds kTimeToClose{100};
constexpr std::chrono::microseconds kClosePollInterval{100};

ino_t InodeOf(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

}  // namespace

bool Connections::Socket::IsOpen() const { return InodeOf(descriptor) == inode; }

// A copy cannot turn into another socket between the look and the act. There is none to be had when
// the process is out of descriptors, which is worth that small risk.
void Connections::Socket::Shut() const {
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  const int target = copy >= 0 ? copy : descriptor;
  if (InodeOf(target) == inode) shutdown(target, SHUT_RDWR);
  if (copy >= 0) close(copy);
}

bool Connections::Admit(int socket, const std::string& peer) {
  std::unique_lock lock(mutex_);
  if (const auto earlier = table_.find(peer); earlier != table_.end()) Forget(earlier);
  if (table_.size() >= limit_) ForgetClosed();
  if (table_.size() >= limit_) {
    lock.unlock();
    if (!CloseAnIdleOne()) return false;
    lock.lock();
  }
  if (refusing_) return false;
  table_.emplace(peer, Connection{.socket = {socket, InodeOf(socket)}, .serial = ++admitted_});
  return true;
}

bool Connections::CloseAnIdleOne() {
  std::unique_lock lock(mutex_);
  const auto chosen = LeastMissed();
  if (chosen == table_.end()) return false;
  const Socket socket = chosen->second.socket;
  chosen->second.activity->retired_ = true;
  Forget(chosen);
  lock.unlock();

  socket.Shut();
  const Clock::time_point give_up = Clock::now() + kTimeToClose;
  while (socket.IsOpen() && Clock::now() < give_up) std::this_thread::sleep_for(kClosePollInterval);
  return true;
}

// The longest idle. But a flood of connections that make no call pushes out its own first.
Connections::Table::iterator Connections::LeastMissed() {
  const size_t unused = std::ranges::count_if(table_, [](auto& item) { return !item.second.used; });
  const bool flooded = unused > limit_ / 8 + 1;
  auto chosen = table_.end();
  for (auto item = table_.begin(); item != table_.end(); ++item) {
    const Activity& activity = *item->second.activity;
    if (activity.busy_ > 0 || (flooded && item->second.used)) continue;
    if (chosen == table_.end() ||
        activity.last_busy_.load() < chosen->second.activity->last_busy_.load()) {
      chosen = item;
    }
  }
  return chosen;
}

Connections::Source Connections::Identify(const std::string& peer, std::string_view client_id) {
  const std::scoped_lock lock(mutex_);
  const auto found = table_.find(peer);
  Connection* connection = found == table_.end() ? nullptr : &found->second;
  const uint64_t id = std::hash<std::string>()(
      client_id.empty() ? Cat(peer, " ", connection != nullptr ? connection->serial : 0)
                        : Cat("id ", client_id));
  std::shared_ptr<Client> client = clients_[id].lock();
  if (!client) {
    clients_[id] = client = std::make_shared<Client>();
    client->address = peer;
  }
  if (connection == nullptr) return {id, client, std::make_shared<Activity>()};

  connection->used = true;
  if (std::weak_ptr<Client>& known = connection->clients[id]; known.expired()) {
    known = client;
    ++client->connections;
    client->gone_since = Presence::kConnected;
  }
  return {id, client, connection->activity};
}

void Connections::RetireAll() {
  const std::scoped_lock lock(mutex_);
  for (auto& [peer, connection] : table_) connection.activity->retired_ = true;
}

void Connections::Sweep() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now < next_sweep_) return;
  next_sweep_ = now + kSweepInterval;
  ForgetClosed();
  const auto ended = [](const auto& item) { return item.second.expired(); };
  std::erase_if(clients_, ended);
  for (auto& [peer, connection] : table_) {
    std::erase_if(connection.clients, ended);
    const Activity& activity = *connection.activity;
    if (activity.retired_ && activity.busy_ == 0 &&
        now - activity.last_busy_.load() > kTimeToFlush) {
      connection.socket.Shut();
    }
  }
}

void Connections::ForgetClosed() {
  for (auto item = table_.begin(); item != table_.end();) {
    item = item->second.socket.IsOpen() ? std::next(item) : Forget(item);
  }
}

Connections::Table::iterator Connections::Forget(Table::iterator connection) {
  for (const auto& [id, known] : connection->second.clients) {
    const std::shared_ptr<Client> client = known.lock();
    if (client && --client->connections == 0) client->gone_since = Clock::now();
  }
  return table_.erase(connection);
}

int64_t Connections::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(table_);
}

}  // namespace ballast::server
