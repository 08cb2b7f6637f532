#include "engine/io/checkpoint.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>

#include "engine/io/checkpoint_config.h"
#include "kernels/common.h"
#include "kernels/formats/checkpoint.h"

namespace ballast {
namespace {

using kernels::formats::CodeType;
using Method = CheckpointConfig::Method;

// They round activations or the KV cache, which are computed more exactly without them.
constexpr auto kActivationScales = std::to_array<std::string_view>(
    {".input_scale", ".input_zero_point", ".output_scale", ".output_zero_point",
     ".activation_scale", "_proj_activation_scale", ".kv_scale", ".k_scale", ".v_scale", ".q_scale",
     ".k_zero_point", ".v_zero_point", ".q_zero_point"});

Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// `stack` without its last two dimensions, then these.
Shape Stacked(const Shape& stack, int64_t rows, int64_t columns) {
  Shape shape(stack.begin(), stack.end() - 2);
  shape.insert(shape.end(), {rows, columns});
  return shape;
}

absl::Status CheckStored(std::string_view role, const StoredTensor& tensor, DType dtype,
                         const Shape& shape) {
  BALLAST_ASSIGN_OR_RETURN(const TensorType wanted, TensorType::Make(dtype, shape));
  if (tensor.type.dtype() == dtype && WithoutOnes(tensor.type.shape()) == WithoutOnes(shape))
    return absl::OkStatus();
  return InvalidArgument("its ", role, " are ", tensor.type.ToString(), ", and should be ",
                         wanted.ToString());
}

class CheckpointReader {
 public:
  CheckpointReader(const Roots& roots, const Model& model, CheckpointConfig config)
      : roots_(roots), config_(std::move(config)) {
    for (const ModelFile& file : model.files) {
      for (const FileTensor& tensor : file.contents.tensors)
        tensors_[tensor.name] = {&file, &tensor};
    }
  }

  // What `tensor` becomes: itself, or whatever it has the codes of.
  absl::StatusOr<std::vector<FileTensor>> Weights(const ModelFile& file, const FileTensor& tensor) {
    home_ = &file;
    const std::string& name = tensor.name;
    const DType dtype = tensor.type.dtype();
    const Method method = config_.method;
    const auto before = [&](std::string_view end) {
      return name.substr(0, name.size() - end.size());
    };
    if (!tensor.unusable.empty()) return std::vector{tensor};
    if ((method == Method::kAwq || method == Method::kGptq) && name.ends_with(".qweight")) {
      return FromWords(before("qweight"));
    }
    if (method == Method::kCompressedTensors && name.ends_with(".weight_packed")) {
      return FromPacked(before("_packed"));
    }
    if (method == Method::kMxfp4 && name.ends_with("_blocks")) return FromMxfp4(before("_blocks"));
    if (method == Method::kFp8 || method == Method::kCompressedTensors) {
      const bool is_scaled =
          tensors_.contains(name + "_scale") || tensors_.contains(name + "_scale_inv");
      const bool is_fp8 = dtype == DType::kF8_E4M3;
      if (name.ends_with(".weight") ? is_scaled || is_fp8 : is_scaled && !IsFloat(dtype))
        return FromBytes(name);
    }
    if (config_.has_transposed_experts && IsFloat(dtype) && tensor.type.rank() == 3 &&
        name.find(".experts.") != std::string::npos) {
      return FromTransposed(name);
    }
    return std::vector{tensor};
  }

  // Once every tensor has been through Weights(): whether it is a part of another, or has no
  // effect.
  bool IsAccountedFor(const FileTensor& tensor) const {
    const auto ends = [&](std::string_view end) { return tensor.name.ends_with(end); };
    const bool rounds_activations =
        config_.method == Method::kFp8 || config_.method == Method::kCompressedTensors;
    return !tensor.conversion &&
           (taken_.contains(tensor.name) ||
            (rounds_activations && std::ranges::any_of(kActivationScales, ends)));
  }

 private:
  using Made = absl::StatusOr<std::vector<FileTensor>>;
  using Layout = Conversion::Layout;

  std::optional<StoredTensor> Take(const std::string& name) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end() || !found->second.second->unusable.empty()) return std::nullopt;
    taken_.insert(name);
    const auto [file, tensor] = found->second;
    if (file == home_) return StoredTensor{.offset = tensor->offset, .type = tensor->type};
    return StoredTensor{file->path, file->stamp, tensor->offset, tensor->type};
  }

