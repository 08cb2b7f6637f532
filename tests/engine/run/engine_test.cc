#include "tests/engine/run/engine_test.h"

#include <cmath>
#include <cstdlib>
#include <random>
#include <thread>

#include "engine/backends/cuda_backend.h"
#include "engine/backends/open.h"
#include "engine/weights/weights.h"

namespace ballast {
namespace {

class ControlledBackend : public Backend {
 public:
  ControlledBackend(std::unique_ptr<Backend> real, Controls& controls)
      : real_(std::move(real)), info_(real_->info()), controls_(controls) {
    info_.pads_batches = true;
  }

  const DeviceInfo& info() const override { return info_; }
  absl::Status Health() override {
    return controls_.dead ? Error(Reason::kDeviceFailed, info_.name, "dead") : real_->Health();
  }
  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override {
    if (controls_.out_of_memory) return Error(Reason::kOverBudget, info_.name, "out of memory");
    ++controls_.allocations;
    return real_->Allocate(bytes);
  }
  absl::StatusOr<std::byte*> AllocateHost(int64_t bytes) override {
    ++controls_.allocations;
    return real_->AllocateHost(bytes);
  }
  absl::StatusOr<std::vector<double>> Finish() override {
    ++controls_.at_gate;
    const std::scoped_lock lock(controls_.gate);
    auto intervals = real_->Finish();
    BALLAST_RETURN_IF_ERROR(Health());
    if (controls_.failing_finishes-- > 0) return absl::InternalError("injected");
    return intervals;
  }

  absl::StatusOr<std::vector<double>> FinishMarks(size_t marks) override {
    return real_->FinishMarks(marks);
  }
  absl::StatusOr<bool> Reaches(size_t marks, Clock::time_point until) override {
    ++controls_.at_due_gate;
    const std::scoped_lock lock(controls_.due_gate);
    return controls_.lingers ? false : real_->Reaches(marks, until);
  }
  void Free(std::byte* data, int64_t bytes) override { real_->Free(data, bytes); }
  void FreeHost(std::byte* data, int64_t bytes) override { real_->FreeHost(data, bytes); }
  PoolUsage pool_usage() override { return real_->pool_usage(); }
  absl::Status CopyAside(std::byte* target, const std::byte* source, int64_t bytes) override {
    return real_->CopyAside(target, source, bytes);
  }
  WeightLayout LayoutOf(const TensorType& type) const override { return real_->LayoutOf(type); }
  absl::Status WriteWeight(const kernels::Matrix& weight, int64_t offset,
                           std::span<const std::byte> piece) override {
    return real_->WriteWeight(weight, offset, piece);
  }
  absl::Status ReadWeight(const kernels::Matrix& weight, int64_t offset,
                          std::span<std::byte> piece) override {
    return real_->ReadWeight(weight, offset, piece);
  }
  int64_t ScratchBytes(const kernels::Op& op) const override { return real_->ScratchBytes(op); }
  absl::Status Copy(std::byte* target, const std::byte* source, int64_t bytes) override {
    return real_->Copy(target, source, bytes);
  }
  absl::Status Launch(const kernels::Op& op, std::span<std::byte> scratch) override {
    if (controls_.host_out_of_memory) throw std::bad_alloc();
    ++controls_.launches;
    return real_->Launch(op, scratch);
  }
  absl::StatusOr<std::unique_ptr<Recording>> Record(std::span<const kernels::Op> ops,
                                                    std::span<std::byte> scratch) override {
    return real_->Record(ops, scratch);
  }
  absl::Status Replay(const Recording& recording) override { return real_->Replay(recording); }
  absl::Status Mark() override { return real_->Mark(); }

