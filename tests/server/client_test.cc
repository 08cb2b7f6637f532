// The C++ client against the ballastd that lies beside this program.
#include "ballast/client.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

namespace {
std::atomic<int> malloc_settings_changed = 0;
}  // namespace

// In place of glibc's, whose settings cannot be read back.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int mallopt(int /*setting*/, int /*value*/) noexcept {
  ++malloc_settings_changed;
  return 1;
}

namespace ballast::client {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

constexpr v1::DataType kF32 = v1::DATA_TYPE_F32;

class ClientTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::create_directory(folder_);
    std::ofstream(folder_ / "tokens") << "manage sesame\n";
    const auto binary =
        std::filesystem::read_symlink("/proc/self/exe").replace_filename("ballastd");
    const std::string command = "echo $$; cd '" + folder_.string() + "' && exec '" +
                                binary.string() + "' --devices=cpu --listen=" + listen_ +
                                " --metrics_listen= --weights_root=. "
                                "--token_file=tokens --stream_idle_timeout=200ms 2>&1";
    log_ = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
    pid_ = std::stoi(NextLine());
    constexpr std::string_view kListening = "listening on ";
    for (std::string line; !line.ends_with(" ready");) {
      line = NextLine();
      ASSERT_FALSE(line.empty()) << "ballastd did not start";
      if (const size_t at = line.find(kListening); at != std::string::npos) {
        address_ = line.substr(at + kListening.size());
      }
    }
    client_.emplace(address_, Options{.token = "sesame"});
  }

  void TearDown() override {
    client_.reset();
    if (pid_ > 0) kill(pid_, SIGTERM);
    EXPECT_EQ(pclose(log_), 0);
    std::filesystem::remove_all(folder_);
  }

  std::string NextLine() {
    std::string line;
    for (int c = 0; (c = std::fgetc(log_)) != EOF && c != '\n';) line += static_cast<char>(c);
    return line;
  }

  void UploadOnes(int64_t rows, int64_t columns) {
    const std::vector<float> ones(rows * columns, 1);
    const auto weight = client_->Upload("w", Tensor::View(kF32, {rows, columns}, ones));
    ASSERT_TRUE(weight.ok()) << weight.status();
  }

  // The sum of two copies of `value`, by the server. Needs UploadOnes(1, 2).
  float Twice(float value) {
    const auto reply = client_->Linear(Tensor::View(kF32, {2}, std::array{value, value}), "w");
    EXPECT_TRUE(reply.ok()) << reply.status();
    return reply.ok() ? reply->outputs[0].values<float>()[0] : -1;
  }

  const std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("ballast-client-" + std::to_string(getpid()));
  std::string listen_ = "127.0.0.1:0";
  FILE* log_ = nullptr;
  int pid_ = 0;
  std::string address_;
  std::optional<Client> client_;
};

TEST_F(ClientTest, WeightOfManyMessagesReadsBackWhole) {
  std::vector<float> values(2'000'003);
  std::iota(values.begin(), values.end(), 0.0F);
  ASSERT_TRUE(client_->Upload("w", Tensor::View(kF32, {std::ssize(values)}, values)).ok());
  const Tensor read = client_->Read("w").value();
  EXPECT_THAT(read.shape, ElementsAre(values.size()));
  EXPECT_TRUE(std::ranges::equal(read.values<float>(), values));

  // What the client returns has an owner, and so is sent without a copy.
  ASSERT_TRUE(client_->Upload("again", read).ok());
  ASSERT_TRUE(client_->Delete("w").ok());
  EXPECT_TRUE(std::ranges::equal(client_->Read("again").value().values<float>(), values));
  EXPECT_EQ(client_->Weights().value().size(), 1);
  EXPECT_EQ(client_->Info().value().devices(0).weights(), 1);
}

TEST_F(ClientTest, LinearSpansMessagesBothWays) {
  UploadOnes(64, 32);
  const std::vector<float> x(3 * 7000 * 32, 2);
  const Reply reply = client_->Linear(Tensor::View(kF32, {3, 7000, 32}, x), "w").value();
  EXPECT_EQ(reply.header.device(), "cpu:0");
  EXPECT_THAT(reply.outputs[0].shape, ElementsAre(3, 7000, 64));
  EXPECT_EQ(std::ranges::count(reply.outputs[0].values<float>(), 64.0F), 3 * 7000 * 64);
}

