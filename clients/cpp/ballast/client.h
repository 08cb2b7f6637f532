// A small C++ client. It splits and joins messages, and keeps compute streams open between calls.
// The .proto files say what each call does. Any number of threads may share a client.
//
//   ballast::client::Client client("127.0.0.1:50051");
//   client.Upload("w", Tensor::View(v1::DATA_TYPE_Q4_K, {n, k}, blocks));
//   absl::StatusOr<Reply> reply = client.Linear(Tensor::View(v1::DATA_TYPE_F32, {m, k}, x), "w");
//   std::span<const float> y = reply->outputs[0].values<float>();
//
// A stream that the server has retired is reopened. Nothing else is tried again.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/compute.pb.h"
#include "ballast/v1/server.pb.h"
#include "ballast/v1/weights.pb.h"

namespace ballast::client {

struct Tensor {
  // Refers to `values`, any contiguous range, which must outlive the calls that use the result.
  template <class Range>
  static Tensor View(v1::DataType dtype, std::vector<int64_t> shape, const Range& values) {
    return {dtype, std::move(shape), std::as_bytes(std::span(values)), nullptr};
  }

  template <class T>
  std::span<const T> values() const {
    return {reinterpret_cast<const T*>(data.data()), data.size() / sizeof(T)};
  }

  v1::TensorType type() const;

  v1::DataType dtype = v1::DATA_TYPE_F32;
  std::vector<int64_t> shape;
  std::span<const std::byte> data;
  // Optional. Keeps `data` alive, as it does in every tensor that the client returns. A tensor that
  // has one is sent without a copy, so its data must not change.
  std::shared_ptr<const void> owner;
};

struct Reply {
  v1::ReplyHeader header;
  std::vector<Tensor> outputs;  // One for each of the header's. A kept one has no data.
};

struct Options {
  // The contents of PEM files. Without `ca`, the system's authorities are trusted.
  struct Tls {
    std::string ca;
    std::string certificate;
    std::string key;
  };

  std::string token;
  std::optional<Tls> tls;
  // For a whole call; for a computation, until it starts. Keepalive finds a server that has gone.
  std::chrono::seconds timeout{300};
  // For the whole process, raises malloc's thresholds, which doubles the speed of large transfers,
  // and turns off the deadlock detection of absl::Mutex, which serializes threads that use gRPC.
  // A call then also spins for longer before it sleeps.
  bool tune_process = false;
};

// The machine-readable form of a status that the client returned.
v1::Error ErrorOf(const absl::Status& status);

class Connection;

class Client {
 public:
  // `target` is "HOST:PORT" or "unix:PATH", where computations use shared memory. It connects on
  // first use.
  explicit Client(const std::string& target, const Options& options = {});
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  ~Client();

  absl::StatusOr<v1::GetServerInfoResponse> Info();

  absl::StatusOr<v1::Weight> Upload(const std::string& name, const Tensor& tensor,
                                    bool pin = false);
  // The parts of the response, joined: each document comes whole. With `replace`, it takes names
  // over from another file or an upload.
  absl::StatusOr<v1::LoadWeightsResponse> Load(const std::string& path,
                                               const std::string& prefix = "",
                                               bool replace = false);
  absl::StatusOr<std::vector<v1::Weight>> Weights(const std::string& prefix = "");
  absl::StatusOr<Tensor> Read(const std::string& name, bool decode = false);
  absl::Status Delete(const std::string& name);

  // Returns the program's id.
  absl::StatusOr<std::string> CreateProgram(const v1::Program& program);
  absl::StatusOr<v1::Workspace> CreateWorkspace(const std::string& program_id = "");
  absl::StatusOr<v1::Workspace> ForkWorkspace(const std::string& id);
  absl::StatusOr<v1::Workspace> TruncateWorkspace(const std::string& id, int64_t length);
  absl::Status DeleteWorkspace(const std::string& id);

  // y = x weight^T.
  absl::StatusOr<Reply> Linear(const Tensor& x, const std::string& weight);

  // Runs a stored program. With a KV cache, give the workspace and its length as `position`.
  absl::StatusOr<Reply> Run(const std::string& program_id,
                            const std::vector<std::pair<std::string, Tensor>>& inputs,
                            const std::string& workspace = "",
                            std::optional<int64_t> position = std::nullopt);

  // Any request. `sent` is the tensors of the header's `sent` operands, in their order.
  absl::StatusOr<Reply> Compute(v1::LinearRequest::Header header, std::span<const Tensor> sent);
  absl::StatusOr<Reply> Compute(v1::AttentionRequest::Header header, std::span<const Tensor> sent);
  absl::StatusOr<Reply> Compute(v1::ElementwiseRequest::Header header,
                                std::span<const Tensor> sent);
  absl::StatusOr<Reply> Compute(v1::RunRequest::Header header, std::span<const Tensor> sent);

 private:
  std::unique_ptr<Connection> connection_;
};

}  // namespace ballast::client
