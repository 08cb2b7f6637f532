#include "engine/weights/transfer.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "engine/io/byte_order.h"
#include "engine/weights/checksum.h"
#include "engine/weights/quantize.h"

namespace ballast {
namespace {

constexpr int64_t kPieceBytes = int64_t{4} << 20;
static_assert(kPieceBytes <= Backend::kMaxPieceBytes);

// Each reads, checks and sends at about 1 GB/s, and holds one piece.
constexpr int64_t kMaxFillThreads = 12;

// The shares of the host pool that one piece, and all the pieces of one fill, may take.
constexpr int64_t kPiecesInPool = 32;
constexpr int64_t kFillsInPool = 4;

// How much of a file lies behind `bytes` of its weight, which are whole blocks.
int64_t FileBytes(const WeightSpec& spec, int64_t bytes) {
  if (!spec.origin->quantized_from) return bytes;
  const DTypeInfo& info = Info(spec.type.dtype());
  return ByteSize(*spec.origin->quantized_from, bytes / info.block_bytes * info.block_values);
}

// One call of Fill(): a list of pieces that its threads take in turn.
class ParallelFill {
 public:
  ParallelFill(WeightTransfer& transfer, std::span<FillJob> jobs)
      : transfer_(transfer), jobs_(jobs) {
    for (FillJob& job : jobs) {
      const int64_t bytes = job.spec->type.bytes();
      const int64_t step = transfer.PieceBytes(job.spec->type);
      for (int64_t offset = 0; offset < bytes; offset += step) {
        pieces_.push_back({&job, offset, std::min(step, bytes - offset)});
      }
      largest_piece_ = std::max(largest_piece_, std::min(step, bytes));
      total_bytes_ += bytes;
    }
  }

  int64_t largest_piece() const { return largest_piece_; }
  int64_t done_bytes() const { return done_bytes_; }

  // More would take longer to start than they save.
  int64_t useful_threads() const {
    constexpr int64_t kSmallPiecesPerThread = 64;
    return std::min(std::ssize(pieces_),
                    1 + total_bytes_ / kPieceBytes + std::ssize(pieces_) / kSmallPiecesPerThread);
  }

  // Moves pieces until none is left or anything fails. Before each, `check` may stop all threads.
  void Work(std::span<std::byte> buffer, const std::function<absl::Status()>& check = {}) {
    OpenFile open;
    for (size_t i = next_++; i < pieces_.size(); i = next_++) {
      absl::Status status = check ? check() : absl::OkStatus();
      if (status.ok()) status = Move(pieces_[i], open, buffer.first(pieces_[i].bytes));
      if (status.ok()) continue;
      next_ = pieces_.size();
      const std::scoped_lock lock(mutex_);
      status_.Update(status);
    }
  }

  // Once no thread works any more.
  absl::Status Finish() {
    BALLAST_RETURN_IF_ERROR(status_);
    auto piece = pieces_.begin();
    for (FillJob& job : jobs_) {
      uint32_t crc = 0;
      FileStamp stamp = job.spec->origin->stamp;
      for (; piece != pieces_.end() && piece->job == &job; ++piece) {
        crc = JoinCrc32(crc, piece->crc, FileBytes(*job.spec, piece->bytes));
        stamp = piece->stamp;
      }
      if (job.spec->crc.value_or(crc) != crc) return Lost(job, stamp, "has other contents now");
      job.spec->crc = crc;
      job.spec->origin->stamp = stamp;  // So that the next load need not compare its bytes.
    }
    return absl::OkStatus();
  }

 private:
  struct Piece {
    FillJob* job;
    int64_t offset;
    int64_t bytes;
    uint32_t crc = 0;
    FileStamp stamp;
  };

  // Each thread keeps one, so that a fill from thousands of files takes few descriptors.
  struct OpenFile {
    const Origin* origin = nullptr;
    File file;
  };

