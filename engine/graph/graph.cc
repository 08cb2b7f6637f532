#include "engine/graph/graph.h"

#include "absl/strings/str_join.h"
#include "engine/ops/op.h"

namespace ballast {
namespace {

void AppendPlace(std::string* text, const View& view) {
  if (!view.present()) {
    *text += "none";
    return;
  }
  *text += Cat("%", view.buffer, " ", view.ToString());
  if (!view.IsDense()) *text += Cat("@", view.offset, "+", absl::StrJoin(view.strides, ","));
}

int64_t BytesOf(const Node& node) {
  constexpr int64_t kViewBytes = sizeof(View) + 2 * 16;  // With what its two allocations waste.
  constexpr int64_t kAxisBytes = sizeof(Dim) + sizeof(int64_t);
  int64_t bytes = int64_t{sizeof(node)} + node.attributes.heap_bytes();
  for (const View& view : node.inputs) bytes += kViewBytes + view.rank() * kAxisBytes;
  for (const View& view : node.outputs) bytes += kViewBytes + view.rank() * kAxisBytes;
  for (const Node& member : node.members) bytes += BytesOf(member);
  return bytes;
}

}  // namespace

bool Node::Is(std::string_view op_name) const { return op->name == op_name; }

std::string Node::ToString() const {
  const auto append_node = [](std::string* text, const Node& node) { *text += node.ToString(); };
  const auto append_type = [](std::string* text, const View& view) { *text += view.ToString(); };
  if (!members.empty()) return Cat(op->name, "{", absl::StrJoin(members, "; ", append_node), "}");
  return Cat(op->name, "(", absl::StrJoin(inputs, ", ", AppendPlace), ") ", attributes.ToString(),
             " -> ", absl::StrJoin(outputs, ", ", append_type));
}

View Graph::AddBuffer(Buffer::Kind kind, DType dtype, Dims shape) {
  buffers.push_back({.kind = kind, .dtype = dtype, .elements = Volume(shape)});
  return View::Dense(static_cast<int>(buffers.size()) - 1, dtype, std::move(shape));
}

bool Graph::IsWhole(const View& view) const {
  return view.IsDense() && view.elements() == buffers[view.buffer].elements;
}

int64_t Graph::bytes() const {
  int64_t total = 0;
  for (const Buffer& buffer : buffers)
    total += int64_t{sizeof(buffer)} + std::ssize(buffer.literal);
  for (const Node& node : nodes) total += BytesOf(node);
  return total;
}

std::string Graph::ToString() const {
  std::string text;
  for (const Node& node : nodes) {
    for (const View& output : node.outputs) text += Cat("%", output.buffer, " ");
    text += Cat("= ", node.ToString(), "\n");
  }
  return text;
}

}  // namespace ballast