TEST_F(ClientTest, LoadGivesWeightsAndWholeDocuments) {
  const std::string note(3 << 20, 'n');
  const std::string header = R"({"__metadata__":{"note":")" + note +
                             R"("},"t":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})";
  const uint64_t size = header.size();
  std::ofstream(folder_ / "m.safetensors").write(reinterpret_cast<const char*>(&size), sizeof size)
      << header << "ab";
  const v1::LoadWeightsResponse loaded = client_->Load("m.safetensors", "m/").value();
  EXPECT_EQ(loaded.weights(0).name(), "m/t");
  EXPECT_NE(loaded.documents(0).data().find(note), std::string::npos);
  EXPECT_THAT(client_->Read("m/t").value().values<char>(), ElementsAre('a', 'b'));

  ASSERT_TRUE(client_->Upload("m/t", Tensor::View(kF32, {1}, std::array{1.0F})).ok());
  EXPECT_EQ(ErrorOf(client_->Load("m.safetensors", "m/").status()).reason(),
            v1::ERROR_REASON_NAME_TAKEN);
  ASSERT_TRUE(client_->Load("m.safetensors", "m/", /*replace=*/true).ok());
  EXPECT_THAT(client_->Read("m/t").value().values<char>(), ElementsAre('a', 'b'));
}

TEST_F(ClientTest, ProgramStepsThroughAWorkspace) {
  v1::Program program;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(R"(
      inputs { name: "zero" type { dtype: DATA_TYPE_F32 shape: [-1, 1, 2] } }
      inputs { name: "v" type { dtype: DATA_TYPE_F32 shape: [-1, 1, 2] } }
      ops { outputs: "mean" attention { q { value: "zero" } k { value: "zero" } v { value: "v" }
                                        causal: true cache { name: "only" } } }
      outputs: "mean")",
                                                            &program));
  const std::string id = client_->CreateProgram(program).value();
  const std::string workspace = client_->CreateWorkspace(id).value().id();
  const auto step = [&](float value, int64_t position) {
    return client_->Run(id,
                        {{"zero", Tensor::View(kF32, {1, 1, 2}, std::array{0.0F, 0.0F})},
                         {"v", Tensor::View(kF32, {1, 1, 2}, std::array{value, value})}},
                        workspace, position);
  };
  EXPECT_THAT(step(2, 0).value().outputs[0].values<float>(), Each(2));
  EXPECT_THAT(step(4, 1).value().outputs[0].values<float>(), Each(3));
  EXPECT_EQ(ErrorOf(step(4, 1).status()).reason(), v1::ERROR_REASON_WRONG_POSITION);
  EXPECT_EQ(client_->TruncateWorkspace(workspace, 1).value().length(), 1);
  EXPECT_THAT(step(8, 1).value().outputs[0].values<float>(), Each(5));
  EXPECT_EQ(client_->ForkWorkspace(workspace).value().length(), 2);
  ASSERT_TRUE(client_->DeleteWorkspace(workspace).ok());
  EXPECT_EQ(ErrorOf(step(8, 2).status()).reason(), v1::ERROR_REASON_WORKSPACE_LOST);
}

TEST_F(ClientTest, ErrorsKeepTheirReasonAndSubject) {
  const std::array x = {1.0F};
  for (const absl::Status& status :
       {client_->Linear(Tensor::View(kF32, {1}, x), "no").status(), client_->Read("no").status()}) {
    EXPECT_EQ(status.code(), absl::StatusCode::kNotFound);
    EXPECT_EQ(ErrorOf(status).reason(), v1::ERROR_REASON_WEIGHT_NOT_FOUND);
    EXPECT_EQ(ErrorOf(status).subject(), "no");
  }
  const std::vector<float> large(4 << 20);
  EXPECT_EQ(Client(address_).Upload("w", Tensor::View(kF32, {4 << 20}, large)).status().code(),
            absl::StatusCode::kUnauthenticated);
}

