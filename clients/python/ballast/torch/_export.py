"""Gets a module's graph of ATen ops from `torch.export`, in a form that the table can lower."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental import _config as shape_settings

from ballast._errors import Error
from ballast.models._file import unsupported
from ballast.torch import (  # noqa: F401
    _aten_complex,
    _aten_images,
    _aten_index,
    _aten_inverses,
    _aten_layers,
    _aten_math,
    _aten_views,
)
from ballast.torch._older_torch import mended_shapes
from ballast.torch._table import rule_for

# PyTorch can spell these out in ops of the table, but by default does not.
_ALSO_DECOMPOSED = (
    "grid_sampler_2d",
    "pixel_shuffle",
    "pixel_unshuffle",
)
_CHECKS = ("aten._assert", "aten.sym_")
_MOST_QUOTED = 600

TRACING = threading.RLock()  # torch.export changes the whole process while it runs.


def export(
    module: Any,
    inputs: Sequence[Any],
    open_axes: Sequence[Sequence[int]],
    name: str,
    input_names: Sequence[str],
    *,
    guards_ones: bool = False,
) -> Any:
    """The `ExportedProgram` of a module that takes `*inputs`. It changes nothing in place.

    An open size is taken not to be 1. With `guards_ones`, where that matters it is a condition.
    """
    obliviousness = shape_settings.patch(backed_size_oblivious=guards_ones)
    # PyTorch's transformers look at a mask's values, but only to choose a kernel.
    trust = mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", _is_said_causal)
    dims = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in open_axes)
    try:
        with (
            TRACING,
            obliviousness,
            trust,
            mended_shapes(),
            torch.no_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", FutureWarning)  # Both are about PyTorch's internals.
            warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
            exported = torch.export.export(
                module, tuple(inputs), dynamic_shapes=(dims,) if dims else None, strict=False
            )
            if any(map(_needs_rewriting, _ops(exported.graph_module))):
                exported = exported.run_decompositions(_decompositions())
    except Error:
        raise
    except Exception as error:
        said = str(error).strip().partition("\n\n")[0][:_MOST_QUOTED]
        raise unsupported(
            f"torch.export cannot trace {name}: {type(error).__name__}: {said}"
        ) from error
    _refuse_side_effects(exported, name, input_names)
    return exported


def _is_said_causal(_: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def _ops(graph_module: Any) -> Iterator[Any]:
    for each in graph_module.modules():
        for node in each.graph.nodes if isinstance(each, torch.fx.GraphModule) else ():
            if isinstance(node.target, torch._ops.OpOverload):
                yield node.target


def _needs_rewriting(op: Any) -> bool:
    """It takes as long as the export, so it is done only for a graph that needs it."""
    is_known = rule_for(op) is not None or str(op).startswith(_CHECKS)
    return not is_known or (op._schema.is_mutable and str(op) != "aten.detach_.default")


def _decompositions() -> dict[Any, Any]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    table = {**more, **torch.export.default_decompositions().materialize()}
    return {op: decompose for op, decompose in table.items() if rule_for(op) is None}


def _refuse_side_effects(exported: Any, name: str, input_names: Sequence[str]) -> None:
    specs = exported.graph_signature.output_specs
    named = dict(zip(exported.graph_signature.user_inputs, input_names, strict=True))
    changed = [
        named.get(spec.target, spec.target) for spec in specs if spec.kind.name.endswith("MUTATION")
    ]
    if changed:
        listed = ", ".join(each.removeprefix("module.") for each in changed[:4])
        raise unsupported(
            f"{name} changes {listed} in place, and a program changes neither its inputs nor its"
            " weights. If it is in training mode, call module.eval() first"
        )
