// The weights of every device: one call for each RPC of ballast.v1.WeightService, whose comments
// give the behaviour. Thread-safe. It checks all of its arguments, and every name, path and message
// that it returns is valid UTF-8. A call that fails changes no weight, though it may have evicted
// some. With a store, a change is on disk before it is visible.
//
// A call with a token also sees that token's private weights, which never reach the store. Pinning,
// prefetching and evicting concern only the shared ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/caller.h"
#include "engine/weights/info.h"
#include "engine/weights/options.h"

namespace ballast {

class Catalog;
class WeightCache;

struct UploadHeader {
  std::string name;
  TensorType type;
  std::vector<std::string> devices;
  bool pin = false;
  std::string sha256;
  bool reuse = false;  // Append nothing: just commit.
  bool is_private = false;
  bool may_manage = true;  // If not, it is private, and within the PrivateLimits.
};

// Holds its room on the devices. Dropped before Commit(), it leaves nothing behind. For one thread
// at a time; after an error, or Commit(), it can only be dropped.
class WeightUpload {
 public:
  virtual ~WeightUpload() = default;

  // The next bytes, split anywhere.
  virtual absl::Status Append(std::span<const std::byte> data) = 0;
  virtual absl::StatusOr<std::vector<WeightInfo>> Commit(const Caller& caller) = 0;
};

struct LoadRequest {
  std::string path;
  std::string prefix;
  std::vector<std::string> tensors;
  std::vector<std::string> devices;
  bool pin = false;
  bool validate_only = false;
  bool replace = false;
  std::optional<DType> quantize;
  std::vector<std::string> keep;
  bool must_fit = false;
  std::string settings_version;
  bool raw = false;
  bool is_private = false;
  bool may_manage = true;  // If not, a private load is within the PrivateLimits.

  // For the server's own flags. It replaces what an earlier preload put, and leaves any other
  // weight of one of its names in place, with a warning.
  bool preload = false;
};

struct LoadResult {
  struct Skipped {
    std::string name;
    std::string reason;
  };
  struct Document {
    std::string name;
    std::string data;  // May be many megabytes.
  };

  std::vector<WeightInfo> weights;
  std::vector<Skipped> skipped;
  std::vector<Document> documents;
  int64_t total_bytes = 0;
  std::string source;  // The model's first file, without links.

  // For `validate_only`.
  std::string settings_version;
  std::vector<std::string> prefixes;
};

// Called on the loading thread, with no lock or lease held: first with nothing loaded, then about
// every Caller::kPollInterval, and last with everything. Never for `validate_only`.
using LoadProgress = std::function<void(int64_t loaded_bytes, int64_t total_bytes)>;

struct WeightPage {
  std::vector<WeightInfo> weights;
  std::vector<std::string> deleted;
  std::string next_page_token;
};

// Holds no lease between pieces. For one thread at a time.
class WeightReader {
 public:
  static constexpr int64_t kMaxPieceBytes = int64_t{1} << 20;

  virtual ~WeightReader() = default;

  // Of the data: F32 if it is decoded.
  virtual const TensorType& type() const = 0;

  // The next piece, valid until the next call; empty at the end. ABORTED if the weight has been
  // replaced or deleted meanwhile.
  virtual absl::StatusOr<std::span<const std::byte>> Next(const Caller& caller) = 0;
};

class Weights {
 public:
  // Also opens the store, if there is one, and brings back what it holds. The caches must outlive
  // the result, and it must outlive its uploads and readers.
  static absl::StatusOr<std::unique_ptr<Weights>> Create(std::vector<WeightCache*> caches,
                                                         const WeightsOptions& options);
  ~Weights();

  absl::StatusOr<std::unique_ptr<WeightUpload>> Upload(UploadHeader header, const Caller& caller);
  absl::StatusOr<LoadResult> Load(const LoadRequest& request, const Caller& caller,
                                  const LoadProgress& progress = {});

  // A page holds at most 1000 weights, and about 1 MiB of names and paths.
  absl::StatusOr<WeightPage> List(std::string_view prefix, std::string_view device, int page_size,
                                  std::string_view page_token, bool with_deleted = false,
                                  TokenId token = kNoToken) const;
  absl::StatusOr<WeightInfo> Get(std::string_view name, std::string_view device,
                                 TokenId token = kNoToken) const;
  absl::StatusOr<std::unique_ptr<WeightReader>> Read(std::string_view name, std::string_view device,
                                                     bool decode, TokenId token = kNoToken);

  // Each returns how many weights the selector took.
  absl::StatusOr<int64_t> Delete(const WeightSelector& selector, bool remember = false,
                                 const Access& access = {});
  absl::StatusOr<int64_t> Pin(const WeightSelector& selector, const Caller& caller);
  absl::StatusOr<int64_t> Unpin(const WeightSelector& selector);
  absl::StatusOr<int64_t> Prefetch(const WeightSelector& selector, const Caller& caller);
  absl::StatusOr<int64_t> Evict(const WeightSelector& selector);

  // Deletes the private weights of the tokens that `is_withdrawn`.
  void DeleteOrphans(const std::function<bool(TokenId)>& is_withdrawn);

 private:
  explicit Weights(std::unique_ptr<Catalog> catalog);

  std::unique_ptr<Catalog> catalog_;
};

}  // namespace ballast