TEST_F(ClientTest, RetiredStreamIsReopened) {
  UploadOnes(1, 2);
  EXPECT_EQ(Twice(1), 2);
  std::this_thread::sleep_for(std::chrono::milliseconds(600));
  EXPECT_EQ(Twice(2), 4);
}

// The server stands in for the proxy, which it is not, so only a direct call succeeds.
TEST_F(ClientTest, HostThatIsExemptIsNotCalledThroughTheProxy) {
  const std::string named = "localhost" + address_.substr(address_.rfind(':'));
  const auto is_direct = [&](const std::string& target, const char* name, const std::string& list) {
    for (const char* other : {"no_grpc_proxy", "no_proxy", "NO_PROXY"}) unsetenv(other);
    setenv(name, list.c_str(), 1);
    setenv("grpc_proxy", ("http://" + address_).c_str(), 1);
    const bool direct = Client(target, {.token = "sesame"}).Info().ok();
    unsetenv("grpc_proxy");
    return direct;
  };
  EXPECT_TRUE(is_direct("dns:///" + named, "no_proxy", "localhost"));
  EXPECT_TRUE(is_direct("dns:///" + named, "NO_PROXY", "a.example, LocalHost"));
  EXPECT_TRUE(is_direct(named, "no_proxy", named));
  EXPECT_TRUE(is_direct(address_, "no_proxy", "*"));
  EXPECT_FALSE(is_direct(named, "no_proxy", "a.example"));
}

TEST_F(ClientTest, ProcessIsTunedOnlyOnRequest) {
  UploadOnes(1, 2);
  EXPECT_EQ(malloc_settings_changed, 0);
  const Client tuned(address_, {.tune_process = true});
  EXPECT_GT(malloc_settings_changed.exchange(0), 0);
}

TEST_F(ClientTest, ThreadsGetTheirOwnAnswers) {
  UploadOnes(1, 2);
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int id = 0; id < 8; ++id) {
    threads.emplace_back([this, value = static_cast<float>(id)] {
      for (int i = 0; i < 50; ++i) EXPECT_EQ(Twice(value), 2 * value);
    });
  }
}

class LocalClientTest : public ClientTest {
 protected:
  LocalClientTest() { listen_ = "unix:" + (folder_ / "socket").string(); }

  static int SharedMappings() {
    std::ifstream maps("/proc/self/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);) {
      count += line.find("memfd:ballast") != std::string::npos ? 1 : 0;
    }
    return count;
  }
};

TEST_F(LocalClientTest, TensorsOfEverySizePassThroughSharedMemory) {
  UploadOnes(2, 1);
  std::vector<Reply> replies;
  for (const int64_t rows : {1, 20'000, 20'000, 700'001, 700'001, 5, 20'000}) {
    std::vector<float> x(rows);
    std::iota(x.begin(), x.end(), static_cast<float>(replies.size()));
    replies.push_back(client_->Linear(Tensor::View(kF32, {rows, 1}, x), "w").value());
    EXPECT_EQ(SharedMappings(), replies.size() == 1 ? 1 : 2);
  }
  for (size_t call = 0; call < replies.size(); ++call) {
    std::vector<float> want(2 * replies[call].outputs[0].shape[0]);
    for (size_t i = 0; i < want.size(); ++i) want[i] = static_cast<float>(call + (i >> 1));
    EXPECT_TRUE(std::ranges::equal(replies[call].outputs[0].values<float>(), want)) << call;
  }
}

TEST_F(LocalClientTest, RetiredStreamIsReopenedAndErrorsKeepTheirReason) {
  UploadOnes(1, 2);
  EXPECT_EQ(Twice(1), 2);
  std::this_thread::sleep_for(std::chrono::milliseconds(600));
  EXPECT_EQ(Twice(2), 4);
  const std::array x = {1.0F};
  EXPECT_EQ(ErrorOf(client_->Linear(Tensor::View(kF32, {1}, x), "no").status()).reason(),
            v1::ERROR_REASON_WEIGHT_NOT_FOUND);
  EXPECT_EQ(Client(address_).Linear(Tensor::View(kF32, {1}, x), "w").status().code(),
            absl::StatusCode::kUnauthenticated);
}

}  // namespace
}  // namespace ballast::client
