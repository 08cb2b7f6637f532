// The models of the Open Inference Protocol: published programs, and every 2-D weight. Thread-safe.
// A published program is the same for everyone, so it uses only shared weights.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "server/config/limits.h"

namespace ballast::server {

struct Model {
  std::string name;
  std::vector<NamedValueType> inputs;
  std::vector<NamedValueType> outputs;
  std::shared_ptr<const Program> program;  // Null for a weight, which is y = x weight^T.
};

class ModelRegistry {
 public:
  ModelRegistry(Engine& engine, const Limits& limits, int64_t max_bytes)
      : engine_(engine), limits_(limits), max_bytes_(max_bytes) {}

  Engine& engine() const { return engine_; }

  absl::StatusOr<std::shared_ptr<const Model>> Publish(
      const std::string& name, const std::shared_ptr<const Program>& program);
  absl::Status Unpublish(const std::string& name);

  // The first published model whose name comes after `name`, or null.
  std::shared_ptr<const Model> PublishedAfter(const std::string& name) const;

  // The published model of that name, or else the weight that `token` sees.
  absl::StatusOr<std::shared_ptr<const Model>> Find(const std::string& name, TokenId token) const;

  // As Find(), but checked against today's weights, whose shapes the outputs then follow.
  absl::StatusOr<Model> Check(const std::string& name, TokenId token) const;

 private:
  Engine& engine_;
  const Limits& limits_;
  const int64_t max_bytes_;  // Of all published programs.
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const Model>> published_;
};

}  // namespace ballast::server