  absl::StatusOr<StoredTensor> Need(const std::string& name) {
    if (std::optional<StoredTensor> tensor = Take(name)) return *std::move(tensor);
    return InvalidArgument("it needs ", Quote(name), ", which is missing or of an unknown dtype");
  }

  absl::StatusOr<StoredTensor> NeedMatrix(const std::string& name, DType dtype, int most_rank) {
    BALLAST_ASSIGN_OR_RETURN(StoredTensor tensor, Need(name));
    const TensorType& type = tensor.type;
    if (type.dtype() == dtype && type.rank() >= 2 && type.rank() <= most_rank &&
        type.elements() > 0)
      return tensor;
    return InvalidArgument(Quote(name), " is ", type.ToString(), ", not a matrix of ",
                           Info(dtype).name);
  }

  ReadStored Reader() {
    return [this](const StoredTensor& tensor, int64_t offset,
                  std::span<std::byte> data) -> absl::Status {
      const std::string& path = tensor.file.empty() ? home_->path : tensor.file;
      if (open_.path() != path) {
        BALLAST_ASSIGN_OR_RETURN(open_, roots_.Open(path));
      }
      return open_.Read(tensor.offset + offset, data);
    };
  }

  Made FromTransposed(const std::string& name) {
    Conversion conversion;
    BALLAST_ASSIGN_OR_RETURN(conversion.codes, Need(name));
    const TensorType& stored = conversion.codes.type;
    const Shape& shape = stored.shape();
    conversion.bits = 8 * Info(stored.dtype()).block_bytes;
    return One(name + ".T", stored.dtype(), {shape[0], shape[2], shape[1]}, conversion);
  }

  Made FromMxfp4(const std::string& name) {
    const int64_t block = Info(DType::kMXFP4).block_values;
    Conversion conversion = {.layout = Layout::kMxfp4, .bits = 4, .tile_columns = block};
    BALLAST_ASSIGN_OR_RETURN(conversion.codes, NeedMatrix(name + "_blocks", DType::kU8, 4));
    BALLAST_ASSIGN_OR_RETURN(conversion.scales, NeedMatrix(name + "_scales", DType::kU8, 3));
    Shape shape = conversion.scales->type.shape();
    shape.push_back(block / 2);
    BALLAST_RETURN_IF_ERROR(CheckStored("blocks", conversion.codes, DType::kU8, shape));
    shape.pop_back();
    shape.back() *= block;
    return One(name + ".T", DType::kMXFP4, shape, conversion);
  }

  Made FromBytes(const std::string& name) {
    const bool is_integer =
        config_.method != Method::kFp8 && tensors_.at(name).second->type.dtype() == DType::kI8;
    Conversion conversion = {.layout = Layout::kBytes};
    BALLAST_ASSIGN_OR_RETURN(conversion.codes,
                             NeedMatrix(name, is_integer ? DType::kI8 : DType::kF8_E4M3, 3));
    // Despite its name, it multiplies too.
    const bool is_inverse = tensors_.contains(name + "_scale_inv");
    BALLAST_ASSIGN_OR_RETURN(conversion.scales,
                             Need(name + (is_inverse ? "_scale_inv" : "_scale")));
    const std::optional<StoredTensor> zeros = Take(name + "_zero_point");
    if (is_integer)
      conversion.zeros = zeros;  // Floats are symmetric, though some have unused ones.
    conversion.groups = Take(name + "_g_idx");
    return Scaled(name, is_integer ? CodeType::kInt8 : CodeType::kFp8,
                  conversion.codes.type.shape(), conversion);
  }

  Made FromPacked(const std::string& name) {
    Conversion conversion = {.layout = Layout::kPacked};
    BALLAST_ASSIGN_OR_RETURN(conversion.codes, NeedMatrix(name + "_packed", DType::kI32, 3));
    BALLAST_ASSIGN_OR_RETURN(conversion.scales, Need(name + "_scale"));
    conversion.zeros = Take(name + "_zero_point");
    conversion.groups = Take(name + "_g_idx");

    // Words may be padded, so only this tells how many columns there are.
    BALLAST_ASSIGN_OR_RETURN(const StoredTensor stated, Need(name + "_shape"));
    Shape shape = conversion.codes.type.shape();
    const DType index = stated.type.dtype() == DType::kI32 ? DType::kI32 : DType::kI64;
    BALLAST_RETURN_IF_ERROR(CheckStored("dimensions", stated, index, {std::ssize(shape)}));
    int64_t columns = 0;
    const auto last = std::as_writable_bytes(std::span(&columns, 1)).first(ByteSize(index, 1));
    BALLAST_RETURN_IF_ERROR(Reader()(stated, stated.type.bytes() - std::ssize(last), last));
    const int64_t words = shape.back();
    conversion.bits = columns > 4 * words ? 4 : 8;
    if (columns <= 0 || columns > 8 * words || CeilDiv(columns * conversion.bits, 32) != words) {
      return InvalidArgument(words, " words do not hold ", columns, " columns of 4 or 8 bits");
    }
    shape.back() = columns;
    return Scaled(name, conversion.bits == 4 ? CodeType::kInt4 : CodeType::kInt8, shape,
                  conversion);
  }

