"""Finds attention that a module spells out, as MPNet does: softmax(scale q k^T + biases) v.

The op keeps the scores out of memory, and multiplies on the tensor cores.
"""

from __future__ import annotations

import functools

from ballast.torch import _build as b
from ballast.torch._aten_layers import attention
from ballast.torch._graph import Node, is_open, same

_LARGEST_HEAD = 256
_MOST_BIASES = 4
_LEAST_SCALE = 1e-9


def as_attention(node: Node) -> Node | None:
    if node.op != "matmul" or node.rank != 4 or node.args[0].op != "softmax":
        return None
    shares, v = node.args
    if (parts := _parts(shares.args[0], _MOST_BIASES)) is None:
        return None
    product, scale, biases = parts
    q, k = product.args
    heads = node.shape[:2]
    if (
        not all(x.rank == 4 and all(map(same, x.shape[:2], heads)) for x in (q, k, v))
        or not all(map(same, product.shape, shares.shape))
        or any(is_open(n) or not 0 < n <= _LARGEST_HEAD for n in (heads[1], q.shape[3], v.shape[3]))
    ):
        return None
    mask = functools.reduce(b.add, biases) if biases else None
    if mask is not None:
        mask = b.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    return attention(q, b.move(k, 3, 2), v, mask, causal=False, scale=scale)


def _parts(scores: Node, most_biases: int) -> tuple[Node, float, list[Node]] | None:
    """Of product * scale + biases."""
    if scores.op == "matmul":
        return scores, 1.0, []
    if scores.op in ("mul", "div") and scores.operands == [scores.args[0]]:
        product, number = scores.args
        if product.op == "matmul" and _LEAST_SCALE < number < 1 / _LEAST_SCALE:
            return product, float(number if scores.op == "mul" else 1 / number), []
    if scores.op == "add" and most_biases and len(scores.operands) == 2:
        for rest, bias in (scores.args, scores.args[::-1]):
            if parts := _parts(rest, most_biases - 1):
                return parts[0], parts[1], [*parts[2], b.cast(bias, "f32")]
    return None
