#include "tests/fuzz/file_checks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ballast::CheckFileReader(ballast::FileFormat::kGguf, data, size);
  return 0;
}
