"""Matrices whose columns the server has sorted, as it does for GPTQ's `desc_act`.

A program takes one like any other weight, and puts the columns of its input in the same order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ballast._errors import invalid
from ballast._op import Op

if TYPE_CHECKING:
    from ballast._program import Program


class SortedWeight(str):
    """A weight's name. `order()` names the I32 weight with each of its columns' first place."""

    __slots__ = ("columns", "order")
    columns: int
    order: Callable[[], str]

    @classmethod
    def of(cls, name: str, columns: int, order: Callable[[], str]) -> SortedWeight:
        weight = cls(name)
        weight.columns, weight.order = columns, order
        return weight


def with_sorted_input(p: Program, op: Op) -> Op:
    """`op`, on an input that fits its weights. It may add ops to `p`."""
    weights = op.operands.get("weights") or [op.attributes.get("weight"), *op.operands.values()]
    first = next((weight for weight in weights if isinstance(weight, SortedWeight)), None)
    if first is None:
        return op
    if op.kind == "linear":
        x = p.index_select(op.operands["x"], first.order(), axis=-1)
    elif op.kind == "routed_linear":
        x, indices = op.operands["x"], op.operands["indices"]
        orders = [
            w.order() if isinstance(w, SortedWeight) else p.arange(first.columns).astype("i32")
            for w in weights
        ]
        table = p.concat(orders).reshape(len(weights), first.columns)
        rows = x if len(x.shape) > len(indices.shape) else x[..., None, :]
        x = p.take_along(rows, p.index_select(table, indices))
    else:
        raise invalid(f"the columns of {first!r} are sorted, so it serves no {op.kind}")
    return op._replace(operands={**op.operands, "x": x})