  absl::Status Move(Piece& piece, OpenFile& open, std::span<std::byte> data) {
    const Origin& origin = *piece.job->spec->origin;
    if (!open.origin || open.origin->file != origin.file) {
      absl::StatusOr<File> file = origin.source->Open(origin.file);
      if (!file.ok()) return Unreadable(*piece.job, file.status());
      open = {&origin, *std::move(file)};
    }
    const absl::Status read = origin.conversion       ? ReadAndConvert(open.file, piece, data)
                              : origin.quantized_from ? ReadAndQuantize(open.file, piece, data)
                                                      : Read(open.file, piece, piece.offset, data);
    // After the read, so that it speaks for what was read.
    BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, open.file.Stamp());
    if (stamp.size != origin.stamp.size) {
      return Lost(*piece.job, stamp,
                  Cat("had ", origin.stamp.size, " bytes and now has ", stamp.size));
    }
    if (!piece.job->spec->crc && stamp != origin.stamp)
      return Lost(*piece.job, stamp, "has been modified");
    BALLAST_RETURN_IF_ERROR(read);

    piece.stamp = stamp;
    if (piece.job->target) {
      BALLAST_RETURN_IF_ERROR(transfer_.Write(*piece.job->target, piece.offset, data));
    }
    done_bytes_ += piece.bytes;
    return absl::OkStatus();
  }

  // The next of the piece's bytes in its file, which are at `offset` in the tensor.
  static absl::Status Read(const File& file, Piece& piece, int64_t offset,
                           std::span<std::byte> data) {
    const WeightSpec& spec = *piece.job->spec;
    BALLAST_RETURN_IF_ERROR(file.Read(spec.origin->offset + offset, data));
    piece.crc = Crc32(data, piece.crc);
    if (spec.origin->big_endian) {
      SwapBytes(spec.origin->quantized_from.value_or(spec.type.dtype()), data);
    }
    return absl::OkStatus();
  }

