// The columns that a peer adds to a table, and the summary of speed-ups below it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/peer.h"

namespace ballast::bench {

class Comparison {
 public:
  static constexpr char kColumns[] = "\tggml_microseconds\tspeed_up\tggml_nmse";

  // Prints kColumns for the case `name`, blank if the peer has no time, and counts it in `group`.
  void PrintColumns(const std::string& group, const std::string& name, double microseconds,
                    const std::optional<Peer::Timing>& peer);

  // The geometric mean and the worst case of each group, and of all. Each line starts with '#'.
  void PrintSummary() const;

 private:
  struct Group {
    void Add(const std::string& case_name, double speed_up);
    void Print() const;

    std::string name;
    int cases = 0;
    double log_sum = 0;
    double worst = 0;
    std::string worst_case;
  };

  std::vector<Group> groups_;  // In the order of their first cases.
  Group all_{"all"};
};

}  // namespace ballast::bench
