#include "tests/fuzz/request_seeds.h"

#include <cstdlib>

#include "ballast/v1/compute.pb.h"
#include "google/protobuf/text_format.h"

namespace ballast::samples {
namespace {

template <class Request>
std::string Seed(char rpc, const std::string& text) {
  typename Request::Header header;
  if (!google::protobuf::TextFormat::ParseFromString(text, &header)) std::abort();
  return rpc + header.SerializeAsString();
}

std::string Sent(const std::string& dtype, const std::string& shape) {
  return "{ sent { dtype: DATA_TYPE_" + dtype + " shape: [" + shape + "] } } ";
}

// A program from "x", five tokens of two heads, to "y".
std::string RunSeed(const std::string& ops, const std::string& more = "sequence_lengths: [2, 3]") {
  return Seed<v1::RunRequest>(
      0, "program { inputs { name: 'x' type { dtype: DATA_TYPE_F32 shape: [-1, 2, 32] } } " + ops +
             " outputs: 'y' } inputs { name: 'x' operand " + Sent("F32", "5, 2, 32") + "} " + more);
}

}  // namespace

std::vector<std::string> RequestSeeds() {
  const std::string x = "{ value: 'x' } ";
  const std::string t = "{ value: 't' } ";
  const std::string u = "{ value: 'u' } ";
  const std::string v = "{ weight: 'v' } ";
  const auto to = [](const std::string& name, const std::string& op) {
    return "ops { outputs: '" + name + "' " + op + " } ";
  };
  const auto to_t = [&](const std::string& op) { return to("t", op); };
  const auto to_y = [&](const std::string& op) { return to("y", op); };
  const std::string dense = Sent("F16", "1, 2, 3, 8");
  const std::string keys = Sent("F32", "4, 1, 8");
  return {
      RunSeed(to_t("rope { x " + x + "rotary_size: 16 base: 500 }") +
                  to_y("attention { q " + t + "k " + t + "v " + x +
                       "causal: true window: 3 cache { name: 'c' } }"),
              "options { workspace: 'w' profile: true } position: 0 keep { key: 'y' value: 'k' }"),
      RunSeed(to_t("rope { x " + x + "}") + to("u", "rope { x " + x + "}") +
                  to_y("attention { q " + t + "k " + u + "v " + x + "cache { name: 'c' } }"),
              "options { workspace: 'w' } position: 0"),
      RunSeed(
          to_t("normalize { kind: NORMALIZATION_RMS x " + x + "weight " + v + "}") +
          to("u", "linear { weight: 'm' x " + t + "}") +
          to("w", "linear { weight: 'm' x " + t + "}") +
          to("s",
             "elementwise { function: ELEMENTWISE_FUNCTION_SWIGLU a " + u + "b { value: 'w' } }") +
          to("r", "linear { weight: 'm' x { value: 's' } bias " + v + "}") +
          to_y("elementwise { function: ELEMENTWISE_FUNCTION_ADD a { value: 'r' } b " + x + "}")),
      RunSeed(to_t("normalize { kind: NORMALIZATION_LAYER x " + x + "weight " + v + "}") +
              to_y("pool { kind: POOLING_LAST x " + t + "}")),
      RunSeed(to_t("normalize { kind: NORMALIZATION_BATCH epsilon: 1 x " + x + "}") +
              to_y("softmax { scale: 2 x " + t + "}")),
      RunSeed(to_t("slice { axis: -1 start: 3 stop: -2 x " + x + "}") +
              to_y("concat { axis: 2 parts " + t + "parts " + x + "}")),
      RunSeed(to_t("reshape { shape: [-1, 64] x " + x + "}") +
              "ops { outputs: ['y', 'z'] top_k { k: 3 x " + t + "} }"),
      RunSeed(to_t("argmax { x " + x + "}") + to_y("gather { weight: 'm' indices " + t + "}")),
      RunSeed(to_t("slice { axis: 2 stop: 2 x " + x + "}") +
              "ops { outputs: ['u', 'w'] top_k { k: 2 x " + t + "} }" +
              to_y("routed_linear { weights { weight: 'q' } indices { value: 'w' } x " + x +
                   "scales " + u + "}")),
      RunSeed(to_t("constant { type { dtype: DATA_TYPE_I32 shape: [1] } data: '\\1\\0\\0\\0' }") +
              to_y("routed_linear { weights [{ weight: 'm' }, { weight: 'm' }] x " + v +
                   "indices " + t + "}")),
      RunSeed(to_t("positions {}") + to_y("gather { weight: 'q' indices " + t + "}")),
      RunSeed(to_y("output_dtype: DATA_TYPE_BOOL "
                   "elementwise { function: ELEMENTWISE_FUNCTION_CAST a { weight: 'i' } }")),
      RunSeed(to_t("transpose { first: 0 second: 2 x " + x + "}") +
              to("u", "unfold { axis: 0 size: 4 step: 3 x " + t + "}") +
              to_y("reduce { kind: REDUCTION_MAX axes: [0, 3] x " + u + "}")),
      RunSeed(to_t("pad { before: [1] after: [2] x " + x + "}") +
              to("u", "cumsum { axis: 2 x " + t + "}") +
              to_y("elementwise { function: ELEMENTWISE_FUNCTION_CLAMP a " + u +
                   "b { integer: 0 } c " + t + "}")),
      RunSeed(to_t("permute { axes: [0, 2, 1] x " + x + "}") +
              to_y("matmul { a " + x + "b " + t + "}")),
      RunSeed(to_t("arange { count: 2 }") +
              to_y("index_select { axis: 1 x " + x + "indices " + t + "}")),
      RunSeed(to_t("argmax { x " + x + "}") + to("u", "unsqueeze { axis: 2 x " + t + "}") +
              to_y("take_along { axis: 2 x " + x + "indices " + u + "}")),
      RunSeed(to_t("constant { type { dtype: DATA_TYPE_F16 shape: [1] } data: '<<' }") +
              to("u", "expand { shape: [4, 2, 3] x " + t + "}") +
              to_y("convolution { stride: 2 padding: 1 x " + x + "weight " + u + "}")),
      Seed<v1::LinearRequest>(1, "op { weight: 'q' index: 1 x " + Sent("BF16", "2, 3, 32") +
                                     "bias " + Sent("F32", "4") + "}"),
      Seed<v1::AttentionRequest>(2, "op { soft_cap: 5 q " + dense + "k " + dense + "v " + dense +
                                        "mask " + Sent("BOOL", "3, 3") + "}"),
      Seed<v1::AttentionRequest>(2, "sequence_lengths: [1, 2] op { key_lengths: [3, 1] q " +
                                        Sent("F32", "3, 2, 8") + "k " + keys + "v " + keys + "}"),
      Seed<v1::ElementwiseRequest>(
          3, "op { function: ELEMENTWISE_FUNCTION_POW a { weight: 'q' } b " + Sent("F16", "4, 1") +
                 "}"),
  };
}

}  // namespace ballast::samples
