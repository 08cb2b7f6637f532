// The client's use of gRPC: a channel, and calls as streams of raw messages, which on the wire is
// what a call of any kind is. On a Unix socket, compute streams use shared memory instead.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ballast/client.h"
#include "ballast/framing.h"
#include "copier.h"

namespace grpc {
class Channel;
}

namespace ballast::client {

absl::Status ToStatus(const v1::Error& error);

// One call, for one thread at a time. Dropping it cancels the call.
class Stream {
 public:
  virtual ~Stream() = default;

  // When any of these is false or null, the call is over and Finish() says why.
  virtual bool Write(const google::protobuf::MessageLite& message) = 0;
  virtual bool Write(const google::protobuf::MessageLite& header, std::span<const Tensor> tensors,
                     framing::More more) = 0;
  // Valid until the next Read().
  virtual google::protobuf::io::ZeroCopyInputStream* Read() = 0;

  // The `data` of the last message may have come apart from it. This adds it to `outputs`.
  virtual void TakeSharedData(framing::Scatter& /*outputs*/) {}

  virtual void EndWrites() = 0;
  // Skips what is left to read.
  virtual absl::Status Finish() = 0;
};

class Connection {
 public:
  Connection(const std::string& target, Options options);

  const Options& options() const { return options_; }

  // `path` is a literal, such as "/ballast.v1.ComputeService/Run".
  std::unique_ptr<Stream> Open(const char* path, bool with_deadline) const;

  std::unique_ptr<Stream> OpenCompute(const char* path);

  // Compute streams between their requests. Null if there is none.
  std::unique_ptr<Stream> TakeIdle(const char* path);
  void PutIdle(const char* path, std::unique_ptr<Stream> stream);

 private:
  bool ServerAnswers() const;

  const Options options_;
  const std::string client_id_;    // By which the server knows this client when it reconnects.
  const std::string socket_path_;  // Empty unless memory may be shared with the server.
  std::atomic<std::chrono::steady_clock::time_point> next_try_to_share_;
  std::shared_ptr<grpc::Channel> channel_;
  Copier copier_;
  std::mutex mutex_;
  std::map<std::string_view, std::vector<std::unique_ptr<Stream>>> idle_;
};

}  // namespace ballast::client
