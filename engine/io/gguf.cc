#include "engine/io/gguf.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <unordered_set>

#include "absl/strings/numbers.h"
#include "engine/base/text.h"
#include "engine/io/byte_order.h"
#include "kernels/common.h"
#include "kernels/ops.h"

namespace ballast {
namespace {

// clang-format off
enum class ValueType : uint32_t {  // NOLINT(performance-enum-size): its size in a file.
  kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64,
};
// clang-format on

constexpr uint32_t kNewestVersion = 3;
constexpr uint64_t kMaxKeys = 500'000;
constexpr int kMaxArrayDepth = 16;
constexpr size_t kMaxMetadataBytes = size_t{64} << 20;  // As JSON.

// The `gguf` Python package gives a Q8_1 block 40 bytes, and everything else 36.
constexpr int64_t kMistakenQ8_1Bytes = 40;

class GgufReader {
 public:
  explicit GgufReader(Cursor& cursor) : cursor_(cursor) {}

  absl::StatusOr<TensorFile> Read() && {
    BALLAST_RETURN_IF_ERROR(ReadVersion());
    BALLAST_ASSIGN_OR_RETURN(const uint64_t tensors, TakeCount());
    BALLAST_ASSIGN_OR_RETURN(const uint64_t keys, TakeCount());
    if (tensors > TensorFile::kMaxTensors || keys > kMaxKeys) {
      return InvalidArgument("the header lists ", tensors, " tensors and ", keys,
                             " keys, and the most are ", TensorFile::kMaxTensors, " and ",
                             kMaxKeys);
    }
    BALLAST_RETURN_IF_ERROR(ReadMetadata(keys));
    for (uint64_t i = 0; i < tensors; ++i) {
      FileTensor& tensor = file_.tensors.emplace_back();
      BALLAST_ASSIGN_OR_RETURN(tensor.name, TakeString());
      BALLAST_RETURN_IF_ERROR(About(tensor, ReadTypeAndOffset(tensor)));
    }
    data_start_ = RoundUp(cursor_.position(), file_.alignment);
    for (uint64_t i = 0; i < tensors; ++i) {
      BALLAST_RETURN_IF_ERROR(About(file_.tensors[i], Place(file_.tensors[i], offsets_[i])));
    }
    std::ranges::sort(offsets_);
    for (FileTensor& tensor : file_.tensors) CheckQ8_1(tensor);
    return std::move(file_);
  }

 private:
  static absl::Status About(const FileTensor& tensor, const absl::Status& status) {
    return status.ok() ? status : InContext(Cat("tensor ", Quote(tensor.name)), status);
  }

  absl::Status ReadVersion() {
    BALLAST_ASSIGN_OR_RETURN(const std::string_view start, cursor_.Peek(8));
    // Nothing else tells the byte order: a small number has its zeros first if it is big-endian.
    file_.big_endian = start[4] == 0 && start[7] != 0;
    cursor_.set_big_endian(file_.big_endian);
    BALLAST_RETURN_IF_ERROR(cursor_.Take(4).status());
    BALLAST_ASSIGN_OR_RETURN(version_, cursor_.Take<uint32_t>());
    if (version_ >= 1 && version_ <= kNewestVersion) return absl::OkStatus();
    return InvalidArgument("its GGUF version is ", version_, ", and this server reads 1 to ",
                           kNewestVersion);
  }

  absl::StatusOr<uint64_t> TakeCount() {
    if (version_ == 1) return cursor_.Take<uint32_t>();
    return cursor_.Take<uint64_t>();
  }

  absl::StatusOr<std::string_view> TakeString() {
    BALLAST_ASSIGN_OR_RETURN(const uint64_t length, TakeCount());
    return cursor_.Take(length);
  }

  absl::Status ReadMetadata(uint64_t keys) {
    std::unordered_set<std::string> seen;
    json_ = "{";
    for (uint64_t i = 0; i < keys; ++i) {
      const size_t start = json_.size();
      BALLAST_ASSIGN_OR_RETURN(const std::string_view taken, TakeString());
      const std::string key(taken);
      if (i > 0) json_ += ',';
      BALLAST_RETURN_IF_ERROR(AppendString(key));
      json_ += ':';
      const size_t value_start = json_.size();
      BALLAST_ASSIGN_OR_RETURN(const ValueType type, cursor_.Take<ValueType>());
      if (const absl::Status status = AppendValue(type, 0); !status.ok()) {
        return InContext(Cat("key ", Quote(key)), status);
      }
      if (seen.insert(key).second) {
        BALLAST_RETURN_IF_ERROR(NoteLayoutKey(key, std::string_view(json_).substr(value_start)));
      } else {
        json_.resize(start);
      }
    }
    file_.metadata = std::move(json_ += '}');
    return absl::OkStatus();
  }

