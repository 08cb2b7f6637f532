"""Decides whether an open axis can be the tokens axis, whose rows the server batches freely.

For `compile` that is the batch. For a model of text it is the sequence, and `as_sequences` first
puts what such a model does with its length in terms of positions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ballast.torch import _build as b
from ballast.torch._graph import Dim, Node, ordered, rewrite, same

_ALONG_THE_LAST = (
    "linear",
    "routed_linear",
    "normalize",
    "softmax",
    "argmax",
    "top_k",
    "packed_rope",
)
_SMALLEST_HEAD = 8


def has(dim: Any, rows: Dim) -> bool:
    return rows in getattr(dim, "free_symbols", ())


def row_axes(x: Node, rows: Dim) -> list[int]:
    return [axis for axis, dim in enumerate(x.shape) if has(dim, rows)]


def across(outputs: Sequence[Node], rows: Dim) -> list[Node]:
    """The nodes whose rows depend on each other, or on how many there are."""
    return [node for node in ordered(outputs) if not _carries(node, rows)]


def can_be_tokens(rows: Dim, inputs: Sequence[Node], outputs: Sequence[Node]) -> bool:
    """Whether it is only carried along, from the front of inputs to the front of outputs."""
    ends = [x for x in (*inputs, *outputs) if row_axes(x, rows)]
    is_first = all(row_axes(x, rows) == [0] and x.shape[0] == rows for x in ends)
    return rows.is_Symbol and is_first and not across(outputs, rows)


def _carries(node: Node, rows: Dim) -> bool:
    axes = row_axes(node, rows)
    if len(axes) > 1 or any(has(setting, rows) for setting in node.attributes.values()):
        return False
    if axes and has((node.shape[axes[0]] / rows).cancel(), rows):
        return False
    if any(has(x.shape[axis], rows) for x, axis in _worked_along(node)):
        return False
    sources = [(x, axis) for x in node.operands for axis in row_axes(x, rows)]
    if not axes:
        return not sources
    if not sources:
        return node.op in ("input", "positions", "expand") and node.shape[axes[0]] == rows
    if node.op == "reshape":
        x, axis = sources[0]
        return same(b.count(x.shape[:axis]), b.count(node.shape[: axes[0]]))
    return True


def _worked_along(node: Node) -> Iterator[tuple[Node, int]]:
    x = node.args[0] if node.args else node
    if "axis" in node.attributes:
        is_lookup = node.op in ("index_select", "take_along")  # Its result has its indices' axes.
        yield from ((each, node["axis"]) for each in ([x] if is_lookup else [x, node]))
    elif node.op == "reduce":
        yield from ((x, axis) for axis in node["axes"])
    elif node.op in _ALONG_THE_LAST:
        yield x, -1
    elif node.op == "matmul":
        yield from ((x, -1), (node.args[1], -1), (node.args[1], -2))
    elif node.op in ("convolution", "attention", "packed_attention"):
        for each in node.operands:
            first = each is x or node.op != "convolution"
            yield from ((each, axis) for axis in range(first, each.rank))
    if node.op == "slice" or node.op == "unfold":
        yield node, node["axis"] if node.op == "slice" else -1


def as_sequences(outputs: Sequence[Node], tokens: Dim, *, cached: bool) -> list[Node]:
    """The graph of one text of `tokens` tokens, for packed texts or for a part of a cached one.

    Row i of the whole text is then computed wherever its token is, with i as its position.
    """

    positions = Node("positions", (), (tokens,), "i32")

    def rule(node: Node) -> Node | None:
        if node.op == "arange" and node.shape == (tokens,):
            return b.cast(positions, "i64")
        if node.op == "slice" and node.shape[node["axis"]] == tokens:
            return _rows_of_table(node, positions)
        if node.op == "cumsum" and node.shape[node["axis"]] == tokens:
            return _running_count(node, positions, cached)
        if node.op == "attention":
            return _packed(node, tokens, cached)
        return None

    return rewrite(outputs, rule)


def _rows_of_table(node: Node, positions: Node) -> Node | None:
    """table[start : start + tokens]"""
    (table,), (tokens,) = node.args, positions.shape
    if row_axes(table, tokens) or has(node["start"], tokens):
        return None
    places = b.add(b.mul(positions, node["step"]), node["start"])
    return b.index_select(table, node["axis"], places)


def _running_count(node: Node, positions: Node, cached: bool) -> Node | None:
    """How many flags so far are set. Causal attention with equal scores gives their mean."""
    flags, (tokens,) = node.args[0], positions.shape
    while flags.op == "cast":
        flags = flags.args[0]
    if flags.dtype != "bool" or b.count(flags.shape) != tokens:
        return None
    values = b.expand(b.reshape(b.cast(flags, "f32"), (tokens, 1, 1)), (tokens, 1, _SMALLEST_HEAD))
    zeros = b.mul(values, 0.0)
    options = {"causal": True, "cached": cached, "cache_dtype": "f32"}
    means = Node(
        "packed_attention", (zeros, zeros, values, None, None), values.shape, "f32", options
    )
    sums = b.mul(b.reshape(b.narrow(means, 2, 0, 1), (tokens,)), b.add(positions, 1))
    return b.reshape(b.cast(b.apply("round", sums), node.dtype), node.shape)


def _packed(node: Node, tokens: Dim, cached: bool) -> Node | None:
    q, k, v, mask, sinks = node.args
    if mask is not None or any((x.shape[0], x.shape[2]) != (1, tokens) for x in (q, k, v)):
        return None
    if cached and not node["causal"]:
        return None
    q, k, v = (b.select(b.move(x, 2, 1), 0, 0) for x in (q, k, v))
    options = {**node.attributes, "cached": cached}
    mixed = Node(
        "packed_attention", (q, k, v, None, sinks), (*q.shape[:2], v.shape[2]), "f32", options
    )
    return b.move(b.unsqueeze(mixed, 0), 1, 2)
