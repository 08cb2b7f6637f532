"""An implementation of experts for `transformers` that shows in a trace as routed Linears.

A model holds its experts in stacks, but a folder may have a tensor for each. Such a stack is a
concatenation in the graph, which the lowering takes apart again: no program makes the copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers.integrations import moe

from ballast.torch import _build as b
from ballast.torch._graph import CannotLowerError, Node
from ballast.torch._table import lowers

NAME = "ballast"

_LIBRARY = torch.library.Library("ballast", "FRAGMENT")
_LIBRARY.define(
    "routed(Tensor x, Tensor stack, Tensor chosen, Tensor? bias, Tensor? scales) -> Tensor"
)
torch.library.register_fake(
    "ballast::routed",
    lambda x, stack, chosen, _, scales: x.new_empty(
        (*(chosen.shape if scales is None else chosen.shape[:-1]), stack.shape[1])
    ),
)


def install(model: Any) -> None:
    """Stacks of [k, n] become stacks of [n, k], as the server loads them, and are marked so."""
    for module in model.modules():
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            module.config._experts_implementation = NAME
            for name, stack in [*module.named_parameters(recurse=False)]:
                if module.is_transposed and stack.ndim == 3:
                    turned = torch.nn.Parameter(stack.mT.contiguous())
                    turned.is_transposed = True
                    setattr(module, name, turned)


def stacked(lists: Sequence[Sequence[Node]], converter: Any) -> Node | None:
    """What a converter of `transformers` makes of lists of matrices, if it only joins them."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    if steps != [("MergeModulelist", 0), ("Concatenate", 1)][: min(len(lists), 2)]:
        return None
    if len({(len(each), x.shape) for each in lists for x in each}) != 1 or not all(lists):
        return None
    return b.concat([b.concat([b.unsqueeze(x, 0) for x in each], 0) for each in lists], 1)


def _mix(experts: Any, x: Any, chosen: Any, scales: Any) -> Any:
    def product(name: str, x: Any, rows: slice = slice(None), scales: Any = None) -> Any:
        bias = getattr(experts, f"{name}_bias")[:, rows] if experts.has_bias else None
        return torch.ops.ballast.routed(x, getattr(experts, name)[:, rows], chosen, bias, scales)

    if not experts.has_gate:
        hidden = experts.act_fn(product("up_proj", x))
    elif type(experts)._apply_gate is moe._default_apply_gate:  # Apart, as the server fuses them.
        width = experts.down_proj.shape[-1]
        gate, up = (product("gate_up_proj", x, slice(n, n + width)) for n in (0, width))
        hidden = experts.act_fn(gate) * up
    else:
        both = product("gate_up_proj", x)
        hidden = experts._apply_gate(both.flatten(0, 1)).unflatten(0, chosen.shape)
    if not getattr(experts, "has_post_expert_norm", False):  # Not every release has it.
        return product("down_proj", hidden, scales=scales.to(x.dtype))
    y = experts._apply_post_expert_norm(
        product("down_proj", hidden).flatten(0, 1), chosen.flatten()
    )
    return (y.unflatten(0, chosen.shape) * scales[..., None]).sum(1)


moe.ExpertsInterface.register(NAME, _mix)


@lowers("ballast.routed")
def _routed(x: Node, stack: Node, chosen: Node, bias: Node | None, scales: Node | None) -> Node:
    rows = stack.shape[1]
    if bias is None and stack.attributes.get("axis") == 1:
        whole = stack.args[0]
        if stack.op == "concat":
            return b.concat([_routed(x, part, chosen, None, scales) for part in stack.args], -1)
        if whole.op == "concat" and whole["axis"] == 1 and whole.args[0].shape[1] == rows:
            return _routed(x, whole.args[stack["start"] // rows], chosen, None, scales)
        return b.narrow(_routed(x, whole, chosen, None, scales), -1, stack["start"], rows)
    weights = [part.args[0] for part in stack.args] if stack.op == "concat" else [stack]
    if any(weight.op not in ("weight", "missing") for weight in weights):
        raise CannotLowerError("its experts are not the folder's tensors as they stand")
    if chosen.op == "cast" and chosen.args[0].dtype == "i32":
        (chosen,) = chosen.args
    shape = (*(chosen.shape if scales is None else chosen.shape[:-1]), rows)
    return Node("routed_linear", (x, chosen, bias, scales, *weights), shape, "f32")
