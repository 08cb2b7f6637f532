#include "engine/passes/cache_recipe.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "engine/ops/op.h"
#include "engine/passes/outline.h"
#include "engine/weights/checksum.h"

namespace ballast {
namespace {

bool HasTokensAxis(const View& view) { return view.elements().axis == Axis::kTokens; }

// The nodes that the caches or `outputs` depend on, in order.
std::vector<const Node*> NodesFeeding(const Graph& graph, std::span<const View> outputs) {
  std::vector<bool> needed(graph.buffers.size());
  for (const View& output : outputs) needed[output.buffer] = true;
  const auto is_needed = [&](const View& view) -> bool { return needed[view.buffer]; };
  std::vector<const Node*> nodes;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!node->Is("append") && std::ranges::none_of(node->outputs, is_needed)) continue;
    nodes.push_back(&*node);
    for (const View& input : node->inputs) {
      if (input.present()) needed[input.buffer] = true;
    }
  }
  std::ranges::reverse(nodes);
  return nodes;
}

// Whether a token's rows depend only on its own inputs, and on the caches up to its position.
bool KeepTokensApart(const Graph& graph, std::span<const Node* const> nodes) {
  std::vector<bool> pooled(graph.buffers.size());
  const auto is_pooled = [&](const View& view) { return view.present() && pooled[view.buffer]; };
  for (const Node* node : nodes) {
    const bool reads_tokens = std::ranges::any_of(node->inputs, HasTokensAxis);
    const bool reads_pooled = std::ranges::any_of(node->inputs, is_pooled);
    if (reads_tokens && node->op->batch(*node).cut != Cut::kAnywhere) return false;
    for (const View& output : node->outputs) {
      if (HasTokensAxis(output) && reads_pooled) return false;
      if (!HasTokensAxis(output) && (reads_tokens || reads_pooled)) pooled[output.buffer] = true;
    }
  }
  return true;
}

// Spells nodes out exactly, with buffers numbered as they are met.
class RecipeWriter {
 public:
  RecipeWriter(const Graph& graph, const Program& program, std::span<const uint64_t> generations)
      : graph_(graph), program_(program), generations_(generations), names_(graph.buffers.size()) {}

  void Add(const Node& node) {
    text_ += Cat("\n", node.op->name, " ", node.attributes.ToString());
    if (node.Is("append"))
      text_ += PlaceName(graph_.cache.layers.at(node.attributes.Text("cache")));
    for (const View& input : node.inputs) Add(" <", input);
    for (const View& output : node.outputs) Add(" >", output);
    // A node may reach weights that are not among its inputs, through a table.
    for (const auto& [role, operand] : program_.statements()[node.origin].operands) {
      const auto* weight = std::get_if<WeightName>(&operand);
      if (weight != nullptr) text_ += Cat(" w", generations_[program_.WeightIndex(weight->name)]);
    }
  }

  absl::StatusOr<CacheRecipe> Finish() && {
    Sha256 digest;
    digest.Add(std::as_bytes(std::span(text_)));
    BALLAST_ASSIGN_OR_RETURN(recipe_.digest, digest.Finish());
    return std::move(recipe_);
  }

 private:
  void Add(std::string_view role, const View& view) {
    text_ += Cat(role, view.ToString(), view.offset, "+", absl::StrJoin(view.strides, ","));
    if (!view.present()) return;
    int& name = names_[view.buffer];
    if (name == 0) {
      name = ++named_;
      Introduce(view.buffer);
    }
    text_ += Cat("%", name);
  }

  void Introduce(int index) {
    const Buffer& buffer = graph_.buffers[index];
    const bool computed = buffer.kind == Buffer::Kind::kOutput;
    text_ += Cat("=", static_cast<int>(computed ? Buffer::Kind::kTemporary : buffer.kind),
                 ToString(Dims{buffer.elements}), buffer.literal.size(), ":", buffer.literal);
    if (buffer.kind == Buffer::Kind::kWeight) text_ += Cat(generations_[buffer.weight]);
    if (buffer.kind == Buffer::Kind::kInput) {
      const auto input = std::ranges::find(graph_.inputs, index, &View::buffer);
      recipe_.inputs.push_back(static_cast<int>(input - graph_.inputs.begin()));
    }
  }

  const Graph& graph_;
  const Program& program_;
  std::span<const uint64_t> generations_;
  std::vector<int> names_;  // By buffer. 0 until it is met.
  int named_ = 0;
  std::string text_;
  CacheRecipe recipe_;
};

}  // namespace

absl::StatusOr<CacheRecipe> RecipeOf(const Graph& checked, const Program& program,
                                     std::span<const uint64_t> generations) {
  if (checked.cache.empty()) return CacheRecipe();
  const std::vector<const Node*> nodes = NodesFeeding(checked, {});
  if (!KeepTokensApart(checked, nodes)) return CacheRecipe();
  RecipeWriter writer(checked, program, generations);
  for (const Node* node : nodes) writer.Add(*node);
  BALLAST_ASSIGN_OR_RETURN(CacheRecipe recipe, std::move(writer).Finish());
  recipe.skips = std::ranges::none_of(checked.outputs, HasTokensAxis) &&
                 KeepTokensApart(checked, NodesFeeding(checked, checked.outputs));
  return recipe;
}

}  // namespace ballast
