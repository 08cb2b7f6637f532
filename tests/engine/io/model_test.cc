#include "engine/io/model.h"

#include <bit>

#include "tests/engine/io/sample_files.h"
#include "tests/engine/matchers.h"

namespace ballast {
namespace {

using absl::StatusCode;
using samples::Gguf;
using samples::Safetensors;
using ::testing::HasSubstr;

class ModelTest : public ::testing::Test {
 protected:
  std::string Write(const std::string& name, const std::string& bytes) const {
    return folder_.Write("root/" + name, bytes);
  }

  absl::StatusOr<Model> Read(const std::string& path) const {
    return ReadModel(Roots::Create({folder_ / "root"}).value(), path);
  }

  // "NAME:TYPE=DATA " for each tensor, or the error.
  std::string Tensors(const std::string& path) const {
    const absl::StatusOr<Model> model = Read(path);
    if (!model.ok()) return model.status().ToString();
    std::string text;
    for (const ModelFile& file : model->files) {
      for (const FileTensor& tensor : file.contents.tensors) {
        const std::string data = folder_.Read(file.path).substr(tensor.offset, tensor.type.bytes());
        text +=
            Cat(tensor.name, ":",
                tensor.unusable.empty() ? Cat(tensor.type.ToString(), "=", data) : tensor.unusable,
                " ");
      }
    }
    return text;
  }

  // The name has no extension: formats are told by content.
  std::string TensorsOf(const std::string& bytes) const { return Tensors(Write("file", bytes)); }
  std::string MetadataOf(const std::string& bytes) const {
    return Read(Write("file", bytes)).value().documents.at(0).data;
  }
  ::testing::AssertionResult Refused(const std::string& bytes, const std::string& text) const {
    return FailsWith(Read(Write("file", bytes)), StatusCode::kInvalidArgument, text);
  }

  static std::string Shard(int number, const std::string& tensor) {
    return Gguf().Split(number, 2, 2).Tensor(tensor, Gguf::kI8, {1}, tensor).Bytes();
  }

  void WriteShardedSafetensors(const std::string& folder, const std::string& index = kIndex) const {
    Write(folder + "/s1", Safetensors().Tensor("a", "U8", "[1]", "A").Bytes());
    Write(folder + "/s2", Safetensors().Tensor("b", "U8", "[1]", "B").Bytes());
    Write(folder + "/model.safetensors.index.json", index);
  }

  static constexpr const char* kIndex = R"({"weight_map": {"a": "s1", "b": "s2"}})";
  static constexpr const char* kIndexed = "a:u8[1]=A b:u8[1]=B ";
  static constexpr const char* kSplit = "a:i8[1]=a b:i8[1]=b ";