  Made FromWords(const std::string& stem) {
    const bool is_awq = config_.method == Method::kAwq;
    Conversion conversion = {.layout = is_awq ? Layout::kAwq : Layout::kGptq,
                             .zero_shift = config_.zero_shift};
    BALLAST_ASSIGN_OR_RETURN(conversion.codes, NeedMatrix(stem + "qweight", DType::kI32, 2));
    BALLAST_ASSIGN_OR_RETURN(conversion.zeros, NeedMatrix(stem + "qzeros", DType::kI32, 2));
    BALLAST_ASSIGN_OR_RETURN(conversion.scales, Need(stem + "scales"));
    conversion.groups = Take(stem + "g_idx");
    const TensorType& codes = conversion.codes.type;
    const int64_t rows = codes.columns() * (is_awq ? 8 : 1);
    const int64_t zero_words = conversion.zeros->type.columns();
    if (rows != 8 * zero_words && (is_awq || rows != 4 * zero_words)) {
      return InvalidArgument(zero_words, " words do not hold the zeros of ", rows, " rows");
    }
    conversion.bits = rows == 8 * zero_words ? 4 : 8;
    const int64_t columns = codes.rows() * (is_awq ? 1 : 32 / conversion.bits);
    return Scaled(stem + "weight", conversion.bits == 4 ? CodeType::kInt4 : CodeType::kInt8,
                  {rows, columns}, conversion);
  }

  // Finds the one tile, of those that the configuration has, which gives the scales their shape.
  absl::Status ChooseTile(const Shape& shape, Conversion& conversion) const {
    const int64_t rows = shape.end()[-2];
    const int64_t columns = shape.back();
    const bool is_transposed =
        conversion.layout == Layout::kAwq || conversion.layout == Layout::kGptq;
    const TensorType& scales = conversion.scales->type;
    std::set<CheckpointConfig::Tile> fitting;
    for (const auto& [most_rows, most_columns] : config_.tiles) {
      const CheckpointConfig::Tile tile(std::min(most_rows, rows), std::min(most_columns, columns));
      const int64_t down = CeilDiv(rows, tile.first);
      const int64_t across = CeilDiv(columns, tile.second);
      const Shape wanted = is_transposed ? Shape{across, down} : Stacked(shape, down, across);
      const bool is_whole = scales.rank() == std::ssize(wanted);
      if (is_whole ? scales.shape() == wanted : WithoutOnes(scales.shape()) == WithoutOnes(wanted))
        fitting.insert(tile);
    }
    if (fitting.size() != 1 || !(IsFloat(scales.dtype()) || scales.dtype() == DType::kF8_E8M0)) {
      return InvalidArgument("it has ", rows, " rows and ", columns,
                             " columns, and config.json does not say how scales of ",
                             scales.ToString(), " apply to those");
    }
    std::tie(conversion.tile_rows, conversion.tile_columns) = *fitting.begin();
    return absl::OkStatus();
  }

  absl::Status CheckZeros(CodeType codes, const Shape& shape, const Conversion& conversion) const {
    if (!conversion.zeros) {
      return config_.needs_zeros && codes != CodeType::kFp8
                 ? InvalidArgument("it is not symmetric, and has no zero points")
                 : absl::OkStatus();
    }
    const StoredTensor& zeros = *conversion.zeros;
    const int64_t down = CeilDiv(shape.end()[-2], conversion.tile_rows);
    const int64_t across = CeilDiv(shape.back(), conversion.tile_columns);
    if (zeros.type.dtype() == DType::kI8 || conversion.layout == Layout::kBytes) {
      return CheckStored("zeros", zeros, DType::kI8, Stacked(shape, down, across));
    }
    const int64_t words = CeilDiv(down, 32 / conversion.bits);
    return CheckStored("zeros", zeros, DType::kI32,
                       conversion.layout == Layout::kPacked ? Stacked(shape, words, across)
                                                            : Shape{across, words});
  }

