// Weights with a store, and ways to harm it.
#pragma once

#include <sys/resource.h>

#include <csignal>
#include <string>

#include "engine/base/log.h"
#include "tests/engine/weights/weights_fixture.h"

namespace ballast::weights_test {

inline constexpr const char* kJournal = "store/v1/journal";

class StoreTest : public WeightsFixture {
 protected:
  void SetUp() override {
    options_.store_dir = folder_ / "store";
    WeightsFixture::SetUp();
  }

  // Returns what the start logged.
  std::string RestartLogging() {
    SetLogLevel(Level::kInfo);
    ::testing::internal::CaptureStderr();
    const absl::Status status = Restart();
    std::string log = ::testing::internal::GetCapturedStderr();
    EXPECT_OK(status);
    return log;
  }

  int64_t Files(const std::string& part) const {
    return std::ssize(folder_.List("store/v1/" + part));
  }

  std::string FileOf(const std::string& name) const {
    return folder_ / Cat("store/v1/weights/", Get(name).sha256, ".safetensors");
  }

  void FlipByte(const std::string& path, size_t position) const {
    std::string bytes = folder_.Read(path);
    bytes.at(position) ^= 1;
    folder_.Write(path, bytes);
  }
};

// Writes beyond `bytes` fail, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

}  // namespace ballast::weights_test
