#include "engine/weights/journal_replay.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "engine/weights/journal_line.h"

namespace ballast {
namespace {

constexpr std::string_view kCommit = JournalLine::kCommit;
constexpr std::string_view kBareCommit = kCommit.substr(0, kCommit.size() - 1);
constexpr size_t kShortestTransactionBytes = 72;

// The search takes time with the square of the length.
constexpr size_t kMaxMendedBytes = 8192;

// With its newline, if it has one.
std::string_view FirstLine(std::string_view text) {
  return text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
}

// How much of the start of `text` is lines that are sound, or that are not.
size_t LengthOfRun(std::string_view text, bool sound) {
  size_t length = 0;
  while (length < text.size()) {
    const std::string_view line = FirstLine(text.substr(length));
    if (JournalLine::Parse(line).has_value() != sound) break;
    length += line.size();
  }
  return length;
}

// `damaged` with one bit flipped, if that makes all of its lines sound.
std::optional<std::string> Mend(std::string_view damaged) {
  if (damaged.size() > kMaxMendedBytes) return std::nullopt;
  std::string text(damaged);
  for (char& byte : text) {
    const char original = byte;
    for (int bit = 0; bit < 8; ++bit) {
      byte = static_cast<char>(original ^ 1 << bit);
      if (LengthOfRun(text, /*sound=*/true) == text.size()) return text;
    }
    byte = original;
  }
  return std::nullopt;
}

bool IsStartOfALine(std::string_view text) {
  const std::string_view crc = text.substr(0, JournalLine::kCrcDigits);
  if (kCommit.starts_with(crc)) return kCommit.starts_with(text);
  return std::ranges::all_of(crc, absl::ascii_isxdigit) &&
         std::string_view(" {\"").starts_with(text.substr(crc.size(), 3)) &&
         std::ranges::none_of(text, [](uint8_t byte) { return byte < ' '; });
}

class Replay {
 public:
  JournalContents Run(std::string_view text, std::string_view superseded) && {
    const size_t tail = text.rfind('\n') + 1;  // Zero if there is none.
    TakeLines(text.substr(0, tail));
    TakeTail(text.substr(tail));
    contents_.changes.resize(committed_);
    for (size_t i = 0; i < doubted_; ++i) contents_.changes[i].spec.doubted = true;
    DoubtSupersededLater(superseded);
    // A journal's first transaction is renamed into place, so no crash cuts that one short.
    contents_.lost_lines |= contents_.cut_short || contents_.lines == 0;
    contents_.whole = contents_.damaged_places == 0 && text.ends_with(kCommit);
    return std::move(contents_);
  }

 private:
  void TakeLines(std::string_view text, bool mended = false) {
    while (!text.empty()) {
      std::optional<JournalLine> line = JournalLine::Parse(FirstLine(text));
      const size_t length = line ? FirstLine(text).size() : LengthOfRun(text, /*sound=*/false);
      if (line) {
        if (mended && line->change) line->change->spec.doubted = true;
        Take(*std::move(line), length);
      } else {
        TakeDamage(text.substr(0, length));
      }
      text.remove_prefix(length);
    }
  }

  // What follows the last newline.
  void TakeTail(std::string_view text) {
    if (text == kBareCommit) return Take(JournalLine(), text.size());
    // After a power cut, a file may end in zeros.
    const bool hides_nothing = committed_ == contents_.changes.size() &&
                               (text.size() < kShortestTransactionBytes ||
                                text.find_first_not_of('\0') == std::string_view::npos);
    if (!hides_nothing && !IsStartOfALine(text)) TakeDamage(text);
  }

  void Take(JournalLine line, size_t bytes) {
    if (line.number && *line.number != lines_ + 1) {
      if (!after_damage_) ++contents_.damaged_places;  // Whole lines are gone, or repeated.
      DoubtAllSoFar();
    }
    if (line.number) after_damage_ = false;
    lines_ = line.number.value_or(lines_ + 1);
    bytes_ += bytes;
    if (line.change) {
      contents_.changes.push_back(*std::move(line.change));
    } else {
      Commit();
    }
  }

  void TakeDamage(std::string_view text) {
    ++contents_.damaged_places;
    if (const std::optional<std::string> mended = Mend(text)) return TakeLines(*mended, true);
    bytes_ += text.size();
    after_damage_ = true;
    DoubtAllSoFar();
  }

  // What is lost may have been a commit, too.
  void DoubtAllSoFar() {
    doubted_ = contents_.changes.size();
    contents_.lost_lines = true;
    Commit();
  }

  void DoubtSupersededLater(std::string_view superseded) {
    std::set<std::pair<std::string, std::string>> weights;
    for (; !superseded.empty(); superseded.remove_prefix(FirstLine(superseded).size())) {
      const std::optional<JournalLine> line = JournalLine::Parse(FirstLine(superseded));
      if (line && line->change && line->number > contents_.lines) {
        weights.emplace(line->change->device, line->change->spec.name);
      }
    }
    if (weights.empty()) return;
    contents_.cut_short = true;
    ++contents_.damaged_places;
    for (WeightChange& change : contents_.changes) {
      change.spec.doubted |= weights.contains({change.device, change.spec.name});
    }
  }

  void Commit() {
    committed_ = contents_.changes.size();
    contents_.bytes = bytes_;
    contents_.lines = lines_;
  }

  JournalContents contents_;
  size_t committed_ = 0;  // How many of the changes are, from the first on.
  size_t doubted_ = 0;    // Likewise.
  size_t bytes_ = 0;
  int64_t lines_ = 0;
  bool after_damage_ = false;  // So the next line's number cannot be foreseen.
};

}  // namespace

JournalContents ReplayJournal(std::string_view text, std::string_view superseded) {
  return Replay().Run(text, superseded);
}

}  // namespace ballast
