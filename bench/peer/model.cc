// ballast_peer: ggml's side of bench/serving/run.py, on one of its files of random weights.
//
// Each line that it prints is a name and numbers: times in seconds, or the logits that run.py
// compares with Ballast's. The sequence's token at position i is i % 256.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/flags.h"
#include "bench/peer/backend.h"
#include "bench/peer/llama.h"
#include "bench/peer/model_file.h"
#include "bench/peer/rpc_server.h"

namespace ballast::bench::peer {
namespace {

using Clock = std::chrono::steady_clock;

constexpr char kUsage[] =
    "usage: ballast_peer --model=FILE --device=CUDA0 [--through=process|rpc] [--keys=1024] "
    "[--steps=256] [--prefill=512] [--repeats=20] [--linear=MxREPEATS,...]";
constexpr int kWarmUps = 4;  // ggml records a CUDA graph on a graph's second run.
constexpr int64_t kWideStep = 64;

template <class T>
void Print(const std::string& name, const std::vector<T>& numbers) {
  std::printf("%s", name.c_str());
  for (const double number : numbers) std::printf(" %.7g", number);
  std::printf("\n");
}

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Times work(0) to work(repeats - 1), after warming up with work(0).
template <class Work>
std::vector<double> Repeat(int64_t repeats, Work work) {
  for (int i = 0; i < kWarmUps; ++i) work(0);
  std::vector<double> samples;
  for (int64_t i = 0; i < repeats; ++i) {
    const Clock::time_point start = Clock::now();
    work(i);
    samples.push_back(SecondsSince(start));
  }
  return samples;
}

std::vector<int32_t> Tokens(int64_t position, int64_t count) {
  std::vector<int32_t> tokens(count);
  for (int64_t i = 0; i < count; ++i) tokens[i] = static_cast<int32_t>((position + i) % 256);
  return tokens;
}

// Times `count` tokens after `position` keys, and prints the last one's logits.
void TimePass(const std::string& name, const Llama& model, int64_t position, int64_t count,
              Pass::Scores scores, int64_t repeats) {
  Pass pass(model, count, position + count, scores);
  const std::vector<int32_t> tokens = Tokens(position, count);
  Print(name, Repeat(repeats, [&](int64_t) { pass.Run(tokens, position); }));
  Print(name + "_logits", pass.Logits());
}

// Times greedy steps after `keys` keys, and prints the first one's logits.
void TimeDecode(const Llama& model, int64_t keys, int64_t steps) {
  Pass pass(model, 1, keys + steps, Pass::Scores::kLastToken);
  std::vector<int32_t> token = Tokens(keys, 1);
  token[0] = pass.Run(token, keys);
  Print("decode_logits", pass.Logits());
  Print("decode", Repeat(steps, [&](int64_t step) { token[0] = pass.Run(token, keys + step); }));
}

// From the host's memory to the host's memory.
void TimeLinear(const Backend& backend, ggml_tensor* weight, int64_t m, int64_t repeats) {
  const ggml_context_ptr inputs = NewTensors(1);
  ggml_tensor* x = ggml_new_tensor_2d(inputs.get(), GGML_TYPE_F32, weight->ne[0], m);
  const ggml_backend_buffer_ptr memory = backend.Allocate(inputs.get());
  Graph graph(backend, 3);
  ggml_tensor* y = ggml_mul_mat(graph.ops(), weight, x);
  graph.Add(y);
  graph.Plan();

  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> input(ggml_nelements(x));
  std::ranges::generate(input, [&] { return normal(random); });
  std::vector<float> output(ggml_nelements(y));
  Print("linear_" + std::to_string(m), Repeat(repeats, [&](int64_t) {
          graph.Write(x, input.data());
          graph.Start();
          graph.Read(y, output.data());
        }));
}

void Main(Flags flags) {
  const std::string path = flags.Take("model", "");
  const std::string device = flags.Take("device", "");
  const std::string through = flags.Take("through", "process");
  const int64_t keys = ParsePositive(flags.Take("keys", "1024"));
  const int64_t steps = ParsePositive(flags.Take("steps", "256"));
  const int64_t prefill = ParsePositive(flags.Take("prefill", "512"));
  const int64_t repeats = ParsePositive(flags.Take("repeats", "20"));
  std::vector<std::vector<int64_t>> linears;
  for (const std::string& text : flags.TakeList("linear", "")) {
    if (!text.empty()) linears.push_back(ParseExtents(text, "512x50"));
  }
  flags.RejectUnknown();
  if (path.empty() || device.empty() || (through != "process" && through != "rpc")) {
    throw std::runtime_error(kUsage);
  }

  std::optional<RpcServer> server;
  if (through == "rpc") server.emplace(device);
  const Backend backend(server ? server->Connect() : FindDevice(device));
  // The device's first allocation also starts its driver, which is no part of loading.
  const ggml_backend_buffer_ptr first(ggml_backend_alloc_buffer(backend.get(), 1));
  const Clock::time_point start = Clock::now();
  const ModelFile file(backend, path);
  Print("load", std::vector{SecondsSince(start)});

  const Llama model(backend, file, std::max(prefill, keys + std::max(steps, kWideStep)));
  TimePass("prefill", model, 0, prefill, Pass::Scores::kLastToken, repeats);
  Pass(model, keys, keys, Pass::Scores::kLastToken).Run(Tokens(0, keys), 0);
  TimeDecode(model, keys, steps);
  TimePass("decode_64", model, keys, kWideStep, Pass::Scores::kEveryToken, repeats);
  for (const std::vector<int64_t>& linear : linears) {
    TimeLinear(backend, file.Weight("blk.0.attn_q.weight"), linear[0], linear[1]);
  }
}

}  // namespace
}  // namespace ballast::bench::peer

int main(int argc, char** argv) {
  try {
    ballast::bench::peer::Main(ballast::bench::Flags({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ballast_peer: %s\n", error.what());
    return 1;
  }
}