  // Writers differ on the width of these numbers, so they are taken from the JSON.
  absl::Status NoteLayoutKey(std::string_view key, std::string_view json) {
    uint32_t number = 0;
    bool valid = absl::SimpleAtoi({json.data(), json.size()}, &number);
    if (key == "general.alignment") {
      valid = valid && number > 0 && (number % 8 == 0 || std::has_single_bit(number));
      file_.alignment = number;
    } else if (key == "split.no") {
      file_.split_number = number;
    } else if (key == "split.count") {
      file_.split_count = number;
    } else if (key == "split.tensors.count") {
      file_.split_tensors = number;
    } else {
      return absl::OkStatus();
    }
    return valid ? absl::OkStatus() : InvalidArgument(key, " cannot be ", Quote(json));
  }

  absl::Status AppendValue(ValueType type, int depth) {
    BALLAST_RETURN_IF_ERROR(CheckRoom(0));
    switch (type) {
      case ValueType::kU8:
        return AppendNumber<uint8_t>();
      case ValueType::kI8:
        return AppendNumber<int8_t>();
      case ValueType::kU16:
        return AppendNumber<uint16_t>();
      case ValueType::kI16:
        return AppendNumber<int16_t>();
      case ValueType::kU32:
        return AppendNumber<uint32_t>();
      case ValueType::kI32:
        return AppendNumber<int32_t>();
      case ValueType::kU64:
        return AppendNumber<uint64_t>();
      case ValueType::kI64:
        return AppendNumber<int64_t>();
      case ValueType::kF32:
        return AppendNumber<float>();
      case ValueType::kF64:
        return AppendNumber<double>();
      case ValueType::kBool: {
        BALLAST_ASSIGN_OR_RETURN(const uint8_t value, cursor_.Take<uint8_t>());
        json_ += value != 0 ? "true" : "false";
        return absl::OkStatus();
      }
      case ValueType::kString: {
        BALLAST_ASSIGN_OR_RETURN(const std::string_view text, TakeString());
        return AppendString(text);
      }
      case ValueType::kArray:
        return AppendArray(depth + 1);
    }
    return InvalidArgument("value type ", static_cast<uint32_t>(type), " is unknown");
  }

  template <class Number>
  absl::Status AppendNumber() {
    BALLAST_ASSIGN_OR_RETURN(const Number value, cursor_.Take<Number>());
    if constexpr (std::is_integral_v<Number>) {
      json_ += std::to_string(value);
    } else if (std::isfinite(value)) {
      // Exactly, and with an exponent so that it is read back as a float.
      std::array<char, 32> text;
      json_.append(text.data(), std::to_chars(text.data(), text.data() + text.size(), double{value},
                                              std::chars_format::scientific)
                                    .ptr);
    } else {
      json_ += "null";
    }
    return absl::OkStatus();
  }

  absl::Status AppendString(std::string_view text) {
    // A control character takes six bytes.
    BALLAST_RETURN_IF_ERROR(
        CheckRoom(text.size() + 5 * std::ranges::count_if(text, [](uint8_t c) { return c < 32; })));
    json_ += JsonString(text);
    return absl::OkStatus();
  }

  absl::Status AppendArray(int depth) {
    if (depth > kMaxArrayDepth)
      return InvalidArgument("arrays nest over ", kMaxArrayDepth, " deep");
    BALLAST_ASSIGN_OR_RETURN(const ValueType type, cursor_.Take<ValueType>());
    BALLAST_ASSIGN_OR_RETURN(const uint64_t count, TakeCount());
    json_ += '[';
    for (uint64_t i = 0; i < count; ++i) {
      if (i > 0) json_ += ',';
      BALLAST_RETURN_IF_ERROR(AppendValue(type, depth));
    }
    json_ += ']';
    return absl::OkStatus();
  }

  absl::Status CheckRoom(size_t bytes) const {
    if (json_.size() + bytes <= kMaxMetadataBytes) return absl::OkStatus();
    return InvalidArgument("the metadata takes over ", ByteCount(kMaxMetadataBytes));
  }

