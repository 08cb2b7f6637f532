// A program whose operands are known to agree, as plain data: buffers, and nodes of one kernel each
// that read and write views of them. Its tokens and sequences axes may still be open.
//
// Nodes stand in an order in which they can run. A buffer is written before it is read, and never
// after; only joining, padding and merging write one in several nodes, which stand together.
//
// A graph that was merged from several programs has a party for each, and parties.h says what that
// means. Any other has one party, and can ignore them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/attributes.h"
#include "engine/graph/parties.h"
#include "engine/graph/view.h"

namespace ballast {

struct OpDef;

struct Buffer {
  enum class Kind : uint8_t {
    kInput,
    kOutput,
    kTemporary,
    kConstant,  // The same for every batch: a literal, or what folded nodes leave.
    kWeight,
    kPositions,  // Of a batch's tokens, as the host writes them.
    kWindow,     // Some parties' rows of another buffer, in which those lie side by side.
  };
  Kind kind = Kind::kTemporary;
  DType dtype = DType::kF32;
  Dim elements;
  int weight = 0;       // For a weight, its place in Program::weights().
  std::string literal;  // For a constant that no node writes, its bytes.
  int parties = 0;      // Whose rows it has: a place in Graph::party_sets.
  int whole = 0;        // For a window, the other buffer, which is no window.

  bool operator==(const Buffer&) const = default;
};

struct Node {
  const OpDef* op = nullptr;
  std::vector<View> inputs;  // Timings are filed under the first one's dtype.
  std::vector<View> outputs;
  Attributes attributes;
  int origin = 0;  // The statement that errors and timings name.
  // The nodes that a fused one stands for. Its inputs and outputs are all of theirs.
  std::vector<Node> members;
  int parties = 0;  // Whose rows it computes. Its operands have those rows, or are fixed.

  bool Is(std::string_view op_name) const;

  // Such as "linear(%0 q4_0[8,64], %1 f32[tokens,64]) n=8 -> f32[tokens,8]". Nodes that print alike
  // compute the same values, so this is also what to hash.
  std::string ToString() const;

  bool operator==(const Node&) const = default;
};

// Where each layer's keys and values are in a page of KV cache.
struct CacheLayout {
  struct Layer {
    DType dtype = DType::kF16;
    int64_t heads = 0;
    int64_t key_size = 0;
    int64_t value_size = 0;
    int64_t key_offset = 0;
    int64_t value_offset = 0;

    bool operator==(const Layer&) const = default;
  };
  std::map<std::string, Layer> layers;
  int64_t page_bytes = 0;

  bool empty() const { return layers.empty(); }
  bool operator==(const CacheLayout&) const = default;
};

// One copy of a weight on a device. Programs share a weight only if this is the same: a private
// weight's name may be another's too.
struct PlacedWeight {
  kernels::Matrix matrix;
  uint64_t residency = 0;
};

// A low-rank update, whose matrices are data to the node that applies it.
struct AdapterWeights {
  int a = 0;  // Places in Program::weights().
  int b = 0;
  float scale = 1;

  bool operator==(const AdapterWeights&) const = default;
};

struct Graph {
  std::vector<Buffer> buffers;
  std::vector<Node> nodes;
  int folded = 0;             // The first this many nodes make constants.
  std::vector<View> inputs;   // Each is the whole of its buffer, and so is each output.
  std::vector<View> outputs;  // These lead with their open axis, if they have one.
  CacheLayout cache;
  std::vector<AdapterWeights> adapters;
  bool axes_are_fixed = false;  // It is for one number of tokens and of sequences.
  std::vector<PartySet> party_sets = {{0}};

  View AddBuffer(Buffer::Kind kind, DType dtype, Dims shape);

  // Whether `view` is dense, and all of its buffer.
  bool IsWhole(const View& view) const;

  // The buffer whose memory this one has: itself, unless it is a window.
  int Storage(int buffer) const {
    return buffers[buffer].kind == Buffer::Kind::kWindow ? buffers[buffer].whole : buffer;
  }

  // Roughly, of host memory.
  int64_t bytes() const;

  // A line for each node.
  std::string ToString() const;

  bool operator==(const Graph&) const = default;
};

}  // namespace ballast