  static absl::Status ReadAndQuantize(const File& file, Piece& piece, std::span<std::byte> data) {
    constexpr size_t kValuesAtATime = 1 << 16;  // Which stay in the processor's cache.
    const WeightSpec& spec = *piece.job->spec;
    const size_t step = ByteSize(spec.type.dtype(), kValuesAtATime);
    std::vector<std::byte> values;
    for (size_t done = 0; done < data.size(); done += step) {
      const std::span<std::byte> blocks = data.subspan(done, std::min(step, data.size() - done));
      values.resize(FileBytes(spec, std::ssize(blocks)));
      BALLAST_RETURN_IF_ERROR(Read(file, piece, FileBytes(spec, piece.offset + done), values));
      if (!Quantize(*spec.origin->quantized_from, values, spec.type.dtype(), blocks)) {
        return InvalidArgument(Quote(spec.name), " has a value that is not finite, or too large ",
                               "for ", Info(spec.type.dtype()).name, ": name it in `keep`");
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadAndConvert(const File& file, Piece& piece, std::span<std::byte> data) {
    const WeightSpec& spec = *piece.job->spec;
    std::map<std::string, std::pair<File, FileStamp>> others;  // With the stamps that they had.
    const auto read = [&](const StoredTensor& tensor, int64_t offset, std::span<std::byte> bytes) {
      if (tensor.file.empty()) return file.Read(tensor.offset + offset, bytes);
      if (!others.contains(tensor.file)) {
        absl::StatusOr<File> other = spec.origin->source->Open(tensor.file);
        if (!other.ok()) return Unreadable(*piece.job, other.status());
        others.try_emplace(tensor.file, *std::move(other), tensor.stamp);
      }
      return others.at(tensor.file).first.Read(tensor.offset + offset, bytes);
    };
    absl::Status converted = Convert(*spec.origin->conversion, spec.type, piece.offset, data, read);
    for (const auto& [path, other] : others) {
      BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, other.first.Stamp());
      if (spec.crc ? stamp.size != other.second.size : stamp != other.second) {
        return Lost(*piece.job, {}, Cat("goes with ", Quote(path), ", which has been modified"));
      }
    }
    // Its groups were found sound when it was first looked at.
    if (absl::IsInvalidArgument(converted)) return Lost(*piece.job, {}, "has other contents now");
    piece.crc = Crc32(data);
    return converted;
  }

  // Being out of descriptors, or a disk's error, says nothing about the file.
  absl::Status Unreadable(FillJob& job, const absl::Status& status) {
    if (absl::IsResourceExhausted(status) || absl::IsInternal(status)) return status;
    return Lost(job, {}, Cat("is gone (", status.message(), ")"));
  }

  absl::Status Lost(FillJob& job, const FileStamp& found, std::string_view why) {
    const std::scoped_lock lock(mutex_);
    if (status_.ok()) {
      job.lost = true;
      status_ = job.spec->origin->source->Lost(*job.spec, found, why);
    }
    return status_;
  }

  WeightTransfer& transfer_;
  const std::span<FillJob> jobs_;
  std::vector<Piece> pieces_;
  int64_t largest_piece_ = 0;
  int64_t total_bytes_ = 0;
  std::atomic<size_t> next_ = 0;
  std::atomic<int64_t> done_bytes_ = 0;
  std::mutex mutex_;
  absl::Status status_;  // The first error.
};

// As many as memory and the system allow: the calling thread can do all the work alone.
std::vector<std::jthread> StartHelpers(ParallelFill& fill, HostPool& pool) {
  const int64_t affordable =
      pool.limit_bytes() / kFillsInPool / std::max<int64_t>(fill.largest_piece(), 1);
  const int64_t threads = std::min({kMaxFillThreads, fill.useful_threads(), affordable});
  std::vector<std::jthread> helpers;
  for (int64_t i = 1; i < threads; ++i) {
    try {
      // Each gets its own buffer, so that a cold pool pins them while the others already read.
      helpers.emplace_back([&fill, &pool] {
        const absl::StatusOr<HostBuffer> buffer = pool.Acquire(fill.largest_piece());
        if (buffer.ok()) fill.Work(buffer->span());
      });
    } catch (const std::system_error&) {
      break;
    }
  }
  return helpers;
}

}  // namespace

int64_t WeightTransfer::PieceBytes(const TensorType& type) const {
  const int64_t granule = backend_.LayoutOf(type).granule;
  const int64_t wanted = std::min(kPieceBytes, host_pool_.limit_bytes() / kPiecesInPool);
  return std::max<int64_t>(wanted / granule, 1) * granule;
}

absl::StatusOr<HostBuffer> WeightTransfer::AcquirePiece(const TensorType& type) {
  return host_pool_.Acquire(std::min(PieceBytes(type), type.bytes()));
}

absl::Status WeightTransfer::Write(const kernels::Matrix& weight, int64_t offset,
                                   std::span<const std::byte> piece) {
  BALLAST_RETURN_IF_ERROR(backend_.WriteWeight(weight, offset, piece));
  bytes_to_device_ += std::ssize(piece);
  return absl::OkStatus();
}

absl::Status WeightTransfer::Read(const kernels::Matrix& weight, int64_t offset,
                                  std::span<std::byte> piece) {
  BALLAST_RETURN_IF_ERROR(backend_.ReadWeight(weight, offset, piece));
  bytes_from_device_ += std::ssize(piece);
  return absl::OkStatus();
}

absl::Status WeightTransfer::Fill(std::span<FillJob> jobs, const Caller& caller,
                                  const std::function<void(int64_t)>& progress) {
  if (jobs.empty()) return absl::OkStatus();
  const Clock::time_point start = Clock::now();
  ParallelFill fill(*this, jobs);
  BALLAST_ASSIGN_OR_RETURN(const HostBuffer buffer, host_pool_.Acquire(fill.largest_piece()));
  {
    const std::vector<std::jthread> helpers = StartHelpers(fill, host_pool_);
    Clock::time_point reported = start;
    fill.Work(buffer.span(), [&] {
      if (progress && Clock::now() - reported >= Caller::kPollInterval) {
        progress(fill.done_bytes());
        reported = Clock::now();
      }
      return caller.Check();
    });
  }
  BALLAST_RETURN_IF_ERROR(fill.Finish());
  const auto is_written = [](const FillJob& job) { return job.target.has_value(); };
  if (const int64_t written = std::ranges::count_if(jobs, is_written)) {
    CountLoads(written, Clock::now() - start);
  }
  return absl::OkStatus();
}

void WeightTransfer::CountLoads(int64_t weights, Seconds time) {
  loads_ += weights;
  load_seconds_ += time.count();
}

CacheStats WeightTransfer::stats() const {
  return {.loads = loads_,
          .load_seconds = load_seconds_,
          .bytes_to_device = bytes_to_device_,
          .bytes_from_device = bytes_from_device_};
}

}  // namespace ballast