  absl::Status ReadTypeAndOffset(FileTensor& tensor) {
    BALLAST_ASSIGN_OR_RETURN(const uint32_t rank, cursor_.Take<uint32_t>());
    if (rank > kernels::kMaxRank) {
      return InvalidArgument("it has ", rank, " dimensions, and the most is ", kernels::kMaxRank);
    }
    Shape shape(rank);
    for (int64_t& dimension : shape) {
      BALLAST_ASSIGN_OR_RETURN(const uint64_t count, TakeCount());
      dimension = static_cast<int64_t>(count);
    }
    std::ranges::reverse(shape);  // GGUF lists the contiguous dimension first.
    BALLAST_ASSIGN_OR_RETURN(const uint32_t id, cursor_.Take<uint32_t>());
    BALLAST_ASSIGN_OR_RETURN(const uint64_t offset, cursor_.Take<uint64_t>());
    offsets_.push_back(offset);

    const std::optional<DType> dtype = DTypeFromGgufId(id);
    if (!dtype) {
      tensor.unusable = Cat("its GGUF type id, ", id, ", is unknown or has been retired");
    } else if (file_.big_endian && !CanSwapBytes(*dtype)) {
      tensor.unusable = Cat(Info(*dtype).name, " has no agreed big-endian form");
    } else {
      BALLAST_ASSIGN_OR_RETURN(tensor.type, TensorType::Make(*dtype, std::move(shape)));
    }
    return absl::OkStatus();
  }

  absl::Status Place(FileTensor& tensor, uint64_t offset) const {
    if (!tensor.unusable.empty()) return absl::OkStatus();
    if (offset % file_.alignment != 0) {
      return InvalidArgument("its offset, ", offset, ", is not a multiple of the alignment, ",
                             file_.alignment);
    }
    BALLAST_ASSIGN_OR_RETURN(tensor.offset,
                             cursor_.Range(data_start_, offset, tensor.type.bytes()));
    return absl::OkStatus();
  }

  // Only the room that such a tensor takes shows it, and reading it would give wrong numbers.
  void CheckQ8_1(FileTensor& tensor) const {
    const int64_t bytes = tensor.type.bytes();
    if (tensor.type.dtype() != DType::kQ8_1 || bytes == 0) return;
    const uint64_t offset = tensor.offset - data_start_;
    const auto next = std::ranges::upper_bound(offsets_, offset);
    const uint64_t room = (next == offsets_.end() ? cursor_.size() - data_start_ : *next) - offset;
    const int64_t mistaken = bytes / Info(DType::kQ8_1).block_bytes * kMistakenQ8_1Bytes;
    if (std::cmp_greater_equal(room, mistaken) &&
        std::cmp_greater(room, RoundUp(bytes, file_.alignment))) {
      tensor.unusable = Cat("it takes ", room, " bytes where q8_1 takes ", bytes,
                            ": its writer gave each block 40 bytes instead of 36");
    }
  }

  Cursor& cursor_;
  TensorFile file_;
  uint32_t version_ = 0;
  std::string json_;
  std::vector<uint64_t> offsets_;  // As stated: from `data_start_`.
  int64_t data_start_ = 0;
};

template <class Number>
void Put(Number value, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void PutString(std::string_view text, std::string& bytes) {
  Put<uint64_t>(text.size(), bytes);
  bytes += text;
}

}  // namespace

absl::StatusOr<TensorFile> ReadGguf(Cursor& cursor) { return GgufReader(cursor).Read(); }

std::string GgufHeader(const NamedTensorType& tensor, std::string_view key,
                       std::string_view value) {
  std::string header = "GGUF";
  Put(kNewestVersion, header);
  Put<uint64_t>(1, header);  // Tensors.
  Put<uint64_t>(1, header);  // Keys.
  PutString(key, header);
  Put(ValueType::kString, header);
  PutString(value, header);
  PutString(tensor.name, header);
  Put<uint32_t>(tensor.type.rank(), header);
  for (int axis = tensor.type.rank() - 1; axis >= 0; --axis) Put(tensor.type.shape()[axis], header);
  Put<uint32_t>(Info(tensor.type.dtype()).gguf_id, header);
  Put<uint64_t>(0, header);  // The tensor's offset.
  header.resize(RoundUp(header.size(), TensorFile::kDefaultAlignment));
  return header;
}

}  // namespace ballast
