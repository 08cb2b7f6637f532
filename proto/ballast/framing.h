// Reads and writes the messages that carry tensors, without copying the tensors.
//
// Every such message, on any stream, is `header = 1; bytes data = 2; bool more = 3`. Generated code
// would copy `data` through a string each way, so the server and the C++ client handle these three
// fields here, and leave the header to Protobuf.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream.h"
#include "google/protobuf/message_lite.h"

namespace ballast::framing {

using Bytes = std::span<const std::byte>;

inline constexpr int64_t kFrameDataBytes = int64_t{1} << 20;
inline constexpr std::string_view kErrorTrailer = "ballast-error-bin";
inline constexpr const char* kClientIdHeader = "ballast-client-id";

struct Frame {
  // Without a header, or with several that merge, as Protobuf reads them.
  std::optional<std::string> header;
  std::vector<Bytes> data;  // In the memory of the stream that it was parsed from.
  bool more = false;
};

// Nothing if the message is malformed.
std::optional<Frame> ParseFrame(google::protobuf::io::ZeroCopyInputStream& message);

// Finds a length-delimited field's bytes where they lie, once its tag has been read.
bool ReadPieces(google::protobuf::io::CodedInputStream& input, std::vector<Bytes>& pieces);

// Sends a message that is `prefix` and then `data`. False stops the sending.
using FrameSink = std::function<bool(std::string_view prefix, std::span<const Bytes> data)>;

// An upload and a weight's download have no `more`: their stream's end is their end.
enum class More : bool { kOmit, kMark };

// Sends `header`, which may be null, and the joined `tensors` as one message or more.
bool WriteFrames(const google::protobuf::MessageLite* header, std::span<const Bytes> tensors,
                 More more, const FrameSink& sink);

int64_t SizeOf(std::span<const Bytes> pieces);

// Fills buffers, one after another, from data that is split anywhere.
class Scatter {
 public:
  void AddTarget(std::span<std::byte> target);

  // Bytes beyond the last target are only counted, as are those that are in their place already.
  using Copy = std::function<void(Bytes source, std::byte* target)>;
  void Write(std::span<const Bytes> data, const Copy& copy = nullptr);

  int64_t expected() const { return expected_; }
  int64_t received() const { return received_; }

 private:
  std::vector<std::span<std::byte>> targets_;  // Their unfilled parts.
  size_t next_ = 0;
  int64_t expected_ = 0;
  int64_t received_ = 0;
};

}  // namespace ballast::framing