  samples::Folder folder_;
};

TEST_F(ModelTest, EveryGgufVersionAndByteOrderIsRead) {
  for (const int version : {1, 2, 3}) {
    for (const bool big_endian : {false, true}) {
      Gguf file(version, big_endian);
      file.Key("n", Gguf::kI32, file.Number(-7, 4)).Tensor("w", Gguf::kI8, {2, 3}, "abcdef");
      EXPECT_EQ(TensorsOf(file.Bytes()), "w:i8[2,3]=abcdef ");
      EXPECT_EQ(MetadataOf(file.Bytes()), R"({"n":-7})");
    }
  }
  EXPECT_EQ(TensorsOf("FUGG" + Gguf(3, true).Bytes().substr(4)), "");
  EXPECT_TRUE(Refused(Gguf(4).Bytes(), "version is 4"));
}

TEST_F(ModelTest, GgufTensorsMayBeLongNamedFiveDimensionalEmptyOrScalar) {
  const std::string name(160, 'n');
  EXPECT_EQ(TensorsOf(Gguf()
                          .Tensor(name, Gguf::kI8, {1, 2, 1, 2, 1}, "abcd")
                          .Tensor("scalar", Gguf::kF32, {}, "1234")
                          .Tensor("empty", Gguf::kQ4_0, {0, 32}, "")
                          .Bytes()),
            name + ":i8[1,2,1,2,1]=abcd scalar:f32[]=1234 empty:q4_0[0,32]= ");
  EXPECT_EQ(TensorsOf(Gguf().Bytes()), "");
}

TEST_F(ModelTest, GgufAlignmentIsAPowerOfTwoOrAMultipleOfEight) {
  for (const int alignment : {1, 4, 24, 256}) {
    EXPECT_EQ(TensorsOf(Gguf()
                            .Align(alignment)
                            .Tensor("a", Gguf::kI8, {1}, "a")
                            .Tensor("b", Gguf::kI8, {1}, "b")
                            .Bytes()),
              kSplit);
  }
  EXPECT_TRUE(Refused(Gguf().Align(0).Bytes(), "general.alignment cannot be '0'"));
  EXPECT_TRUE(Refused(Gguf().Align(12).Bytes(), "general.alignment"));
}

TEST_F(ModelTest, GgufMetadataBecomesValidJson) {
  Gguf file;
  file.Key("text", Gguf::kString, file.String("\"\\\n\xff"))
      .Key("text", Gguf::kString, file.String("repeated"))
      .Key("big", Gguf::kU64, file.Number(UINT64_MAX, 8))
      .Key("float", Gguf::kFloat, file.Number(std::bit_cast<uint32_t>(1e4F), 4))
      .Key("nan", Gguf::kFloat, file.Number(0x7fc00000, 4))
      .Key("nested", Gguf::kArray,
           file.ArrayOf(Gguf::kArray, 2) + file.ArrayOf(Gguf::kBool, 2) + file.Number(7, 2) +
               file.ArrayOf(Gguf::kString, 0));
  EXPECT_EQ(MetadataOf(file.Bytes()),
            R"({"text":"\"\\\n)"
            "\ufffd"
            R"(","big":18446744073709551615,"float":1e+04,"nan":null,"nested":[[true,false],[]]})");
}

TEST_F(ModelTest, TensorThatCannotBeReadSaysWhyAndSparesTheOthers) {
  EXPECT_EQ(TensorsOf(Gguf().Tensor("x", 202, {3}, "???").Tensor("a", Gguf::kI8, {1}, "a").Bytes()),
            "x:its GGUF type id, 202, is unknown or has been retired a:i8[1]=a ");
  EXPECT_EQ(
      TensorsOf(Safetensors().Tensor("x", "F3", "[8]", "???").Tensor("a", "I8", "[]", "a").Bytes()),
      "x:its dtype, 'F3', is unknown a:i8[]=a ");
  EXPECT_THAT(
      TensorsOf(Gguf().Tensor("x", Gguf::kQ8_1, {16, 32}, std::string(16 * 40, 'q')).Bytes()),
      HasSubstr("40 bytes instead of 36"));
  EXPECT_THAT(TensorsOf(Gguf(3, true).Tensor("x", 16, {256}, std::string(66, 'q')).Bytes()),
              HasSubstr("iq2_xxs has no agreed big-endian form"));
}

TEST_F(ModelTest, DamagedGgufIsRefusedWithTheNumbers) {
  const auto with = [](uint32_t type, const std::vector<uint64_t>& shape, uint64_t offset) {
    Gguf file;
    return file.Tensor("a", Gguf::kI8, {64}, std::string(64, 'a'))
        .TensorAt("b", type, shape, offset)
        .Bytes();
  };
  EXPECT_TRUE(Refused(with(Gguf::kI8, {1}, 64), "'b': its data needs 1 bytes"));
  EXPECT_TRUE(Refused(with(Gguf::kI8, {64}, -32), "cut short"));
  EXPECT_TRUE(Refused(with(Gguf::kI8, {1}, 32), "overlap"));
  EXPECT_TRUE(Refused(with(Gguf::kI8, {1}, 3), "offset, 3,"));
  EXPECT_TRUE(Refused(with(Gguf::kQ4_0, {33}, 0), "partial block"));
  EXPECT_TRUE(Refused(with(Gguf::kF32, {1ULL << 32, 1ULL << 32}, 0), "overflows"));
  EXPECT_TRUE(Refused(with(Gguf::kF32, std::vector<uint64_t>(9, 1), 0), "9 dimensions"));
  EXPECT_TRUE(
      Refused(Gguf().TensorAt("a", 0, {0}, 0).TensorAt("a", 0, {0}, 0).Bytes(), "two tensors"));

  const Gguf code;
  std::string nested;
  for (int i = 0; i < 1000; ++i) nested += code.ArrayOf(Gguf::kArray, 1);
  EXPECT_TRUE(Refused(Gguf().Key("k", Gguf::kArray, nested).Bytes(), "nest"));
  EXPECT_TRUE(
      Refused(Gguf().Key("k", Gguf::kString, code.Count(-1)).Bytes(), "18446744073709551615"));
  EXPECT_TRUE(Refused(Gguf().Key("k", Gguf::kArray, code.ArrayOf(0, -1)).Bytes(), "cut short"));
  EXPECT_TRUE(Refused(Gguf().Key("k", 13, "").Bytes(), "value type 13"));
  EXPECT_TRUE(Refused("GGUF" + code.Number(3, 4) + code.Count(-1) + code.Count(0), "the most"));
}

TEST_F(ModelTest, FileCutAnywhereIsCalledAnUnfinishedDownload) {
  for (const std::string& whole : {Gguf().Split(0, 0, 1).Tensor("a", Gguf::kI8, {2}, "ab").Bytes(),
                                   Safetensors().Tensor("a", "I8", "[2]", "ab").Bytes()}) {
    EXPECT_EQ(TensorsOf(whole), "a:i8[2]=ab ");
    for (size_t size = 0; size < whole.size(); ++size) Write(Cat(size), whole.substr(0, size));
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_THAT(Tensors(Cat(size)), HasSubstr("unfinished download")) << size;
    }
  }
}

