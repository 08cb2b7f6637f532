// Runs of the ops in ops.h that a device may compute in fewer kernels.
//
// A fused op gives what its members would give in order, but for rounding. It may leave its *inner*
// arrays unwritten: they are floats, in a mixture F32, and only the members that are said to below
// read them. What one member writes overlaps nothing else that any member names.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels/low_rank.h"
#include "kernels/ops.h"
#include "kernels/sample.h"

namespace ballast::kernels {

// Whether a product can apply it to its own results.
constexpr bool IsJoin(Function function) {
  return function == Function::kAdd || function == Function::kSwiGlu ||
         function == Function::kGeGlu || function == Function::kGeGluTanh;
}

// Whether a product can apply it to its results alone.
constexpr bool IsActivation(Function function) {
  return function == Function::kRelu || function == Function::kSilu ||
         function == Function::kGelu || function == Function::kGeluTanh;
}

// Linears of one x, with the norm that makes x, the function that takes their results, and the norm
// that takes that function's.
struct FusedLinears {
  std::optional<Normalize> norm;  // Its out is inner, and is the linears' x.
  std::vector<Linear> linears;    // At least one, and with a join at most two.
  // An IsJoin() function of two dense arrays. The linears' ys are inner: b is the last one's, and
  // if there are two, a is the first one's. Or an IsActivation() of the y of a lone linear.
  std::optional<Elementwise> join;
  // Only after the kAdd of a lone linear. A kLayer whose x is the join's out, with the linear's
  // rows. That array is not inner.
  std::optional<Normalize> last_norm;

  template <class Visit>
  void ForEachMember(Visit visit) const {
    if (norm) visit(*norm);
    for (const Linear& linear : linears) visit(linear);
    if (join) visit(*join);
    if (last_norm) visit(*last_norm);
  }
};

// Linears of one x, then updates of that x for some of them, and the function that takes those.
struct AdaptedLinears {
  static constexpr size_t kMostUpdates = 3;

  FusedLinears base;  // With no norm and no join.
  // At least one. The y of each is a Linear's, and they differ in no table but `adapters`.
  std::vector<LowRank> updates;
  // An IsJoin() function of two dense arrays. The updates' outs are inner: b is the last one's, and
  // if there are two, a is the first one's. There are no more.
  std::optional<Elementwise> join;

  template <class Visit>
  void ForEachMember(Visit visit) const {
    base.ForEachMember(visit);
    for (const LowRank& update : updates) visit(update);
    if (join) visit(*join);
  }
};

// The experts of a mixture. The products have the same indices and number of matrices, and each is
// whole, not a part.
struct RoutedFeedForward {
  using Activation = std::variant<Elementwise, Map>;

  // Of one x and one n, with no scales. Their ys are inner.
  RoutedLinear gate;
  std::optional<RoutedLinear> up;
  // Makes each slot's row from that slot's ys alone, and treats all slots alike. Its out is inner,
  // and is the x of `down`.
  Activation activation;
  bool joins = false;  // It is an IsJoin() function, and its a and b are the two ys.
  RoutedLinear down;
  // Only if `down` has scales. A kAdd of two dense F32 arrays, whose b is down's y, which is inner.
  std::optional<Elementwise> add;

  template <class Visit>
  void ForEachMember(Visit visit) const {
    visit(gate);
    if (up) visit(*up);
    std::visit(visit, activation);
    visit(down);
    if (add) visit(*add);
  }
};

// The experts that a router picks, and their shares. What the first member gives is inner, and is
// the second one's x, with the same rows.
struct TopKAndSoftmax {
  TopK top;
  Softmax softmax;
  bool softmax_first = false;

  template <class Visit>
  void ForEachMember(Visit visit) const {
    if (softmax_first) visit(softmax);
    visit(top);
    if (!softmax_first) visit(softmax);
  }
};

// From a mixture's input to its choice.
struct Router {
  std::optional<Normalize> norm;  // Its out is F32 and the x of `scores`. It is not inner.
  Linear scores;                  // Its y is inner, and is the choice's x, with the same rows.
  TopKAndSoftmax choice;

  template <class Visit>
  void ForEachMember(Visit visit) const {
    if (norm) visit(*norm);
    visit(scores);
    visit(choice);
  }
};

// RoPE on the way into a KV cache.
struct RotateAndAppend {
  std::optional<Rope> queries;
  Rope keys;  // Its out is inner, and is the append's k, with the same tokens and heads.
  AppendToCache append;
  // kRms over each head, with a weight and no bias. The out of each is inner, and is its Rope's x.
  std::optional<Normalize> query_norm, key_norm;

  template <class Visit>
  void ForEachMember(Visit visit) const {
    if (query_norm) visit(*query_norm);
    if (queries) visit(*queries);
    if (key_norm) visit(*key_norm);
    visit(keys);
    visit(append);
  }
};

// A layer's attention, from the Linears' results on. The appended tokens are the attention's
// queries, and the last keys of their sequences. The norms' weights, and RoPE's positions and
// tables, are read early: no op of the same run may write them.
struct AppendAndAttend {
  // If it rotates queries, their out is inner, and is the attention's q.
  std::variant<AppendToCache, RotateAndAppend> append;
  Attention attention;  // Over that cache, and whole, not a part.

  template <class Visit>
  void ForEachMember(Visit visit) const {
    std::visit(visit, append);
    visit(attention);
  }
};

using Op = OpOr<Sample, LowRank, FusedLinears, AdaptedLinears, RoutedFeedForward, TopKAndSoftmax,
                Router, RotateAndAppend, AppendAndAttend>;

}  // namespace ballast::kernels
