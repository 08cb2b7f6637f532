// A call costs the host nothing that fusing would save, so the members run one by one.
#include "kernels/cpu/cpu.h"

namespace ballast::kernels::cpu {

template <>
void Run(const FusedLinears& op, ThreadPool& pool) {
  op.ForEachMember([&](const auto& member) { Run(member, pool); });
}

template <>
void Run(const RoutedFeedForward& op, ThreadPool& pool) {
  op.ForEachMember([&](const auto& member) { Run(member, pool); });
}

template <>
void Run(const TopKAndSoftmax& op, ThreadPool& pool) {
  op.ForEachMember([&](const auto& member) { Run(member, pool); });
}

template <>
void Run(const Router& op, ThreadPool& pool) {
  op.ForEachMember([&](const auto& member) { Run(member, pool); });
}

template <>
void Run(const RotateAndAppend& op, ThreadPool& pool) {
  op.ForEachMember([&](const auto& member) { Run(member, pool); });
}

template <>
void Run(const AppendAndAttend& op, ThreadPool& pool) {
  op.ForEachMember([&](const auto& member) { Run(member, pool); });
}

}  // namespace ballast::kernels::cpu