TEST_F(ModelTest, WrongFileIsCalledWhatItIs) {
  EXPECT_TRUE(Refused("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"));
  EXPECT_TRUE(Refused("\n<!DOCTYPE html><title>401</title>", "HTML"));
  EXPECT_TRUE(Refused(std::string("PK\3\4\0\0\x08\x08\0\0archive/data.pkl", 26), "pickle"));
  EXPECT_TRUE(Refused("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9", "pickle"));
  EXPECT_TRUE(Refused(std::string(4096, '\0'), "unfinished download"));
  EXPECT_TRUE(Refused(R"({"error": "gated"})", "not a safetensors index"));
  EXPECT_TRUE(Refused("Entry not found", "starts with 'Entry not found'"));
}

TEST_F(ModelTest, SafetensorsMayBeUnalignedPaddedOrHaveNullMetadata) {
  const std::string file = Safetensors()
                               .Metadata("null")
                               .Tensor("z", "U8", "[1]", "z")
                               .Tensor("f", "F32", "[]", "1234")
                               .Tensor("six", "F6_E2M3", "[2,2]", "abc")
                               .Bytes();
  EXPECT_EQ(TensorsOf(file), "z:u8[1]=z f:f32[]=1234 six:f6_e2m3[2,2]=abc ");
  EXPECT_EQ(MetadataOf(file), "{}");
  EXPECT_EQ(MetadataOf(Safetensors().Metadata(R"({"format":"pt"})").Bytes()), R"({"format":"pt"})");
  const std::string empty = R"("e":{"dtype":"F16","shape":[0,3],"data_offsets":[0,0],"extra":1})";
  EXPECT_EQ(TensorsOf(Safetensors::FromJson(Cat(" \n{", empty, ",", empty, "}   "))),
            "e:f16[0,3]= ");
}

TEST_F(ModelTest, SafetensorsIsNotMistakenForWhatItsLengthSpells) {
  for (const size_t length : {size_t{'{'}, size_t{'<'}, size_t{0x280}}) {
    EXPECT_EQ(TensorsOf(Safetensors::FromJson(Cat("{}", std::string(length - 2, ' ')))), "");
  }
}

TEST_F(ModelTest, DamagedSafetensorsIsRefusedWithTheNumbers) {
  const auto with = [](const std::string& shape, const std::string& offsets) {
    return Safetensors::FromJson(
        Cat(R"({"a":{"dtype":"U8","shape":)", shape, R"(,"data_offsets":)", offsets, "}}"), "1234");
  };
  EXPECT_TRUE(Refused(with("[3]", "[0,4]"), "takes 3 bytes, and its data_offsets span 4"));
  EXPECT_TRUE(Refused(with("[3]", "[0,3]"), "1 bytes of its data belong to no tensor"));
  EXPECT_TRUE(Refused(with("[4]", "[4,0]"), "[4,0]"));
  EXPECT_TRUE(Refused(with("[-4]", "[0,4]"), "[-4]"));
  EXPECT_TRUE(Refused(with("[4.5]", "[0,4]"), "[4.5]"));
  EXPECT_TRUE(Refused(with("[4]", "[0,18446744073709551615]"), "list of counts"));
  EXPECT_TRUE(Refused(with("[4294967296,4294967296]", "[0,4]"), "overflows"));
  EXPECT_TRUE(Refused(with(std::string(100000, '['), "[0,4]"), "nests"));
  EXPECT_TRUE(Refused(Safetensors::FromJson(R"({"a":7})"), "no dtype"));
  EXPECT_TRUE(Refused(Safetensors::FromJson("{\"\xff\":"), "JSON is damaged"));
}

