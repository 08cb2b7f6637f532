// The C++ clients of bench/serving/run.py. Each scenario prints its samples in seconds, one a line.
//
//   ballast_load ADDRESS decode PROGRAMS CLIENTS KEYS STEPS   each step; then all of them
//   ballast_load ADDRESS think PROGRAMS CLIENTS KEYS STEPS US  likewise, with a pause after each
//   ballast_load ADDRESS prefill PROGRAMS TOKENS REPEATS      each prefill
//   ballast_load ADDRESS gap PROGRAMS KEYS TOKENS             each step beside a prefill
//   ballast_load ADDRESS linear WEIGHT M K REPEATS            each round trip
//   ballast_load ADDRESS upload                               a copy of each weight
//
// PROGRAMS are files of serialized programs, with commas between, which the clients take in turn.
// Each gets "tokens", and gives the next one as "next". Any other input NAME of FILE has the
// bytes of FILE.NAME at every step. No two prompts are alike.
//
// `hold` is `decode`, but first prints "holding" when the steps are done, and keeps its streams and
// workspaces until its standard input ends, so that their memory can be read.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <future>
#include <latch>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "ballast/client.h"

namespace ballast::bench {
namespace {

using client::Client;
using client::Tensor;
using Clock = std::chrono::steady_clock;
using Samples = std::vector<double>;

constexpr int kWarmUps = 4;  // Enough to plan a program and to record its graph.

void Require(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "ballast_load: %s\n", status.ToString().c_str());
  std::_Exit(1);
}

template <class T>
T Require(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

Client Connect(const std::string& address) { return Client(address, {.tune_process = true}); }

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

template <class Work>
Samples Repeat(int repeats, Work work) {
  Samples samples;
  for (int i = 0; i < repeats; ++i) {
    const Clock::time_point start = Clock::now();
    work();
    samples.push_back(SecondsSince(start));
  }
  return samples;
}

std::string ReadFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) Require(absl::NotFoundError("cannot read " + path));
  return {std::istreambuf_iterator(file), {}};
}

using Inputs = std::vector<std::pair<std::string, Tensor>>;

struct StoredProgram {
  std::string id;
  Inputs inputs;  // All but the tokens.
};

StoredProgram Store(Client& client, const std::string& path) {
  v1::Program program;
  if (!program.ParseFromString(ReadFile(path))) {
    Require(absl::InvalidArgumentError(path + " is not a serialized program"));
  }
  StoredProgram stored = {Require(client.CreateProgram(program))};
  for (const auto& input : program.inputs()) {
    if (input.name() == "tokens") continue;
    const auto bytes = std::make_shared<std::string>(ReadFile(path + "." + input.name()));
    std::vector<int64_t> shape;
    for (const int64_t size : input.type().shape()) shape.push_back(size < 0 ? 1 : size);
    Tensor tensor = Tensor::View(input.type().dtype(), std::move(shape), *bytes);
    tensor.owner = bytes;
    stored.inputs.emplace_back(input.name(), std::move(tensor));
  }
  return stored;
}

std::vector<StoredProgram> StoreAll(const std::string& address, const std::string& paths) {
  Client client = Connect(address);
  std::vector<StoredProgram> programs;
  std::istringstream list(paths);
  for (std::string path; std::getline(list, path, ',');) programs.push_back(Store(client, path));
  return programs;
}

// One connection's decoding.
class Decoder {
 public:
  Decoder(const std::string& address, const StoredProgram& program)
      : client_(Connect(address)),
        program_id_(program.id),
        inputs_(program.inputs),
        workspace_(Require(client_.CreateWorkspace(program.id)).id()) {
    inputs_.emplace_back("tokens", Tensor());
  }
  ~Decoder() { Require(client_.DeleteWorkspace(workspace_)); }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  void Prefill(int count) {
    constexpr int kLeastVocabulary = 256;
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random_() % kLeastVocabulary);
    Feed(tokens);
  }

  void Step() { Feed({next_}); }

  void Truncate(int64_t length) {
    length_ = Require(client_.TruncateWorkspace(workspace_, length)).length();
  }

 private:
  void Feed(const std::vector<int32_t>& tokens) {
    inputs_.back().second = Tensor::View(v1::DATA_TYPE_I32, {std::ssize(tokens)}, tokens);
    const auto reply = Require(client_.Run(program_id_, inputs_, workspace_, length_));
    length_ += std::ssize(tokens);
    const auto& named = reply.header.outputs();
    const auto next = std::ranges::find(named, "next", &v1::Output::name);
    next_ = reply.outputs.at(next - named.begin()).values<int32_t>().front();
  }

  Client client_;
  std::string program_id_;
  Inputs inputs_;
  std::string workspace_;
  std::mt19937 random_{std::random_device()()};
  int64_t length_ = 0;
  int32_t next_ = 0;
};

