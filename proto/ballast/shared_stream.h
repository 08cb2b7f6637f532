// A compute stream through shared memory: what its two ends agree on, and the code that both use.
// docs/api.md describes the protocol.
//
// Neither end believes what it finds in the memory. Each keeps its own positions in the rings, so
// the worst that the other can do by writing there is to be misunderstood.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ballast/framing.h"
#include "ballast/spin.h"

namespace ballast::shared {

using framing::Bytes;

// A client's first line. Then come the method's path, each header as `name: value`, and an empty
// line, all in one write.
inline constexpr std::string_view kGreeting = "BALLAST-SHARED/1\n";

// What is sent on the socket after that.
enum Notice : char {
  kWake = '.',    // Either way: the rings have moved.
  kMemory = 'M',  // With a descriptor: first the mailbox's, then that of each new area.
  kEnd = 'E',     // The rest of the connection is a ballast.v1.Error.
};

inline constexpr size_t kControlBytes = 4096;
inline constexpr size_t kRingBytes = size_t{256} << 10;
inline constexpr size_t kMailboxBytes = kControlBytes + 2 * kRingBytes;

// Tensors that are smaller together go through the rings, which is then as fast.
inline constexpr int64_t kLeastAreaBytes = int64_t{64} << 10;

// It comes before each message in a ring.
struct Envelope {
  static constexpr uint32_t kOffersArea = 1;  // A request's: the client does not use the area now.
  static constexpr uint32_t kNewArea = 2;     // A reply's: the area has been replaced.

  uint32_t message_bytes = 0;
  uint32_t flags = 0;
  // If there are any, these bytes of the area are the message's `data`.
  uint64_t area_offset = 0;
  uint64_t area_bytes = 0;
};

// Closes it when dropped.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return number_; }

 private:
  int number_;
};

// Memory that two processes map. Empty if it could not be had.
class Memory {
 public:
  // Zeroed, and sealed so that nobody can change its size. `descriptor` is for the other process.
  static Memory Create(size_t bytes, Descriptor& descriptor);
  static Memory Map(const Descriptor& descriptor);

  Memory() = default;
  Memory(Memory&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Memory& operator=(Memory&& other) noexcept;
  ~Memory();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

// The part of `area` that `envelope` names, unless it lies outside.
std::optional<std::span<std::byte>> PartOf(std::span<std::byte> area, const Envelope& envelope);

// Never waits. `text` follows the notice.
bool Notify(int socket, Notice notice, int descriptor = -1, std::string_view text = {});

// One end of a stream, for one thread at a time. Shutting the socket down ends any wait.
class Pipe {
 public:
  enum class End : uint8_t { kClient, kServer };

  // `hopes` is asked now and then during a long wait, which it can give up. It is optional.
  Pipe(int socket, End end, std::function<bool()> hopes = nullptr)
      : socket_(socket), end_(end), hopes_(std::move(hopes)) {}

  // Before the first Read() or Write(). `mailbox` has kMailboxBytes.
  void Attach(Memory mailbox) { mailbox_ = std::move(mailbox); }
  bool is_attached() const { return !mailbox_.bytes().empty(); }

  // These are false if the stream is over. What was written before that can still be read.
  bool Read(std::span<std::byte> target);
  bool Write(const Envelope& envelope, std::string_view prefix, std::span<const Bytes> data);

  // Whether the other end has hung up. It takes a system call.
  bool IsOver();

  // For a client: waits for the next memory that the server sends.
  Memory ReceiveMemory();
  // For a client, once the stream is over: the serialized error, if the server sent one.
  const std::optional<std::string>& ending() const { return ending_; }

 private:
  enum Want : uint64_t { kData = 1, kRoom = 2 };

  // What one end writes in the control page, each on a cache line of its own.
  struct Marks {
    alignas(64) std::atomic<uint64_t> written;
    alignas(64) std::atomic<uint64_t> read;
    alignas(64) std::atomic<uint64_t> sleeps_for;  // Wants. Whoever wakes it clears them.
  };

  Marks& marks(End end) const;
  std::byte* ring(End writer) const;
  End other() const { return end_ == End::kClient ? End::kServer : End::kClient; }

  size_t Available(Want want) const;
  bool Put(Bytes bytes);
  void Publish(Want moved);
  bool Await(Want want);
  void Sleep();
  void Hear();

  const int socket_;
  const End end_;
  const std::function<bool()> hopes_;
  Memory mailbox_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  // A wake-up can take 200 us, which matters beside any wait that is shorter than this.
  Spinner spinner_{std::chrono::microseconds(2500)};
  bool over_ = false;
  std::deque<Descriptor> received_;
  std::optional<std::string> ending_;
};

}  // namespace ballast::shared