  Made Scaled(const std::string& name, CodeType codes, const Shape& shape, Conversion conversion) {
    const int64_t columns = shape.back();
    BALLAST_RETURN_IF_ERROR(ChooseTile(shape, conversion));
    BALLAST_RETURN_IF_ERROR(CheckZeros(codes, shape, conversion));
    const DType scales = conversion.scales->type.dtype();
    const std::optional<DType> dtype = kernels::formats::CheckpointFormat(
        codes, std::gcd(conversion.tile_columns, columns), IsFloat(scales) ? scales : DType::kF32);
    if (!dtype) {
      return Unusable(name, Cat("it has ", columns, " columns in groups of ",
                                conversion.tile_columns, ", and both must be multiples of 32"));
    }
    if (conversion.groups && columns <= Conversion::kMaxColumns) {
      BALLAST_RETURN_IF_ERROR(CheckStored("groups", *conversion.groups, DType::kI32, {columns}));
      BALLAST_ASSIGN_OR_RETURN(const auto order,
                               ColumnOrder(*conversion.groups, conversion.tile_columns, Reader()));
      if (std::ranges::is_sorted(order)) conversion.groups.reset();
    }
    if (!conversion.groups) return One(name, *dtype, shape, conversion);

    const std::string stem = name.substr(0, name.rfind('.') + 1);
    BALLAST_ASSIGN_OR_RETURN(std::vector<FileTensor> made,
                             One(stem + "sorted_weight", *dtype, shape, conversion));
    const Conversion order = {.layout = Layout::kColumnOrder,
                              .tile_columns = conversion.tile_columns,
                              .codes = conversion.codes,
                              .groups = conversion.groups};
    BALLAST_ASSIGN_OR_RETURN(const std::vector<FileTensor> more,
                             One(stem + "column_order", DType::kI32, {columns}, order));
    made.push_back(more.front());
    return made;
  }

  static Made Unusable(const std::string& name, std::string why) {
    return std::vector{FileTensor{.name = name,
                                  .unusable = std::move(why),
                                  .conversion = std::make_shared<const Conversion>()}};
  }

  static Made One(const std::string& name, DType dtype, const Shape& shape,
                  const Conversion& conversion) {
    if (shape.back() > Conversion::kMaxColumns)
      return Unusable(name, Cat("it has over ", Conversion::kMaxColumns, " columns"));
    BALLAST_ASSIGN_OR_RETURN(TensorType type, TensorType::Make(dtype, shape));
    return std::vector{FileTensor{.name = name,
                                  .type = std::move(type),
                                  .offset = conversion.codes.offset,
                                  .conversion = std::make_shared<const Conversion>(conversion)}};
  }

  const Roots& roots_;
  const CheckpointConfig config_;
  std::map<std::string, std::pair<const ModelFile*, const FileTensor*>> tensors_;
  std::set<std::string> taken_;
  const ModelFile* home_ = nullptr;  // Of the codes at hand.
  File open_;
};

}  // namespace

absl::Status ConvertCheckpoint(const Roots& roots, Model& model) {
  const auto document = std::ranges::find(model.documents, "config.json", &ModelDocument::name);
  if (document == model.documents.end()) return absl::OkStatus();
  absl::StatusOr<CheckpointConfig> config = ReadCheckpointConfig(document->data);
  BALLAST_RETURN_IF_ERROR(InContext("config.json", config.status()));
  if (config->method == Method::kNone && !config->has_transposed_experts) return absl::OkStatus();

  CheckpointReader reader(roots, model, *std::move(config));
  std::vector<std::vector<FileTensor>> weights;
  for (const ModelFile& file : model.files) {
    std::vector<FileTensor>& of_file = weights.emplace_back();
    for (const FileTensor& tensor : file.contents.tensors) {
      absl::StatusOr<std::vector<FileTensor>> made = reader.Weights(file, tensor);
      if (!made.ok()) return InContext(Cat("tensor ", Quote(tensor.name)), made.status());
      std::ranges::move(*made, std::back_inserter(of_file));
    }
  }
  std::set<std::string> names;
  for (size_t i = 0; i < weights.size(); ++i) {
    std::erase_if(weights[i],
                  [&](const FileTensor& tensor) { return reader.IsAccountedFor(tensor); });
    for (const FileTensor& tensor : weights[i]) {
      if (!names.insert(tensor.name).second)
        return InvalidArgument(Quote(tensor.name), " is stored in two forms");
    }
    model.files[i].contents.tensors = std::move(weights[i]);
  }
  return absl::OkStatus();
}

}  // namespace ballast
