"""Builds a model of `transformers` without its weights, and finds those in its folder."""

from __future__ import annotations

import functools
import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.pytorch_utils import Conv1D

from ballast._errors import invalid
from ballast.models import _traced_experts
from ballast.models._file import ModelFile, unsupported
from ballast.models._settings import Settings
from ballast.torch import _build as b
from ballast.torch._graph import Node

# These choose code, which may be a download from a hub. They do not change the result.
_CHOICE_OF_CODE = re.compile(r"auto_map|_?(attn|experts)_implementation(_internal)?")
# Earlier releases of transformers saved these buffers, or a pooler that a head does not use.
_LEFTOVERS = r"(rotary_emb\.inv_freq|position_ids|\.masked_bias|(^|\.)pooler\.dense\.\w+)$"
_FLOAT_FORMATS = re.compile(r"f32|f16|bf16|mxfp4|(fp8|int4|int8)_g\w+")
_NOT_COMPUTED = -(2**15) + 1


def build(file: ModelFile, document: Mapping[str, Any], auto_class: str) -> Any:
    """The model, with its buffers computed, and with parameters that take no memory."""
    kind = document.get("model_type")
    classes = document.get("architectures") or ()
    is_known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if "auto_map" in document and not (is_known and all(hasattr(transformers, c) for c in classes)):
        raise unsupported(f"{file.path} needs the code that its auto_map names, which is never run")
    if not is_known:
        version = transformers.__version__
        raise unsupported(f"{file.path} has model_type {kind!r}, unknown to transformers {version}")
    try:
        with torch.device("meta"):
            model = _from_config(_config(document), getattr(transformers, auto_class))
        _compute_buffers(model)
    except Exception as error:
        said = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error) else ''}"
        raise unsupported(f"{auto_class} cannot build {kind} from {file.path}: {said}") from error
    _traced_experts.install(model)
    return model.float().eval()


def _from_config(config: Any, auto: Any) -> Any:
    """The text part of a larger model has a config that only its own class knows."""
    classes = auto._model_mapping._model_mapping.values()
    named = [name for name in config.architectures or () if name in classes]
    if named and type(config) not in auto._model_mapping:
        return getattr(transformers, named[0])._from_config(config, dtype=torch.float32)
    return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _config(document: Mapping[str, Any]) -> Any:
    def without_code(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if not _CHOICE_OF_CODE.fullmatch(key)}

    cleaned = json.loads(json.dumps(document), object_pairs_hook=without_code)
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        Path(folder, "config.json").write_text(json.dumps(cleaned))
        return transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )


def _compute_buffers(model: Any) -> None:
    """As `from_pretrained` does. One that the model does not fill keeps a mark that shows it."""
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in module.named_buffers(recurse=False):
            mark = (
                math.nan if buffer.is_floating_point() else _NOT_COMPUTED * buffer.dtype.is_signed
            )
            if buffer.is_meta:
                module._buffers[name] = torch.full_like(buffer, mark, device="cpu")
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def _is_computed(buffer: Any) -> bool:
    if buffer.is_floating_point() or buffer.is_complex():
        return not buffer.isnan().any()
    return not (buffer.long() == _NOT_COMPUTED).any()


def find_weights(model: Any, file: ModelFile, *, allows_head: bool) -> dict[str, Node]:
    """A node for each parameter, and each buffer that is not computed, by every path to it.

    One that the folder lacks is a "missing" node, since that matters only if it is used. Afterwards
    the model's parameters are on the CPU, and none is tied to another.
    """
    found = _by_model_name(model, file, allows_head)
    paths: defaultdict[int, list[str]] = defaultdict(list)
    for path, tensor in model.state_dict(keep_vars=True).items():
        paths[id(tensor)].append(path)

    weights: dict[str, Node] = {}
    blanks: list[tuple[Any, str, Any]] = []
    for path, module, name, tensor in _tensors(model):
        source = next((found[each] for each in (path, *paths[id(tensor)]) if each in found), None)
        if source is not None and isinstance(module, Conv1D) and _is_quantized(file, source):
            source = b.permute(source, (1, 0))  # GPT-2's matrices are [k, n] only while floats.
            module.forward = functools.partial(_as_linear, module)
        if source is not None and source.shape != tuple(tensor.shape):
            shapes = f"{list(source.shape)}, but its config.json makes it {list(tensor.shape)}"
            raise invalid(f"{path} of {file.path} has the shape {shapes}")
        is_optional = not paths[id(tensor)] or _matches(model._keys_to_ignore_on_load_missing, path)
        if source is not None or tensor.is_meta or not (is_optional and _is_computed(tensor)):
            missing = Node("missing", (), tensor.shape, b.dtype_of(tensor.dtype), {"name": path})
            weights[path] = source or missing
        if tensor.is_meta:
            blank = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            blanks.append((module, name, torch.nn.Parameter(blank, requires_grad=False)))
    for module, name, blank in blanks:
        module._parameters[name] = blank
    return weights


