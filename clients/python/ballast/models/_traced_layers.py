"""Marks in a trace what each layer of a decoder hands on, which is where hooks go."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ballast.torch._graph import Node
from ballast.torch._table import lowers

torch.library.define("ballast::layer_output", "(Tensor h, int layer) -> Tensor")
torch.library.register_fake("ballast::layer_output", lambda h, _: torch.empty_like(h))


def install(model: Any) -> None:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks: list[str] = []
    for path, module in model.named_modules():
        is_stack = isinstance(module, torch.nn.ModuleList) and len(module) == count
        if is_stack and not path.startswith(tuple(stacks)):
            stacks.append(f"{path}.")
            for index, layer in enumerate(module):
                layer.register_forward_hook(functools.partial(_mark, index))


def _mark(index: int, _layer: Any, _inputs: Any, result: Any) -> Any:
    h = result[0] if isinstance(result, tuple | list) else result
    if not isinstance(h, torch.Tensor) or h.ndim != 3 or h.shape[0] != 1:
        return result
    marked = torch.ops.ballast.layer_output(h, index)
    return marked if h is result else type(result)((marked, *result[1:]))


@lowers("ballast.layer_output")
def _lower_layer_output(h: Node, layer: int) -> Node:
    """Every pass knows a cast."""
    return Node("cast", (h,), h.shape, h.dtype, {"layer": layer})
