"""Rules for the ops that read and write at places which tensors give."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ballast.torch import _build as b
from ballast.torch._build import add, apply, mul, where
from ballast.torch._graph import CannotLowerError, Dim, Node, Shape, same
from ballast.torch._table import lowers


@lowers("embedding")
def _embedding(table: Node, indices: Node, *_: Any) -> Node:
    return b.index_select(table, 0, indices)


@lowers("embedding_bag")
def _embedding_bag(
    table: Node,
    indices: Node,
    offsets: Node,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Node | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    shape: Sequence[Shape],
) -> list[Node]:
    """A product with each bag's share of each row. Modes 0 and 1 are the sum and the mean."""
    if mode > 1:
        raise CannotLowerError("only the modes sum and mean are lowered")
    (count,), bags = indices.shape, shape[0][0]
    places = b.arange(count)
    edges = b.concat([offsets, b.full((1,), count, "i64")], 0)
    starts, ends = (b.unsqueeze(b.narrow(edges, 0, first, bags), 1) for first in (0, 1))
    is_in = apply("and", apply("ge", places, starts), apply("lt", places, ends))
    if padding_idx is not None:
        is_in = apply("and", is_in, apply("ne", indices, padding_idx % table.shape[0]))
    shares = where(is_in, per_sample_weights or 1.0, 0.0)
    sums = b.matmul(shares, b.index_select(table, 0, indices))
    return [b.div(sums, apply("max", b.reduce("sum", is_in, [1]), 1)) if mode else sums]


@lowers("index_select")
def _index_select(x: Node, dim: int, indices: Node, *, shape: Shape) -> Node:
    return b.reshape(b.index_select(x, dim, indices), shape)


def _cut_to(x: Node, shape: Shape, but: int | None = None) -> Node:
    for axis, size in enumerate(shape):
        if but is None or axis != but % x.rank:
            x = b.narrow(x, axis, 0, size)
    return x