 private:
  std::unique_ptr<Backend> real_;
  DeviceInfo info_;
  Controls& controls_;
};

template <class Condition>
void Await(Condition holds) {
  while (!holds()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

template <class T>
HostTensor ToHost(HostPool& pool, DType dtype, Shape shape, const std::vector<T>& values) {
  HostTensor tensor = {.type = TensorType::Make(dtype, std::move(shape)).value()};
  tensor.data = pool.Acquire(tensor.type.bytes()).value();
  EXPECT_EQ(tensor.type.elements(), std::ssize(values));
  std::ranges::copy(std::as_bytes(std::span(values)), tensor.data.data());
  return tensor;
}

}  // namespace

::testing::AssertionResult Close(const Floats& got, const Floats& want, double nmse) {
  if (got.empty() || got.size() != want.size()) {
    return ::testing::AssertionFailure() << got.size() << " values, expected " << want.size();
  }
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += std::pow(double{got[i]} - want[i], 2);
    energy += std::pow(want[i], 2);
  }
  return ::testing::AssertionResult(error <= nmse * energy) << "the NMSE is " << error / energy;
}

void EngineTest::SetUp() {
  if (GetParam() == "cuda" && !CountGpus().ok()) {
    ASSERT_EQ(std::getenv("BALLAST_REQUIRE_GPU"), nullptr) << CountGpus().status();
    GTEST_SKIP();
  }
  options_.run.on_batch = [this](const BatchReport& batch) {
    batches_.push_back({batch.requests, batch.tokens});
  };
  Start();
}

void EngineTest::Start(int64_t budget) {
  engine_.reset();
  seed_ = 0;
  ASSERT_OK_AND_ASSIGN(auto backends, OpenBackends(GetParam() + ":0", budget, 2));
  backends[0] = std::make_unique<ControlledBackend>(std::move(backends[0]), controls_);
  ASSERT_OK_AND_ASSIGN(engine_, Engine::Create(std::move(backends), options_));
}

Floats EngineTest::Random(int64_t count) {
  std::mt19937 random(++seed_);
  std::normal_distribution<float> normal(0, 0.2F);
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

void EngineTest::Put(const std::string& name, Shape shape, const Floats& values) {
  ASSERT_OK_AND_ASSIGN(const TensorType type, TensorType::Make(DType::kF32, std::move(shape)));
  ASSERT_OK_AND_ASSIGN(const auto upload, engine_->weights().Upload({name, type}, {}));
  ASSERT_OK(upload->Append(std::as_bytes(std::span(values))));
  ASSERT_OK(upload->Commit({}));
}

HostTensor EngineTest::Tensor(Shape shape, const Floats& values) {
  return ToHost(engine_->host_pool(), DType::kF32, std::move(shape), values);
}

HostTensor EngineTest::Ids(const Ints& values) {
  return ToHost(engine_->host_pool(), DType::kI32, {std::ssize(values)}, values);
}

Request EngineTest::With(std::shared_ptr<const Program> program, HostTensor x) {
  Request request = {.program = std::move(program)};
  request.inputs.push_back({"x", std::move(x)});
  return request;
}

std::string EngineTest::NewWorkspace() { return engine_->CreateWorkspace("", nullptr, {})->id; }

std::shared_ptr<const Program> EngineTest::PutDecoder() {
  Put("embedding", {kVocabulary, kWidth}, Random(kVocabulary * kWidth));
  Put("mix", {kWidth, kWidth}, Random(kWidth * kWidth));
  return MakeProgram({{"x", {DType::kI32, {kTokensAxis}}}},
                     {ops::Gather("embedding", "x"), ops::Linear("0", "mix"),
                      ops::On("reshape", "1", {{"shape", ops::List{-1, 2, kWidth / 2}}}),
                      ops::On("rope", "2"), ops::CachedAttention("3", "3", "2", DType::kF32),
                      ops::On("reshape", "4", {{"shape", ops::List{-1, kWidth}}}),
                      ops::Map(ops::Function::kAdd, {V("5"), V("0")}),
                      ops::On("pool", "6", {{"kind", ops::kLast}}), ops::Linear("7", "embedding")});
}

Request EngineTest::Step(std::shared_ptr<const Program> decoder, const std::string& workspace,
                         int64_t position, const Ints& ids) {
  Request request = With(std::move(decoder), Ids(ids));
  request.workspace = workspace;
  request.position = position;
  return request;
}

std::future<absl::StatusOr<Reply>> EngineTest::Occupy() {
  const int before = controls_.at_gate;
  auto occupant = std::async(std::launch::async,
                             [this] { return engine_->Run({.program = MakeProgram({}, {})}); });
  Await([&] { return controls_.at_gate > before; });
  return occupant;
}

std::future<absl::StatusOr<Reply>> EngineTest::Enqueue(const Request& request) {
  const int64_t before = Stats().run.queue_depth;
  auto reply = std::async(std::launch::async, [this, &request] { return engine_->Run(request); });
  Await([&] {
    return Stats().run.queue_depth > before ||
           reply.wait_for(Seconds(0)) == std::future_status::ready;
  });
  return reply;
}

std::vector<absl::StatusOr<Reply>> EngineTest::RunTogether(const std::vector<Request>& requests) {
  batches_.clear();
  std::unique_lock hold(controls_.gate);
  auto occupant = Occupy();
  std::vector<std::future<absl::StatusOr<Reply>>> pending;
  pending.reserve(requests.size());
  for (const Request& request : requests) pending.push_back(Enqueue(request));
  hold.unlock();

  EXPECT_OK(occupant.get());
  std::vector<absl::StatusOr<Reply>> replies;
  replies.reserve(requests.size());
  for (auto& reply : pending) replies.push_back(reply.get());
  batches_.erase(batches_.begin());
  return replies;
}

}  // namespace ballast
