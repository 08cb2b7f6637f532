#include "ballast/shared_stream.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace ballast::shared {
namespace {

constexpr int kMillisecondsBetweenDoubts = 30'000;
// A long message moves in such steps, so that one end reads while the other writes.
constexpr size_t kStrideBytes = kRingBytes / 4;

using Control = std::array<char, CMSG_SPACE(sizeof(int))>;

}  // namespace

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Memory Memory::Create(size_t bytes, Descriptor& descriptor) {
  descriptor = Descriptor(memfd_create("ballast", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const bool sealed =
      ftruncate(descriptor.get(), static_cast<off_t>(bytes)) == 0 &&
      fcntl(descriptor.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  return sealed ? Map(descriptor) : Memory();
}

Memory Memory::Map(const Descriptor& descriptor) {
  Memory memory;
  struct stat status{};
  if (fstat(descriptor.get(), &status) != 0) return memory;
  const auto size = static_cast<size_t>(status.st_size);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor.get(), 0);
  if (start != MAP_FAILED) memory.bytes_ = {static_cast<std::byte*>(start), size};
  return memory;
}

Memory& Memory::operator=(Memory&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

Memory::~Memory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

std::optional<std::span<std::byte>> PartOf(std::span<std::byte> area, const Envelope& envelope) {
  if (envelope.area_offset > area.size()) return std::nullopt;
  if (envelope.area_bytes > area.size() - envelope.area_offset) return std::nullopt;
  return area.subspan(envelope.area_offset, envelope.area_bytes);
}

bool Notify(int socket, Notice notice, int descriptor, std::string_view text) {
  std::string bytes(1, notice);
  bytes += text;
  iovec part = {bytes.data(), bytes.size()};
  msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
  alignas(cmsghdr) Control control{};
  if (descriptor >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == std::ssize(bytes);
}

bool Pipe::Read(std::span<std::byte> target) {
  while (!target.empty()) {
    if (!Await(kData)) return false;
    const size_t at = read_ % kRingBytes;
    const size_t size = std::min({target.size(), Available(kData), kRingBytes - at, kStrideBytes});
    std::memcpy(target.data(), ring(other()) + at, size);
    target = target.subspan(size);
    read_ += size;
    Publish(kRoom);
  }
  return true;
}

bool Pipe::Write(const Envelope& envelope, std::string_view prefix, std::span<const Bytes> data) {
  const bool written = Put(std::as_bytes(std::span(&envelope, 1))) &&
                       Put(std::as_bytes(std::span(prefix))) &&
                       std::ranges::all_of(data, [this](Bytes piece) { return Put(piece); });
  Publish(kData);
  return written;
}

bool Pipe::IsOver() {
  pollfd state = {.fd = socket_, .events = POLLRDHUP};
  return over_ || poll(&state, 1, 0) > 0;
}

Memory Pipe::ReceiveMemory() {
  while (received_.empty() && !over_) Sleep();
  if (received_.empty()) return {};
  const Descriptor descriptor = std::move(received_.front());
  received_.pop_front();
  return Memory::Map(descriptor);
}

Pipe::Marks& Pipe::marks(End end) const {
  return reinterpret_cast<Marks*>(mailbox_.bytes().data())[static_cast<size_t>(end)];
}

std::byte* Pipe::ring(End writer) const {
  return mailbox_.bytes().data() + kControlBytes + static_cast<size_t>(writer) * kRingBytes;
}

size_t Pipe::Available(Want want) const {
  const Marks& theirs = marks(other());
  if (want == kData) return std::min<uint64_t>(theirs.written - read_, kRingBytes);
  return kRingBytes - std::min<uint64_t>(written_ - theirs.read, kRingBytes);
}

bool Pipe::Put(Bytes bytes) {
  while (!bytes.empty()) {
    const size_t at = written_ % kRingBytes;
    const size_t size = std::min({bytes.size(), Available(kRoom), kRingBytes - at, kStrideBytes});
    std::memcpy(ring(end_) + at, bytes.data(), size);
    bytes = bytes.subspan(size);
    written_ += size;
    if (bytes.empty()) break;
    Publish(kData);
    if (!Await(kRoom)) return false;
  }
  return true;
}

// Each end stores its own mark and then loads the other's, so one of them sees the other.
void Pipe::Publish(Want moved) {
  Marks& own = marks(end_);
  (moved == kData ? own.written : own.read) = moved == kData ? written_ : read_;
  std::atomic<uint64_t>& sleeps_for = marks(other()).sleeps_for;
  if ((sleeps_for & moved) != 0 && sleeps_for.exchange(0) != 0) Notify(socket_, kWake);
}

bool Pipe::Await(Want want) {
  if (Available(want) > 0) return true;
  const auto is_ready = [&] { return Available(want) > 0; };
  spinner_.Await(is_ready, [&] {
    std::atomic<uint64_t>& sleeps_for = marks(end_).sleeps_for;
    for (sleeps_for = want; !is_ready() && !over_; sleeps_for = want) Sleep();
    sleeps_for = 0;
  });
  return is_ready();
}

void Pipe::Sleep() {
  pollfd state = {.fd = socket_, .events = POLLIN};
  if (poll(&state, 1, hopes_ ? kMillisecondsBetweenDoubts : -1) != 0) {
    Hear();
  } else {
    over_ = !hopes_();
  }
}

void Pipe::Hear() {
  std::array<char, 256> heard{};
  iovec part = {heard.data(), heard.size()};
  alignas(cmsghdr) Control control{};
  // Without room for them, any descriptors that a client sends are dropped.
  msghdr message = {.msg_iov = &part,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = end_ == End::kClient ? control.size() : 0};
  const ssize_t size = recvmsg(socket_, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size <= 0) over_ = size == 0 || (errno != EAGAIN && errno != EINTR);
  if (size <= 0 || end_ == End::kServer) return;

  int descriptor = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message)) {
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
  }
  Descriptor received(descriptor);
  for (const char notice : std::span(heard).first(size)) {
    if (ending_) {
      *ending_ += notice;
    } else if (notice == kEnd) {
      ending_.emplace();
    } else if (notice == kMemory) {
      received_.push_back(std::exchange(received, Descriptor()));
    } else if (notice != kWake) {
      over_ = true;  // It speaks another protocol.
      return;
    }
  }
}

}  // namespace ballast::shared