@lowers("gather")
def _gather(x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Node:
    if x.op == "expand" and x.args[0].rank == x.rank and same(x.args[0].shape[dim], x.shape[dim]):
        fitting = [1 if n == 1 else m for n, m in zip(x.args[0].shape, indices.shape, strict=True)]
        return b.take_along(_cut_to(x.args[0], tuple(fitting), but=dim), dim, indices)
    return b.take_along(_cut_to(x, indices.shape, but=dim), dim, indices)


def _counting_axis(indices: Node, size: Dim) -> int | None:
    """The axis, from the end, along which `indices` is all of 0, 1, ... size - 1, if it is."""
    source = indices.args[0] if indices.op == "reshape" else indices
    long = [axis - indices.rank for axis, n in enumerate(indices.shape) if n != 1]
    if not same(b.count(indices.shape), size) or len(long) > 1:
        return None
    if source.op == "constant" and source["value"].flatten().tolist() == list(range(size)):
        return long[0] if long else 0
    return long[0] if source.op == "arange" else None


def _in_place_already(x: Node, first: int, indices: Sequence[Node]) -> Node | None:
    """x[arange(n)[:, None], arange(m)] and its like are views."""
    sizes = x.shape[first : first + len(indices)]
    axes = [*map(_counting_axis, indices, sizes)]
    moved = [axis for axis in axes if axis]
    if None in axes or moved != sorted(set(moved)):
        return None
    middle = b.broadcast(*(each.shape for each in indices))
    return b.reshape(x, (*x.shape[:first], *middle, *x.shape[first + len(indices) :]))


def _from_start(indices: Node, size: Dim) -> Node:
    indices = b.cast(indices, "i64")
    return where(apply("lt", indices, 0), add(indices, size), indices)


def _flat_indices(indices: Sequence[Node], sizes: Shape) -> Node:
    """One index into all the axes. Where any is out of range it is too, which fails the run."""
    flat, *rest = map(_from_start, indices, sizes)
    for index, size in zip(rest, sizes[1:], strict=True):
        is_inside = apply("and", apply("ge", index, 0), apply("lt", index, size))
        flat = where(is_inside, add(mul(flat, size), index), -1)
    return flat


def _without_masks(indices: Sequence[Node | None]) -> list[Node | None]:
    """With each constant mask as the places where it is true."""
    plain: list[Node | None] = []
    for index in indices:
        if index is None or index.dtype != "bool":
            plain.append(index)
        elif index.op == "constant":
            plain += map(b.constant, index["value"].nonzero().unbind(1))
        else:
            raise CannotLowerError("the size of its result depends on a mask's values")
    return plain


def _side_by_side(x: Node, indices: Sequence[Node | None]) -> tuple[list[int], int, list[Node]]:
    """An order of axes in which the indexed ones are adjacent, their start, and the indices."""
    given = {axis: each for axis, each in enumerate(_without_masks(indices)) if each is not None}
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    return [*others[:first], *given, *others[first:]], first, list(given.values())


@lowers("index.Tensor", "_unsafe_index")
def _index(x: Node, indices: Sequence[Node | None]) -> Node:
    order, first, given = _side_by_side(x, indices)
    x, end = b.permute(x, order), first + len(given)
    if view := _in_place_already(x, first, given):
        return view
    flat = b.reshape(x, (*x.shape[:first], b.count(x.shape[first:end]), *x.shape[end:]))
    return b.index_select(flat, first, _flat_indices(given, x.shape[first:end]))


@lowers("one_hot")
def _one_hot(indices: Node, num_classes: Dim) -> Node:
    classes = b.arange(num_classes)
    return apply("eq", b.unsqueeze(_checked(indices, num_classes), -1), classes)


def _checked(indices: Node, size: Dim) -> Node:
    """The same indices, by an op that fails the run if one is out of range."""
    return b.index_select(b.arange(size), 0, indices)


def _written(x: Node, dim: int, indices: Node, source: Node, *, adds: bool) -> Node:
    """scatter, by comparing every place of the axis with every index. The last write wins."""
    dim %= x.rank
    places = b.along(b.arange(x.shape[dim]), dim, x.rank + 1)
    hits = apply("eq", b.unsqueeze(_checked(indices, x.shape[dim]), dim), places)
    if adds:
        sums = b.reduce("sum", where(hits, b.unsqueeze(source, dim), 0), [dim + 1])
        return add(x, b.select(sums, dim + 1, 0))
    turns = b.along(b.arange(indices.shape[dim]), dim + 1, x.rank + 1)
    last = b.select(b.reduce("max", where(hits, turns, -1), [dim + 1]), dim + 1, 0)
    values = b.take_along(b.cast(source, x.dtype), dim, apply("max", last, 0))
    return where(apply("ge", last, 0), values, x)


def _scatter(x: Node, dim: int, indices: Node, source: Any, *, adds: bool) -> Node:
    if not all(map(same, b.replaced(x.shape, dim), b.replaced(indices.shape, dim))):
        raise CannotLowerError("its indices must cover the other axes")
    is_tensor = isinstance(source, Node)
    source = _cut_to(source, indices.shape) if is_tensor else b.full(indices.shape, source, x.dtype)
    return _written(x, dim, indices, source, adds=adds)


lowers("scatter.src", "scatter.value")(functools.partial(_scatter, adds=False))
lowers("scatter_add")(functools.partial(_scatter, adds=True))


@lowers("masked_scatter")
def _masked_scatter(x: Node, mask: Node, source: Node, *, shape: Shape) -> Node:
    flat = b.reshape(b.expand(mask, shape), (b.count(shape),))
    places = apply("max", b.sub(b.cumsum(flat, 0), 1), 0)
    values = b.index_select(b.reshape(source, (b.count(source.shape),)), 0, places)
    return where(mask, b.reshape(values, shape), x)


@lowers("index_put", "_unsafe_index_put")
def _index_put(
    x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    *skipped, mask = indices
    if mask and mask.dtype == "bool" and not any(skipped):
        trailing = x.rank - len(skipped) - mask.rank
        if b.count(values.shape[: max(values.rank - trailing, 0)]) == 1:
            values = b.reshape(values, values.shape[max(values.rank - trailing, 0) :])
            mask = b.reshape(mask, (*mask.shape, *[1] * trailing))
            return where(mask, add(x, values) if accumulate else values, x)

    order, first, given = _side_by_side(x, indices)
    x = b.permute(x, order)
    before, sizes, after = (
        x.shape[:first],
        x.shape[first:][: len(given)],
        x.shape[first + len(given) :],
    )
    places = _flat_indices(given, sizes)
    count = b.count(places.shape)
    values = b.expand(values, (*before, *places.shape, *after))
    written = _written(
        b.reshape(x, (*before, b.count(sizes), *after)),
        first,
        b.reshape(places, (*[1] * first, count, *[1] * len(after))),
        b.reshape(values, (*before, count, *after)),
        adds=accumulate,
    )
    return b.permute(b.reshape(written, x.shape), [*map(order.index, range(x.rank))])
