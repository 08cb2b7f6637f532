// The server's end of a compute stream through shared memory.
//
// Every message is copied out of the mailbox before anything looks at it. Only the tensors in the
// area are used where they lie, and the memory is sealed, so that it cannot shrink under a reader.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "ballast/shared_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "server/rpc/call.h"
#include "server/rpc/shared_areas.h"

namespace ballast::server {

class SharedTransport : public Transport {
 public:
  using Headers = std::map<std::string, std::string, std::less<>>;

  // The client gets no memory before the first Read(), and so none before it is admitted.
  SharedTransport(shared::Descriptor socket, Headers headers, const Limits& limits,
                  SharedAreas& areas);

  std::optional<Message> Read() override;
  bool Place(std::span<const framing::Bytes> tensors, const Caller& caller) override;
  bool Write(std::string_view prefix, std::span<const framing::Bytes> data,
             const std::shared_ptr<const void>& owner) override;
  void Cancel(const absl::Status& status) override;  // Only the first status is sent.

  Caller caller() override;
  std::string peer() const override;
  std::string_view header(const char* name) const override;

  // Why Read() gave nothing, if the client did not just leave.
  const absl::Status& fault() const { return fault_; }

 private:
  absl::Status Open();
  absl::Status Check(const shared::Envelope& envelope) const;
  bool ReadMessage(size_t bytes);
  bool SendMemory(const shared::Descriptor& descriptor);
  bool IsGone();
  std::span<std::byte> area() const { return area_ ? area_->bytes() : std::span<std::byte>(); }

  const shared::Descriptor socket_;
  const Headers headers_;
  const Limits& limits_;
  SharedAreas& areas_;
  shared::Pipe pipe_;
  absl::Status fault_;
  Clock::time_point next_look_;  // At the socket.

  std::string message_;
  std::optional<google::protobuf::io::ArrayInputStream> reader_;

  SharedAreas::Area area_;
  bool offered_ = false;       // The area, by the request that is being answered.
  int64_t request_bytes_ = 0;  // All of that request's.
  int64_t reply_offset_ = 0;   // Where its reply goes in the area.
  shared::Envelope placed_;    // For the next Write().

  std::mutex mutex_;  // Around the notices, so that none follows the last.
  std::atomic<bool> ended_ = false;
};

}  // namespace ballast::server
