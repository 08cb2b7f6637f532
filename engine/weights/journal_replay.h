// What a journal's text says, whatever a crash or damage has done to it.
//
// A crash only cuts the last transaction short, and that one was never acknowledged. Damage may
// hide a change that was, so every weight that it may have concerned is doubted. If a single bit
// has flipped, the line's CRC shows which weight that is. Otherwise it may be any that was put
// before. A journal that has lost its end looks as a crash leaves it, so a second file tells which
// weights that end replaced or deleted.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "engine/weights/spec.h"

namespace ballast {

struct JournalContents {
  std::vector<WeightChange> changes;  // Their origins have no source.
  int64_t damaged_places = 0;

  // What counts. The rest of the text is an unfinished transaction.
  size_t bytes = 0;
  int64_t lines = 0;

  bool whole = false;       // It is undamaged, and ends with a commit.
  bool cut_short = false;   // It once went on to replace or delete a weight.
  bool lost_lines = false;  // So there may have been weights that it does not name.
};

// `superseded` is the text of the second file.
JournalContents ReplayJournal(std::string_view text, std::string_view superseded);

}  // namespace ballast