def _is_quantized(file: ModelFile, node: Node) -> bool:
    return node.op == "weight" and file.dtypes[node["name"]] not in ("f32", "f16", "bf16")


def _as_linear(module: Any, x: Any) -> Any:
    return torch.nn.functional.linear(x, module.weight.t(), module.bias)


def _tensors(model: Any) -> Iterator[tuple[str, Any, str, Any]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in {**module._parameters, **module._buffers}.items():
            if tensor is not None:
                yield f"{prefix}.{name}".lstrip("."), module, name, tensor


def _matches(patterns: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _by_model_name(model: Any, file: ModelFile, allows_head: bool) -> dict[str, Node]:
    """The folder's tensors, renamed as `from_pretrained` would. None may be left over."""
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    converters = [
        each for each in transforms if isinstance(each, core_model_loading.WeightConverter)
    ]
    renamings = [each for each in transforms if each not in converters]
    state, prefix = model.state_dict(), model.base_model_prefix
    known = {path: tensor for path, _, _, tensor in _tensors(model)}
    own_roots = {prefix, *(path.partition(".")[0] for path in known)}

    ledger = Settings({**file.shapes, **file.skipped}, file.path)
    found: dict[str, Node] = {}
    listed: defaultdict[tuple[str, Any], defaultdict[str, list[Node]]]
    listed = defaultdict(lambda: defaultdict(list))
    for tensor in sorted({*file.shapes, *file.skipped}, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(
            tensor.removesuffix(".T"), renamings, converters, prefix, known
        )
        if tensor.endswith(".T") != hasattr(known.get(name), "is_transposed"):
            continue  # It is left over, and so refused.
        if name not in known and tensor in known:
            name, pattern = tensor, None
        is_head = allows_head and name.partition(".")[0] not in own_roots
        ignored = [_LEFTOVERS, *(model._keys_to_ignore_on_load_unexpected or ())]
        ignored += [r"\.bias$"] * file.has_spare_biases
        if name in known or is_head or _matches(ignored, name):
            ledger.get(tensor, object)
        if name in state:
            weight = _weight(file, tensor, known[name])
            converter = next((c for c in converters if pattern in c.source_patterns), None)
            if converter and "*" in pattern:
                listed[name, converter][pattern].append(weight)
            else:
                found |= _converted(weight, name, converter, known) if converter else {name: weight}
    for (name, converter), lists in listed.items():
        stack = _traced_experts.stacked([lists[p] for p in converter.source_patterns], converter)
        found |= {name: stack} if stack else {}
    ledger.finish("tensor")
    return found


def _weight(file: ModelFile, tensor: str, like: Any) -> Node:
    if tensor in file.skipped:
        return Node("missing", (), like.shape, b.dtype_of(like.dtype), {"name": tensor})
    if like.is_floating_point() and not _FLOAT_FORMATS.fullmatch(file.dtypes[tensor]):
        raise unsupported(f"{tensor} of {file.path} is {file.dtypes[tensor]}, not f32, f16 or bf16")
    return Node("weight", (), file.shapes[tensor], b.dtype_of(like.dtype), {"name": tensor})


def _converted(
    weight: Node, name: str, converter: Any, known: Mapping[str, Any]
) -> dict[str, Node]:
    """The parameters that `transformers` cuts out of one tensor. `name` is the first's."""
    kinds = [type(operation).__name__ for operation in converter.operations]
    if kinds not in (["Chunk"], ["Split"]):
        return {}
    axis, start, parts = converter.operations[0].dim, 0, {}
    for target in converter.target_patterns:
        path = name.replace(converter.target_patterns[0], target)
        if path not in known:
            return {}
        parts[path] = b.narrow(weight, axis, start, known[path].shape[axis])
        start += known[path].shape[axis]
    return parts if start == weight.shape[axis] else {}
