"""Moves a PyTorch module's `nn.Linear` layers to a server, and says what stays behind."""

from __future__ import annotations

import copy
import fnmatch
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ballast._client import Client
from ballast._errors import invalid
from ballast.torch._remote_linear import DTYPES, OFFLOADED, Placement, RemoteLinear, refuse_loading
from ballast.torch._upload import Upload, check_format

_Module = TypeVar("_Module", bound=torch.nn.Module)

_SKIPPED = "named in skip"
_NAMES_SHOWN = 3


class LeftLocalWarning(UserWarning):
    """`offload` left weight matrices on the client. The module still computes what it did."""


def offload(
    module: _Module,
    client: Client,
    quantize: str | None = None,
    *,
    skip: str | Sequence[str] = (),
    prefix: str = "torch/",
    device: str | None = None,
) -> _Module:
    """Turns the `nn.Linear` layers of `module` into remote ones in place, and returns it.

    A layer stays local if the server's copy could come to differ from what it computes with, and a
    `LeftLocalWarning` lists every matrix that stays. If an upload fails, `module` is left as it
    was. So is a `module` that is itself a Linear: a remote copy of it is returned.

    Args:
        quantize: "q8_0" or "q4_0", for the layers whose `in_features` is a multiple of 32.
        skip: Paths of submodules to leave local, or patterns with * and ?.
        prefix: Of the weights' names, which go on with the model's name and their checksums.
    """
    check_format(quantize)
    if type(module) is torch.nn.Linear:
        module = copy.copy(module)
    paths = {each: path for path, each in module.named_modules()}
    local = _local_modules(module, _matching(module, [skip] if isinstance(skip, str) else skip))
    _warn_of(local, paths, module)
    layers = [each for each in paths if each not in local]
    if not layers:
        return module

    tensors = {(each, name): tensor for each in layers for name, tensor in _weights(each).items()}
    upload = Upload(
        client,
        tensors,
        type(module).__name__,
        quantize=quantize,
        matrices={(each, "weight") for each in layers},
        prefix=prefix,
        device=device,
    )
    trains = any(p.requires_grad for each in local for p in each.parameters(recurse=False))
    for layer in layers:
        weight, bias = upload.names[layer, "weight"], upload.names.get((layer, "bias"))
        trainable = trains and any(tensor.requires_grad for tensor in _weights(layer).values())
        RemoteLinear.convert(layer, Placement(upload, paths[layer], weight, bias, trainable))
    if not isinstance(module, RemoteLinear):
        # On the root, it refuses before the layers that come first have been overwritten.
        module._register_load_state_dict_pre_hook(refuse_loading, with_module=True)
    return module


def _weights(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in OFFLOADED if getattr(layer, name) is not None}


def _matching(module: Any, patterns: Sequence[str]) -> set[Any]:
    """The submodules whose paths match, with all that they contain."""
    by_path = dict(module.named_modules(remove_duplicate=False))
    found = set()
    for pattern in patterns:
        if not (paths := fnmatch.filter(by_path, pattern)):
            raise invalid(f"offload is to skip {pattern!r}, but no submodule has such a path")
        found |= {each for path in paths for each in by_path[path].modules()}
    return found


def _local_modules(module: Any, skipped: set[Any]) -> dict[Any, str]:
    """Each submodule that is not to be offloaded, with the reason."""
    reasons = {each: _SKIPPED if each in skipped else _obstacle(each) for each in module.modules()}
    added = local = {each: reason for each, reason in reasons.items() if reason}
    while added:
        spans = {_span(tensor) for each in added for tensor in _own_tensors(each)}
        added = {
            each: "tied to a local weight"
            for each in reasons
            if each not in local and any(_overlaps(t, spans) for t in _weights(each).values())
        }
        local = local | added
    return local


def _obstacle(layer: Any) -> str | None:
    """Why a server cannot stand in for `layer`, if so."""
    if type(layer) is not torch.nn.Linear:
        return type(layer).__name__
    if "forward" in vars(layer):
        return "with a forward of its own"
    if any(name not in layer._parameters for name in OFFLOADED):
        return "with computed weights, as by pruning or weight_norm"
    for tensor in _weights(layer).values():
        if type(tensor) is not torch.nn.Parameter or tensor.layout != torch.strided:
            return "with sparse or packed weights"
        if tensor.is_meta or not tensor.numel():
            return "with no values"
        if tensor.dtype not in DTYPES:
            return f"of {tensor.dtype}"
    return None


def _own_tensors(module: Any) -> Iterator[Any]:
    for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            yield value


def _span(tensor: Any) -> tuple[int, int]:
    """The addresses that `tensor` lies between."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + length


def _overlaps(tensor: Any, spans: set[tuple[int, int]]) -> bool:
    start, end = _span(tensor)
    return any(start < other_end and other_start < end for other_start, other_end in spans)


def _warn_of(local: Mapping[Any, str], paths: Mapping[Any, str], module: Any) -> None:
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    left: set[Any] = set()
    for each, reason in local.items():
        matrices = {p for p in each.parameters(recurse=False) if _size(p) and p.ndim > 1}
        if matrices and reason != _SKIPPED:
            by_reason[reason].append(paths[each] or "the module itself")
            left |= matrices
    if left:
        share = sum(map(_size, left)) / sum(map(_size, module.parameters()))
        listed = "; ".join(f"{_some(names)} ({reason})" for reason, names in by_reason.items())
        warnings.warn(
            f"offload left {share:.0%} of the weights local: {listed}. "
            "ballast.torch.compile runs a whole module on the server",
            LeftLocalWarning,
            stacklevel=3,
        )


def _size(parameter: Any) -> int:
    return 0 if torch.nn.parameter.is_lazy(parameter) else int(parameter.numel())


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