void HoldUntilEndOfInput() {
  std::puts("holding");
  std::fflush(stdout);
  while (std::getchar() != EOF) {
  }
}

Samples Decode(const std::string& address, std::span<const StoredProgram> programs, int clients,
               int keys, int steps, bool hold, std::chrono::microseconds pause = {}) {
  std::latch prefilled(clients);
  std::latch warm(clients + 1);
  std::latch done(clients + 1);
  std::latch released(1);
  std::vector<std::future<Samples>> runs;
  runs.reserve(clients);
  for (int i = 0; i < clients; ++i) {
    runs.push_back(std::async(std::launch::async, [&, i] {
      Decoder decoder(address, programs[i % programs.size()]);
      decoder.Prefill(keys);
      prefilled.arrive_and_wait();
      const auto step = [&] {
        decoder.Step();
        std::this_thread::sleep_for(pause);
      };
      Repeat(kWarmUps * 8, step);  // Batches of each size must recur.
      decoder.Truncate(keys);
      warm.arrive_and_wait();
      Samples samples = Repeat(steps, step);
      done.arrive_and_wait();
      released.wait();
      return samples;
    }));
  }
  warm.arrive_and_wait();
  const Clock::time_point start = Clock::now();
  done.arrive_and_wait();
  const double total = SecondsSince(start);
  if (hold) HoldUntilEndOfInput();
  released.count_down();

  Samples samples;
  for (auto& run : runs) std::ranges::copy(run.get(), std::back_inserter(samples));
  samples.push_back(total);
  return samples;
}

Samples Prefill(const std::string& address, const StoredProgram& program, int tokens, int repeats) {
  Decoder decoder(address, program);
  Samples samples;
  for (int i = 0; i < kWarmUps + repeats; ++i) {
    const double seconds = Repeat(1, [&] { decoder.Prefill(tokens); }).front();
    if (i >= kWarmUps) samples.push_back(seconds);
    decoder.Truncate(0);
  }
  return samples;
}

Samples Gap(const std::string& address, const StoredProgram& program, int keys, int tokens) {
  Decoder decoder(address, program);
  Decoder other(address, program);
  decoder.Prefill(keys);
  Repeat(kWarmUps, [&] { decoder.Step(); });
  auto prefill = std::async(std::launch::async, [&] { other.Prefill(tokens); });
  Samples samples;
  do {
    samples.push_back(Repeat(1, [&] { decoder.Step(); }).front());
  } while (prefill.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  return samples;
}

Samples Linear(const std::string& address, const std::string& weight, int64_t m, int64_t k,
               int repeats) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  const auto values = std::make_shared<std::vector<float>>(m * k);
  for (float& value : *values) value = normal(random);
  Tensor x = Tensor::View(v1::DATA_TYPE_F32, {m, k}, *values);
  x.owner = values;

  Client client = Connect(address);
  const auto call = [&] { Require(client.Linear(x, weight)); };
  Repeat(kWarmUps, call);
  return Repeat(repeats, call);
}

Samples Upload(const std::string& address) {
  Client client = Connect(address);
  Samples samples;
  for (const v1::Weight& weight : Require(client.Weights())) {
    const Tensor tensor = Require(client.Read(weight.name()));
    const std::string copy = "copy/" + weight.name();
    samples.push_back(Repeat(1, [&] { Require(client.Upload(copy, tensor)); }).front());
  }
  return samples;
}

absl::StatusOr<Samples> Run(const std::vector<std::string>& words) {
  const auto is = [&](const char* scenario, size_t count) {
    return words.size() == count && words[1] == scenario;
  };
  const auto number = [&](size_t index) { return std::stoi(words[index]); };
  const auto programs = [&] { return StoreAll(words[0], words[2]); };
  if (is("decode", 6) || is("hold", 6)) {
    return Decode(words[0], programs(), number(3), number(4), number(5), is("hold", 6));
  }
  if (is("think", 7)) {
    return Decode(words[0], programs(), number(3), number(4), number(5), /*hold=*/false,
                  std::chrono::microseconds(number(6)));
  }
  if (is("prefill", 5)) return Prefill(words[0], programs().at(0), number(3), number(4));
  if (is("gap", 5)) return Gap(words[0], programs().at(0), number(3), number(4));
  if (is("linear", 6)) return Linear(words[0], words[2], number(3), number(4), number(5));
  if (is("upload", 2)) return Upload(words[0]);
  return absl::InvalidArgumentError("no such scenario; bench/serving/run.py runs this program");
}

}  // namespace
}  // namespace ballast::bench

int main(int argc, char** argv) {
  using ballast::bench::Require;
  using ballast::bench::Run;
  // The clients stand for as many processes. So each polls its own socket, where gRPC would have
  // them take turns at polling for all.
  setenv("GRPC_POLL_STRATEGY", "poll", /*overwrite=*/1);
  for (const double seconds : Require(Run({argv + 1, argv + argc}))) std::printf("%.9f\n", seconds);
}
