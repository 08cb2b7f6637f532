#include "ballast/framing.h"

#include <algorithm>
#include <cstring>

#include "google/protobuf/wire_format_lite.h"

namespace ballast::framing {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

constexpr uint32_t kHeaderTag = 1 << 3 | WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
constexpr uint32_t kDataTag = 2 << 3 | WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
constexpr uint32_t kMoreTag = 3 << 3 | WireFormatLite::WIRETYPE_VARINT;

bool ReadField(CodedInputStream& input, uint32_t tag, Frame& frame) {
  if (tag == kDataTag) return ReadPieces(input, frame.data);
  if (tag == kHeaderTag) {
    std::vector<Bytes> pieces;
    if (!ReadPieces(input, pieces)) return false;
    if (!frame.header) frame.header.emplace();
    for (const Bytes piece : pieces) {
      frame.header->append(reinterpret_cast<const char*>(piece.data()), piece.size());
    }
    return true;
  }
  if (tag == kMoreTag) {
    uint64_t value = 0;
    const bool read = input.ReadVarint64(&value);
    frame.more = value != 0;
    return read;
  }
  return WireFormatLite::SkipField(&input, tag);
}

void AppendField(std::string& message, uint32_t tag, uint64_t varint) {
  message += static_cast<char>(tag);
  for (; varint >= 0x80; varint >>= 7) message += static_cast<char>(varint | 0x80);
  message += static_cast<char>(varint);
}

}  // namespace

bool ReadPieces(CodedInputStream& input, std::vector<Bytes>& pieces) {
  pieces.clear();
  int left = 0;
  if (!input.ReadVarintSizeAsInt(&left)) return false;
  while (left > 0) {
    const void* start = nullptr;
    int size = 0;
    if (!input.GetDirectBufferPointer(&start, &size)) return false;
    size = std::min(size, left);
    pieces.emplace_back(static_cast<const std::byte*>(start), size);
    if (!input.Skip(size)) return false;
    left -= size;
  }
  return true;
}

std::optional<Frame> ParseFrame(google::protobuf::io::ZeroCopyInputStream& message) {
  CodedInputStream input(&message);
  Frame frame;
  while (const uint32_t tag = input.ReadTag()) {
    if (!ReadField(input, tag, frame)) return std::nullopt;
  }
  if (!input.ConsumedEntireMessage()) return std::nullopt;
  return frame;
}

bool WriteFrames(const google::protobuf::MessageLite* header, std::span<const Bytes> tensors,
                 More more, const FrameSink& sink) {
  std::string prefix;
  if (header != nullptr) {
    AppendField(prefix, kHeaderTag, header->ByteSizeLong());
    if (!header->AppendToString(&prefix)) return false;
  }
  int64_t left = SizeOf(tensors);
  Bytes tensor;
  std::vector<Bytes> data;
  do {
    const int64_t size = std::min(left, kFrameDataBytes);
    for (size_t room = size; room > 0; room -= data.back().size()) {
      for (; tensor.empty(); tensors = tensors.subspan(1)) tensor = tensors.front();
      data.push_back(tensor.first(std::min(room, tensor.size())));
      tensor = tensor.subspan(data.back().size());
    }
    left -= size;
    // Fields may come in any order, and `data` last lets the tensors follow as they are.
    if (left > 0 && more == More::kMark) AppendField(prefix, kMoreTag, 1);
    if (size > 0) AppendField(prefix, kDataTag, size);
    if (!sink(prefix, data)) return false;
    prefix.clear();
    data.clear();
  } while (left > 0);
  return true;
}

int64_t SizeOf(std::span<const Bytes> pieces) {
  int64_t size = 0;
  for (const Bytes piece : pieces) size += std::ssize(piece);
  return size;
}

void Scatter::AddTarget(std::span<std::byte> target) {
  if (!target.empty()) targets_.push_back(target);
  expected_ += std::ssize(target);
}

void Scatter::Write(std::span<const Bytes> data, const Copy& copy) {
  for (Bytes piece : data) {
    received_ += std::ssize(piece);
    while (!piece.empty() && next_ < targets_.size()) {
      std::span<std::byte>& target = targets_[next_];
      const size_t size = std::min(piece.size(), target.size());
      if (copy) {
        copy(piece.first(size), target.data());
      } else if (target.data() != piece.data()) {
        std::memmove(target.data(), piece.data(), size);
      }
      piece = piece.subspan(size);
      target = target.subspan(size);
      if (target.empty()) ++next_;
    }
  }
}

}  // namespace ballast::framing
