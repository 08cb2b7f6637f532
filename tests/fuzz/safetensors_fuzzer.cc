#include "tests/fuzz/file_checks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ballast::CheckFileReader(ballast::FileFormat::kSafetensors, data, size);
  ballast::CheckFileReader(ballast::FileFormat::kSafetensorsIndex, data, size);
  return 0;
}
