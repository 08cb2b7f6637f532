#include "engine/passes/outline.h"

#include <algorithm>

#include "engine/ops/op.h"
#include "engine/weights/checksum.h"

namespace ballast {
namespace {

using Step = Outline::Step;

absl::StatusOr<std::string> DigestOfText(std::string_view text) {
  Sha256 digest;
  digest.Add(std::as_bytes(std::span(text)));
  return digest.Finish();
}

void AppendWords(std::string& text, std::initializer_list<int64_t> words) {
  text.append(reinterpret_cast<const char*>(words.begin()), words.size() * sizeof(int64_t));
}

void AppendText(std::string& text, std::string_view part) {
  AppendWords(text, {std::ssize(part)});
  text += part;
}

class Outliner {
 public:
  explicit Outliner(Outline& outline)
      : outline_(outline),
        graph_(outline.graph),
        constants_(graph_.buffers.size()),
        writes_(graph_.buffers.size()),
        numbers_(graph_.buffers.size(), -1) {
    for (const Node& node : graph_.nodes) {
      for (const View& output : node.outputs) ++writes_[output.buffer];
    }
  }

  absl::Status Run() {
    for (size_t i = 0; i < graph_.buffers.size(); ++i) {
      const Buffer& buffer = graph_.buffers[i];
      if (buffer.kind == Buffer::Kind::kWeight) {
        constants_[i] = Cat("weight ", outline_.weights[buffer.weight].residency);
      } else if (buffer.kind == Buffer::Kind::kConstant && writes_[i] == 0) {
        BALLAST_ASSIGN_OR_RETURN(constants_[i], DigestOfText(Cat("literal ", buffer.literal)));
      }
    }
    for (int first = 0; first < std::ssize(graph_.nodes); first = outline_.steps.back().end) {
      BALLAST_ASSIGN_OR_RETURN(Step step, StepAt(first));
      outline_.steps.push_back(std::move(step));
    }

    AppendWords(whole_, {std::ssize(graph_.inputs), std::ssize(graph_.outputs), graph_.folded,
                         graph_.axes_are_fixed ? 1 : 0, graph_.cache.page_bytes});
    for (const View& input : graph_.inputs) Describe(input, whole_);
    for (const View& output : graph_.outputs) Describe(output, whole_);
    for (const auto& [name, layer] : graph_.cache.layers) AppendText(whole_, name);
    BALLAST_ASSIGN_OR_RETURN(outline_.digest, DigestOfText(whole_));
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Step> StepAt(int first) {
    const std::vector<View>& outputs = graph_.nodes[first].outputs;
    const auto goes_on = [&](const Node& node) {
      return outputs.size() == 1 && node.outputs.size() == 1 &&
             node.outputs[0].buffer == outputs[0].buffer;
    };
    Step step = {.first = first, .end = first + 1};
    while (step.end < std::ssize(graph_.nodes) && goes_on(graph_.nodes[step.end])) ++step.end;
    step.kind = KindOf(step);

    std::string text;
    for (const Node& node : outline_.NodesOf(step)) Describe(node, text);
    BALLAST_ASSIGN_OR_RETURN(step.form, DigestOfText(text));
    whole_ += step.form;
    if (step.kind == Step::Kind::kFolded) {
      for (size_t i = 0; i < outputs.size(); ++i) {
        constants_[outputs[i].buffer] += Cat(step.form, " ", i);
      }
    }
    return step;
  }

  Step::Kind KindOf(const Step& step) const {
    if (step.first < graph_.folded) return Step::Kind::kFolded;
    const auto varies_whole = [&](const View& view) {
      return view.present() && constants_[view.buffer].empty() &&
             !graph_.buffers[view.buffer].elements.open();
    };
    const auto is_written_elsewhere = [&](const View& view) {
      return writes_[view.buffer] != step.end - step.first;
    };
    const auto is_weight = [&](const View& view) {
      return view.present() && graph_.buffers[view.buffer].kind == Buffer::Kind::kWeight;
    };
    Step::Kind kind = Step::Kind::kPlain;
    for (const Node& node : outline_.NodesOf(step)) {
      if (std::ranges::any_of(node.inputs, varies_whole) ||
          std::ranges::any_of(node.outputs, varies_whole) ||
          std::ranges::any_of(node.outputs, is_written_elsewhere)) {
        return Step::Kind::kPrivate;
      }
      if (node.attributes.Has("cache") || std::ranges::any_of(node.inputs, is_weight)) {
        kind = Step::Kind::kWeighted;
      }
    }
    return kind;
  }

  void Describe(const Node& node, std::string& text) {
    Attributes attributes = node.attributes;
    if (attributes.Has("cache")) {
      attributes.Set("cache", PlaceName(graph_.cache.layers.at(attributes.Text("cache"))));
    }
    if (node.Is("low_rank")) {  // Merging numbers the entries anew.
      AppendWords(whole_, {attributes.Whole("entry")});
      attributes.Set("entry", int64_t{0});
    }
    AppendText(text, node.op->name);
    AppendText(text, attributes.ToString());
    AppendWords(text, {std::ssize(node.inputs), std::ssize(node.outputs)});
    for (const View& input : node.inputs) Describe(input, text);
    for (const View& output : node.outputs) Describe(output, text);
    AppendWords(whole_, {node.origin});
    AppendText(whole_, outline_.op_names[node.origin]);
  }

  // Which buffer it is goes only into the whole graph's digest.
  void Describe(const View& view, std::string& text) {
    AppendWords(
        text, {view.present() ? 1 : 0, static_cast<int64_t>(view.dtype), view.rank(), view.offset});
    for (int axis = 0; axis < view.rank(); ++axis) {
      const Dim dim = view.shape[axis];
      AppendWords(text, {dim.count, static_cast<int64_t>(dim.axis), view.strides[axis]});
    }
    if (!view.present()) return;
    const Buffer& buffer = graph_.buffers[view.buffer];
    AppendWords(text, {static_cast<int64_t>(buffer.dtype), buffer.elements.count,
                       static_cast<int64_t>(buffer.elements.axis),
                       buffer.kind == Buffer::Kind::kPositions ? 1 : 0});
    AppendText(text, constants_[view.buffer]);
    if (numbers_[view.buffer] < 0) numbers_[view.buffer] = numbered_++;
    AppendWords(whole_, {numbers_[view.buffer], static_cast<int64_t>(buffer.kind)});
  }

  Outline& outline_;
  const Graph& graph_;
  std::vector<std::string> constants_;  // What each buffer holds, if that never changes.
  std::vector<int> writes_;
  std::vector<int> numbers_;  // In the order of first use, so that unused buffers do not count.
  int numbered_ = 0;
  std::string whole_;
};

}  // namespace

absl::StatusOr<Outline> Outline::Make(const Program& program, Graph graph,
                                      std::vector<PlacedWeight> weights) {
  Outline outline = {.graph = std::move(graph), .weights = std::move(weights)};
  for (const Statement& statement : program.statements()) {
    outline.op_names.push_back(FindOp(statement.op)->name);
  }
  BALLAST_RETURN_IF_ERROR(Outliner(outline).Run());
  return outline;
}

int64_t Outline::bytes() const {
  return graph.bytes() + static_cast<int64_t>(weights.size() * sizeof(PlacedWeight) +
                                              op_names.size() * sizeof(std::string_view) +
                                              steps.size() * (sizeof(Step) + Sha256::kDigits));
}

std::string PlaceName(const CacheLayout::Layer& cache) {
  return Cat(Info(cache.dtype).name, "[", cache.heads, ",", cache.key_size, ",", cache.value_size,
             "]@", cache.key_offset, ",", cache.value_offset);
}

}  // namespace ballast
