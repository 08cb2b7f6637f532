#include "bench/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace ballast::bench {

void Comparison::Group::Add(const std::string& case_name, double speed_up) {
  log_sum += std::log(speed_up);
  if (++cases > 1 && speed_up >= worst) return;
  worst = speed_up;
  worst_case = case_name;
  std::ranges::replace(worst_case, '\t', ' ');
}

void Comparison::Group::Print() const {
  std::printf("# %s\t%d\t%.2f\t%.2f\t%s\n", name.c_str(), cases, std::exp(log_sum / cases), worst,
              worst_case.c_str());
}

void Comparison::PrintColumns(const std::string& group, const std::string& name,
                              double microseconds, const std::optional<Peer::Timing>& peer) {
  if (!peer) {
    std::printf("\t\t\t");
    return;
  }
  const double speed_up = peer->microseconds / microseconds;
  std::printf("\t%.2f\t%.2f\t%.1e", peer->microseconds, speed_up, peer->nmse);
  const auto known = std::ranges::find(groups_, group, &Group::name);
  (known != groups_.end() ? *known : groups_.emplace_back(Group{group})).Add(name, speed_up);
  all_.Add(name, speed_up);
}

void Comparison::PrintSummary() const {
  if (groups_.empty()) return;
  std::printf("# speed_up\tcases\tgeometric_mean\tworst\tworst_case\n");
  for (const Group& group : groups_) group.Print();
  all_.Print();
}

}  // namespace ballast::bench
