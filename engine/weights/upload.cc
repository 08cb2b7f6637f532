#include "engine/weights/upload.h"

#include <algorithm>
#include <optional>

#include "engine/weights/checksum.h"
#include "engine/weights/reader.h"

namespace ballast {
namespace {

using Kind = WeightChange::Kind;

// Gathers bytes into the pieces that one device takes.
struct DeviceWriter {
  WeightCache* cache;
  HostBuffer buffer;
  StagedWeight staged;
  int64_t written = 0;
  int64_t gathered = 0;
  Seconds busy{0};

  absl::Status Append(std::span<const std::byte> data) {
    while (!data.empty()) {
      const int64_t count = std::min<int64_t>(std::ssize(data), buffer.size() - gathered);
      std::copy_n(data.data(), count, buffer.data() + gathered);
      data = data.subspan(count);
      gathered += count;
      if (gathered == buffer.size()) BALLAST_RETURN_IF_ERROR(Flush());
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (gathered == 0) return absl::OkStatus();
    const Clock::time_point start = Clock::now();
    BALLAST_RETURN_IF_ERROR(
        cache->transfer().Write(staged.matrix(), written, buffer.span().first(gathered)));
    written += std::exchange(gathered, 0);
    busy += Clock::now() - start;
    return absl::OkStatus();
  }
};

class SentUpload : public WeightUpload {
 public:
  SentUpload(Catalog& catalog, UploadHeader header)
      : catalog_(catalog), header_(std::move(header)) {}

  // The devices' room comes last, because making it may evict other weights.
  absl::Status Begin(std::span<WeightCache* const> targets, const Caller& caller) {
    BALLAST_RETURN_IF_ERROR(catalog_.CheckNameIsFree(header_.name, header_.is_private,
                                                     {caller.token, header_.may_manage}));
    for (WeightCache* cache : targets) {
      if (!header_.is_private)
        BALLAST_RETURN_IF_ERROR(catalog_.CheckCount(*cache, {&header_.name, 1}));
      BALLAST_ASSIGN_OR_RETURN(HostBuffer buffer, cache->transfer().AcquirePiece(header_.type));
      writers_.push_back({cache, std::move(buffer)});
    }
    if (catalog_.store() && !header_.is_private) {
      BALLAST_ASSIGN_OR_RETURN(draft_, catalog_.store()->Draft(header_.type));
    }
    if (draft_ || !header_.sha256.empty()) {
      checksum_.emplace().Add(BytesOf(header_.type.ToString() + "\n"));
    }
    for (DeviceWriter& writer : writers_) {
      BALLAST_ASSIGN_OR_RETURN(writer.staged, Stage(*writer.cache, caller));
    }
    return absl::OkStatus();
  }

  absl::Status Append(std::span<const std::byte> data) override {
    if (status_.ok()) status_ = Write(data);
    return status_;
  }

  absl::StatusOr<std::vector<WeightInfo>> Commit(const Caller& caller) override {
    BALLAST_RETURN_IF_ERROR(
        std::exchange(status_, absl::FailedPreconditionError("the upload is over")));
    if (received_ != header_.type.bytes()) return WrongSize();
    WeightSpec spec{.name = header_.name, .type = header_.type, .pinned = header_.pin, .crc = crc_};
    if (checksum_) {
      BALLAST_ASSIGN_OR_RETURN(spec.sha256, checksum_->Finish());
    }
    if (!header_.sha256.empty() && header_.sha256 != spec.sha256) {
      return absl::DataLossError(Cat("weight ", Quote(spec.name), " arrived with SHA-256 ",
                                     spec.sha256, ", and its header states ", header_.sha256));
    }
    if (draft_) {
      BALLAST_ASSIGN_OR_RETURN(spec.origin, draft_->Finish(spec.sha256));
    }
    std::vector<StagedChange> changes;
    for (DeviceWriter& writer : writers_) {
      BALLAST_RETURN_IF_ERROR(writer.Flush());
      writer.cache->transfer().CountLoads(1, writer.busy);
      changes.push_back({{Kind::kPut, writer.cache->device(), spec}, std::move(writer.staged)});
    }
    writers_.clear();
    BALLAST_RETURN_IF_ERROR(caller.Check());
    if (header_.is_private) return catalog_.CommitPrivate(caller.token, std::move(changes));
    const std::unique_ptr<StoreDraft> draft = std::move(draft_);
    return catalog_.Commit(std::move(changes), draft.get());
  }

 private:
  absl::StatusOr<StagedWeight> Stage(WeightCache& cache, const Caller& caller) const {
    if (header_.is_private) {
      return cache.StagePrivate(caller.token, header_.name, header_.type, !header_.may_manage,
                                caller);
    }
    BALLAST_ASSIGN_OR_RETURN(std::vector<StagedWeight> staged,
                             cache.Stage({&header_.type, 1}, caller));
    return std::move(staged.front());
  }

  absl::Status Write(std::span<const std::byte> data) {
    received_ += std::ssize(data);
    if (received_ > header_.type.bytes()) return WrongSize();
    crc_ = Crc32(data, crc_);
    if (checksum_) checksum_->Add(data);
    if (draft_) BALLAST_RETURN_IF_ERROR(draft_->Append(data));
    for (DeviceWriter& writer : writers_) BALLAST_RETURN_IF_ERROR(writer.Append(data));
    return absl::OkStatus();
  }

