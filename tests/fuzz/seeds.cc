// fuzz_seeds FOLDER: writes each fuzzer's first inputs into FOLDER/NAME_fuzzer/.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "tests/engine/io/sample_files.h"
#include "tests/fuzz/request_seeds.h"

namespace ballast::samples {
namespace {

std::string GgufSeed(int version, bool big_endian) {
  Gguf file(version, big_endian);
  return file.Align(8)
      .Split(0, 1, 5)
      .Key("float", Gguf::kFloat, file.Number(0x3fc00000, 4))
      .Key("nested", Gguf::kArray,
           file.ArrayOf(Gguf::kArray, 2) + file.ArrayOf(Gguf::kString, 1) + file.String("\u00e9") +
               file.ArrayOf(Gguf::kBool, 1) + file.Number(1, 1))
      .Tensor("scalar", Gguf::kF32, {}, RandomBytes(4, 0))
      .Tensor("empty", Gguf::kF16, {3, 0}, "")
      .Tensor("q4", Gguf::kQ4_0, {2, 32}, RandomBytes(36, 1))
      .Tensor("q8", Gguf::kQ8_1, {1, 1, 32}, RandomBytes(36, 2))
      .Tensor("unknown", 202, {1}, "?")
      .Bytes();
}

std::vector<std::string> SafetensorsSeeds() {
  return {Safetensors().Metadata("null").Bytes(),
          Safetensors().Tensor("a", "BF16", "[2,1]", "1234").Tensor("b", "BOOL", "[]", "1").Bytes(),
          Safetensors()
              .Metadata(R"({"format":"\u00e9"})")
              .Tensor("six", "F6_E2M3", "[4]", "123")
              .Tensor("empty", "F32", "[0,3]", "")
              .Tensor("unknown", "F3", "[1]", "?")
              .Bytes(),
          R"({"metadata":{"total_size":5},"weight_map":{"a":"one","b":"two"}})"};
}

void Write(const std::filesystem::path& folder, const std::vector<std::string>& seeds) {
  std::filesystem::create_directories(folder);
  for (size_t i = 0; i < seeds.size(); ++i) {
    std::ofstream(folder / std::to_string(i), std::ios::binary) << seeds[i];
  }
}

}  // namespace
}  // namespace ballast::samples

int main(int argc, char** argv) {
  using namespace ballast::samples;  // NOLINT(google-build-using-namespace)
  if (argc != 2) {
    std::cerr << "Usage: fuzz_seeds FOLDER\n";
    return 2;
  }
  const std::filesystem::path folder = argv[1];
  Write(folder / "gguf_fuzzer", {GgufSeed(1, false), GgufSeed(2, true), GgufSeed(3, false)});
  Write(folder / "safetensors_fuzzer", SafetensorsSeeds());
  Write(folder / "request_fuzzer", RequestSeeds());
  return 0;
}
