// All that is known of a weight apart from its bytes, and the changes that can be made to that. The
// caches and the store apply the same changes in the same order.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "engine/base/tensor.h"
#include "engine/io/conversion.h"
#include "engine/io/file.h"

namespace ballast {

struct WeightSpec;

// Where the files of restorable weights are kept: under the roots, or in the store. Thread-safe.
class FileSource {
 public:
  virtual ~FileSource() = default;

  virtual absl::StatusOr<File> Open(const std::string& file) = 0;

  // Notes that the bytes of `weight` are no longer in their file, and returns the error for it.
  // `found` is of the file that was read, if any. `why` continues a sentence about it.
  virtual absl::Status Lost(const WeightSpec& weight, const FileStamp& found,
                            std::string_view why) = 0;
};

// A weight's other copy. It is trusted if the weight's CRC matches; or, until it has first been
// read, while the file's stamp does. So a file that was only touched or copied still serves.
struct Origin {
  std::shared_ptr<FileSource> source;
  std::string file;
  FileStamp stamp;
  int64_t offset = 0;
  bool big_endian = false;
  std::optional<DType> quantized_from;  // What the file holds, if not the weight's own dtype.
  std::shared_ptr<const Conversion> conversion;  // If any, `file` has the codes.

  bool operator==(const Origin&) const = default;
};

struct WeightSpec {
  std::string name;
  TensorType type;
  bool pinned = false;
  std::string path;    // That it was loaded by. Empty for an upload.
  std::string sha256;  // Of an upload, if it is known.
  std::optional<Origin> origin;
  std::optional<uint32_t> crc;  // Of the bytes as sent, as converted, or as they are in the file.
  bool preloaded = false;       // By the server's flags, which may therefore replace it.
  bool doubted = false;         // A change to it may have been lost, so it must not be served.

  bool is_upload() const { return path.empty(); }

  // As in ballast.v1.Weight. Empty while there is no CRC.
  std::string Version() const;
};

struct WeightChange {
  // kKeep changes nothing, and never reaches the store.
  enum class Kind : uint8_t { kPut, kPin, kUnpin, kDelete, kKeep };

  Kind kind = Kind::kPut;
  std::string device;
  WeightSpec spec;  // Only kPut uses more than the name. The others ignore an unknown one.
};

}  // namespace ballast