  absl::Status WrongSize() const {
    return InvalidArgument("weight ", Quote(header_.name), " is ", header_.type.ToString(),
                           ", which takes ", header_.type.bytes(), " bytes, and ", received_,
                           " were sent");
  }

  Catalog& catalog_;
  const UploadHeader header_;
  std::vector<DeviceWriter> writers_;
  std::unique_ptr<StoreDraft> draft_;
  std::optional<Sha256> checksum_;
  uint32_t crc_ = 0;
  int64_t received_ = 0;
  absl::Status status_;
};

// Any sign that the server lacks the bytes after all is "not found", so that the client sends them.
class ReusedUpload : public WeightUpload {
 public:
  ReusedUpload(Catalog& catalog, UploadHeader header, std::vector<WeightCache*> targets)
      : catalog_(catalog), header_(std::move(header)), targets_(std::move(targets)) {}

  absl::Status Append(std::span<const std::byte> data) override {
    if (data.empty()) return absl::OkStatus();
    return InvalidArgument("an upload that reuses a weight sends no data, and this one sent ",
                           data.size(), " bytes");
  }

  absl::StatusOr<std::vector<WeightInfo>> Commit(const Caller& caller) override {
    std::vector<WeightInfo> held;
    for (const WeightCache* cache : targets_) {
      const std::optional<WeightCache::Found> found = cache->Find(header_.name, caller.token);
      const bool serves =
          found && found->loss.ok() && (header_.is_private || !found->info.is_private);
      if (serves && Matches(found->info)) held.push_back(found->info);
    }
    const bool in_place = held.size() == targets_.size();
    if (in_place && header_.is_private) return held;
    absl::StatusOr<std::vector<WeightInfo>> weights = in_place ? Keep(caller) : Copy(caller);
    const absl::Status& status = weights.status();
    if (absl::IsDataLoss(status) || absl::IsAborted(status)) return NotFound();
    return weights;
  }

 private:
  bool Matches(const WeightInfo& weight) const {
    return weight.sha256 == header_.sha256 && weight.type == header_.type;
  }

  // It keeps its generation, so programs and KV caches that use it are not disturbed.
  absl::StatusOr<std::vector<WeightInfo>> Keep(const Caller& caller) {
    std::vector<std::vector<WeightLease>> leases;
    std::vector<StagedChange> changes;
    for (WeightCache* cache : targets_) {
      BALLAST_ASSIGN_OR_RETURN(leases.emplace_back(), cache->Lease({&header_.name, 1}, caller));
      changes.push_back(
          {{header_.pin ? Kind::kPin : Kind::kKeep, cache->device(), {header_.name}}});
    }
    BALLAST_ASSIGN_OR_RETURN(std::vector<WeightInfo> weights, catalog_.Commit(std::move(changes)));
    const auto kept = std::ranges::count_if(weights, [&](const auto& w) { return Matches(w); });
    if (kept != std::ssize(targets_)) return NotFound();
    return weights;
  }

  absl::StatusOr<std::vector<WeightInfo>> Copy(const Caller& caller) {
    BALLAST_ASSIGN_OR_RETURN(const std::unique_ptr<WeightReader> reader,
                             OpenOriginal(caller.token));
    SentUpload upload(catalog_, header_);
    BALLAST_RETURN_IF_ERROR(upload.Begin(targets_, caller));
    while (true) {
      BALLAST_ASSIGN_OR_RETURN(const std::span<const std::byte> piece, reader->Next(caller));
      if (piece.empty()) return upload.Commit(caller);
      BALLAST_RETURN_IF_ERROR(upload.Append(piece));
    }
  }

  absl::StatusOr<std::unique_ptr<WeightReader>> OpenOriginal(TokenId token) {
    for (WeightCache* cache : catalog_.caches()) {
      const std::optional<std::string> name = cache->NameWithChecksum(header_.sha256, token);
      const std::optional<WeightCache::Found> found =
          name ? cache->Find(*name, token) : std::nullopt;
      if (found && Matches(found->info)) return OpenReader(*cache, found->info, /*decode=*/false);
    }
    return NotFound();
  }

  absl::Status NotFound() const {
    return Error(Reason::kWeightNotFound, header_.name,
                 Cat("no ", header_.type.ToString(), " weight has SHA-256 ", header_.sha256));
  }

  Catalog& catalog_;
  const UploadHeader header_;
  const std::vector<WeightCache*> targets_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightUpload>> BeginUpload(Catalog& catalog, UploadHeader header,
                                                          const Caller& caller) {
  BALLAST_RETURN_IF_ERROR(CheckWeightName(header.name));
  if ((header.reuse || !header.sha256.empty()) && !Sha256::IsWellFormed(header.sha256)) {
    return InvalidArgument("sha256 must be ", Sha256::kDigits, " lower-case hex digits, and is ",
                           Quote(header.sha256));
  }
  header.is_private = header.is_private || !header.may_manage;
  BALLAST_ASSIGN_OR_RETURN(std::vector<WeightCache*> targets,
                           catalog.Targets(header.devices, {&header.name, 1}, caller.token));
  if (header.reuse) {
    return std::make_unique<ReusedUpload>(catalog, std::move(header), std::move(targets));
  }
  auto upload = std::make_unique<SentUpload>(catalog, std::move(header));
  BALLAST_RETURN_IF_ERROR(upload->Begin(targets, caller));
  return upload;
}

}  // namespace ballast
