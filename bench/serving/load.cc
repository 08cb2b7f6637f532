// The C++ clients of bench/serving/run.py. Each scenario prints its samples in seconds, one a line.
//
//   ballast_load ADDRESS decode PROGRAM_FILE CLIENTS KEYS STEPS   each step; then all of them
//   ballast_load ADDRESS prefill PROGRAM_FILE TOKENS REPEATS      each prefill
//   ballast_load ADDRESS gap PROGRAM_FILE KEYS TOKENS             each step beside a prefill
//   ballast_load ADDRESS linear WEIGHT M K REPEATS                each round trip
//   ballast_load ADDRESS upload                                   a copy of each weight
//
// `hold` is `decode`, but first prints "holding" when the steps are done, and keeps its streams and
// workspaces until its standard input ends, so that their memory can be read.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <future>
#include <latch>
#include <random>
#include <string>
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

// One connection's greedy decoding, by a program from "tokens" to the next token.
class Decoder {
 public:
  Decoder(const std::string& address, const std::string& program_id)
      : client_(Connect(address)),
        program_id_(program_id),
        workspace_(Require(client_.CreateWorkspace(program_id)).id()) {}
  ~Decoder() { Require(client_.DeleteWorkspace(workspace_)); }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  void Prefill(int count, int first = 0) {
    std::vector<int32_t> tokens(count);
    for (int i = 0; i < count; ++i) tokens[i] = (first + i) % 256;
    Feed(tokens);
  }

  void Step() { Feed({next_}); }

  void Truncate(int64_t length) {
    length_ = Require(client_.TruncateWorkspace(workspace_, length)).length();
  }

 private:
  void Feed(const std::vector<int32_t>& tokens) {
    const Tensor input = Tensor::View(v1::DATA_TYPE_I32, {std::ssize(tokens)}, tokens);
    const auto reply = Require(client_.Run(program_id_, {{"tokens", input}}, workspace_, length_));
    length_ += std::ssize(tokens);
    next_ = reply.outputs.front().values<int32_t>().front();
  }

  Client client_;
  std::string program_id_;
  std::string workspace_;
  int64_t length_ = 0;
  int32_t next_ = 0;
};

std::string CreateProgram(const std::string& address, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  v1::Program program;
  if (!file || !program.ParseFromIstream(&file)) {
    Require(absl::InvalidArgumentError(path + " is not a serialized program"));
  }
  return Require(Connect(address).CreateProgram(program));
}

void HoldUntilEndOfInput() {
  std::puts("holding");
  std::fflush(stdout);
  while (std::getchar() != EOF) {
  }
}

Samples Decode(const std::string& address, const std::string& program, int clients, int keys,
               int steps, bool hold) {
  std::latch prefilled(clients);
  std::latch warm(clients + 1);
  std::latch done(clients + 1);
  std::latch released(1);
  std::vector<std::future<Samples>> runs;
  runs.reserve(clients);
  for (int i = 0; i < clients; ++i) {
    runs.push_back(std::async(std::launch::async, [&, i] {
      Decoder decoder(address, program);
      decoder.Prefill(keys, i);  // Clients with one text would all choose the same experts.
      prefilled.arrive_and_wait();
      Repeat(kWarmUps * 8, [&] { decoder.Step(); });  // Batches of each size must recur.
      decoder.Truncate(keys);
      warm.arrive_and_wait();
      Samples samples = Repeat(steps, [&] { decoder.Step(); });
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

Samples Prefill(const std::string& address, const std::string& program, int tokens, int repeats) {
  Decoder decoder(address, program);
  Samples samples;
  for (int i = 0; i < kWarmUps + repeats; ++i) {
    const double seconds = Repeat(1, [&] { decoder.Prefill(tokens); }).front();
    if (i >= kWarmUps) samples.push_back(seconds);
    decoder.Truncate(0);
  }
  return samples;
}

Samples Gap(const std::string& address, const std::string& program, int keys, int tokens) {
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
  const auto program = [&] { return CreateProgram(words[0], words[2]); };
  if (is("decode", 6) || is("hold", 6)) {
    return Decode(words[0], program(), number(3), number(4), number(5), is("hold", 6));
  }
  if (is("prefill", 5)) return Prefill(words[0], program(), number(3), number(4));
  if (is("gap", 5)) return Gap(words[0], program(), number(3), number(4));
  if (is("linear", 6)) return Linear(words[0], words[2], number(3), number(4), number(5));
  if (is("upload", 2)) return Upload(words[0]);
  return absl::InvalidArgumentError("no such scenario; bench/serving/run.py runs this program");
}

}  // namespace
}  // namespace ballast::bench

int main(int argc, char** argv) {
  using ballast::bench::Require;
  using ballast::bench::Run;
  for (const double seconds : Require(Run({argv + 1, argv + argc}))) std::printf("%.9f\n", seconds);
}
