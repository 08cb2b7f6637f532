#include "tests/fuzz/file_checks.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <vector>

#include "engine/base/text.h"
#include "engine/io/byte_order.h"
#include "engine/io/safetensors.h"

namespace ballast {
namespace {

void Require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", promise);
  std::abort();
}

void CheckMessage(const absl::Status& status) {
  const std::string message(status.message());
  Require(status.ok() || absl::IsInvalidArgument(status), "a bad file is INVALID_ARGUMENT");
  Require(IsUtf8(message) && std::ranges::none_of(message, [](uint8_t c) { return c < ' '; }),
          "a message is one line of text");
}

void CheckContents(const File& file, const TensorFile& contents) {
  Require(nlohmann::json::accept(contents.metadata), "the metadata is JSON");
  for (const FileTensor& tensor : contents.tensors) {
    Require(IsUtf8(tensor.unusable), "a reason is text");
    if (!tensor.unusable.empty()) continue;
    std::vector<std::byte> data(tensor.type.bytes());
    Require(file.Read(tensor.offset, data).ok(), "a tensor lies within the file");
    if (contents.big_endian) SwapBytes(tensor.type.dtype(), data);
  }
}

}  // namespace

void CheckFileReader(FileFormat format, const uint8_t* data, size_t size) {
  const File file(memfd_create("input", MFD_CLOEXEC), "input");
  Require(file.Write(0, std::as_bytes(std::span(data, size))).ok(), "the input can be written");
  CheckMessage(IdentifyFile(file).status());
  if (format == FileFormat::kSafetensorsIndex) {
    CheckMessage(ReadSafetensorsIndex(file).status());
    return;
  }
  const absl::StatusOr<TensorFile> contents = ReadTensorFile(file, format);
  CheckMessage(contents.status());
  if (contents.ok()) CheckContents(file, *contents);
}

}  // namespace ballast