TEST_F(ModelTest, AnyShardNamesItsWholeSet) {
  const std::string first = Write("m/m-00001-of-00002.gguf", Shard(0, "a"));
  EXPECT_TRUE(FailsWith(Read(first), StatusCode::kNotFound, "m-00002-of-00002.gguf"));
  const std::string second = Write("m/m-00002-of-00002.gguf", Shard(1, "b"));
  for (const std::string& path : {first, second, std::string("m")})
    EXPECT_EQ(Tensors(path), kSplit);
}

TEST_F(ModelTest, ShardsThatDisagreeAreRefused) {
  const auto with = [&](const std::string& first, const std::string& second) {
    Write("m-00002-of-00002.gguf", second);
    return Tensors(Write("m-00001-of-00002.gguf", first));
  };
  EXPECT_THAT(with(Shard(0, "a"), Shard(0, "b")), HasSubstr("says that it is shard 1 of 2"));
  EXPECT_THAT(with(Shard(0, "a"), Shard(1, "a")), HasSubstr("is in both"));
  EXPECT_THAT(with(Gguf().Split(0, 2, 5).Bytes(), Shard(1, "b")), HasSubstr("there are 5"));
  EXPECT_THAT(
      with(Gguf().Align(256).Split(0, 2, 1).Bytes(),
           Gguf().Align(256, false).Split(1, 2, 1).Tensor("b", Gguf::kI8, {1}, "b").Bytes()),
      HasSubstr("alignment 32 and the first shard 256"));
  EXPECT_TRUE(Refused(Shard(1, "b"), "is shard 2 of 2, and the others cannot be found"));
}

TEST_F(ModelTest, IndexMayHaveABomAndCrlf) {
  WriteShardedSafetensors(
      "m", "\xef\xbb\xbf\r\n{\"weight_map\": {\r\n\"a\": \"s1\",\r\n\"b\": \"s2\"}}\r\n");
  EXPECT_EQ(Tensors("m/model.safetensors.index.json"), kIndexed);
}

TEST_F(ModelTest, IndexIsConfinedAndChecked) {
  const std::string outside =
      folder_.Write("outside", Safetensors().Tensor("a", "U8", "[]", "!").Bytes());
  for (const std::string& shard : {outside, std::string("../../outside")}) {
    WriteShardedSafetensors("m", Cat(R"({"weight_map": {"a": ")", shard, "\"}}"));
    EXPECT_TRUE(FailsWith(Read("m"), StatusCode::kPermissionDenied));
  }
  WriteShardedSafetensors("m", R"({"weight_map": {"a": "s2"}})");
  EXPECT_TRUE(FailsWith(Read("m"), StatusCode::kInvalidArgument, "puts tensor 'a' in 's2'"));
}

TEST_F(ModelTest, HuggingFaceCacheIsReadThroughItsLinks) {
  WriteShardedSafetensors("blobs");
  Write("blobs/config.json", "\xef\xbb\xbf{\"n\":1}");
  for (const std::string& name : folder_.List("root/blobs")) {
    std::filesystem::rename(folder_ / ("root/blobs/" + name),
                            folder_ / Cat("root/blobs/0", name, "0"));
    folder_.Link("root/snapshots/main/" + name, Cat("../../blobs/0", name, "0"));
  }
  EXPECT_EQ(Tensors("snapshots/main"), kIndexed);
  const Model model = Read("snapshots/main/").value();
  ASSERT_EQ(model.documents.size(), 2);
  EXPECT_EQ(model.documents[1].name + model.documents[1].data, "config.json{\"n\":1}");
}

TEST_F(ModelTest, FolderMustHoldOneModel) {
  Write("m/README.md", "");
  EXPECT_TRUE(FailsWith(Read("m"), StatusCode::kNotFound, "no GGUF or safetensors"));
  Write("m/pytorch_model.bin", "PK\3\4 and so on");
  EXPECT_THAT(Tensors("m"), HasSubstr("pickle"));
  Write("m/._q4.gguf", "");
  Write("m/q4.gguf", Gguf().Tensor("a", Gguf::kI8, {}, "a").Bytes());
  EXPECT_EQ(Tensors("m"), "a:i8[]=a ");
  Write("m/q8.gguf", Gguf().Bytes());
  EXPECT_THAT(Tensors("m"), HasSubstr("q4.gguf, q8.gguf"));
  Write("n/model-00001-of-00002.safetensors", Safetensors().Bytes());
  EXPECT_THAT(Tensors("n"), HasSubstr("no model.safetensors.index.json"));
}

}  // namespace
}  // namespace ballast
