"""Rules for the ops that make, move and join values without computing on them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ballast.torch import _build as b
from ballast.torch._graph import CannotLowerError, Dim, Node, Shape, is_open
from ballast.torch._table import lowers

_FAR = 2**62  # A slice that runs to the end says so with a huge number.


@lowers("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh", "lift_fresh_copy")
@lowers("to", "_to_copy", "type_as", "resolve_conj", "resolve_neg", "positive", "alias_copy")
def _itself(x: Node, *_: Any, **__: Any) -> Node:
    return x


@lowers("view.default", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten")
@lowers("squeeze", "unsqueeze", "ravel", "view_copy.default", "atleast_1d.default")
def _reshape(x: Node, *_: Any, shape: Shape, **__: Any) -> Node:
    return b.reshape(x, shape)


@lowers("expand", "expand_as", "broadcast_to", "expand_copy")
def _expand(x: Node, *_: Any, shape: Shape, **__: Any) -> Node:
    return b.expand(x, shape)


@lowers("copy", "fill")
def _copy(x: Node, source: Any, non_blocking: bool = False) -> Node:
    return b.expand(b.as_node(source, x.dtype), x.shape)


@lowers("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
def _zeros(*_: Any, shape: Shape, **__: Any) -> Node:
    return b.full(shape, 0, "i64")


@lowers("ones", "ones_like", "new_ones")
def _ones(*_: Any, shape: Shape, **__: Any) -> Node:
    return b.full(shape, 1, "i64")


@lowers("full", "full_like", "new_full", "scalar_tensor")
def _full(*args: Any, shape: Shape, **__: Any) -> Node:
    return b.expand(b.as_node(args[-1]), shape)


@lowers("arange")
def _arange(*bounds: Any, shape: Shape, step: Any = 1, **_: Any) -> Node:
    start = bounds[0] if len(bounds) > 1 else 0
    return b.add(b.mul(b.arange(shape[0]), bounds[2] if len(bounds) > 2 else step), start)


@lowers("linspace.default")
def _linspace(start: Any, end: Any, steps: Dim, **_: Any) -> Node:
    return b.add(b.mul(b.arange(steps), b.div(end - start, b.most(steps - 1, 1))), start)


@lowers("eye")
def _eye(*_: Any, shape: Shape, **__: Any) -> Node:
    return b.apply("eq", b.along(b.arange(shape[0]), 0, 2), b.arange(shape[1]))


lowers("permute", "permute_copy")(b.permute)
lowers("movedim.int", "moveaxis.int")(b.move)
lowers("unfold")(b.unfold)


@lowers("transpose", "swapaxes", "swapdims", "t", "mT", "transpose_copy")
def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(x.rank))
    if x.rank > 1:
        axes[first], axes[second] = axes[second], axes[first]
    return b.permute(x, axes)


@lowers("numpy_T")
def _reversed_axes(x: Node) -> Node:
    return b.permute(x, range(x.rank)[::-1])


def _from_start(index: Dim, size: Dim) -> Dim:
    """An index that counts from the end if it is negative."""
    if not is_open(index):
        return index + size if index < 0 else index
    if index.is_nonnegative or index.is_negative:
        return index + size if index.is_negative else index
    return index + size * b.least(b.most(-index, 0), 1)


def _bound(index: Dim, size: Dim, default: Dim) -> Dim:
    if index is None:
        return default
    if not is_open(index) and abs(index) >= _FAR:
        return size if index > 0 else 0
    return b.least(b.most(_from_start(index, size), 0), size)


@lowers("slice", "slice_copy")
def _slice(
    x: Node, dim: int = 0, start: Dim = None, end: Dim = None, step: int = 1, *, shape: Shape
) -> Node:
    return b.narrow(x, dim, _bound(start, x.shape[dim], 0), shape[dim], step)


@lowers("narrow.default")
def _narrow(x: Node, dim: int, start: Dim, length: Dim) -> Node:
    return b.narrow(x, dim, _from_start(start, x.shape[dim]), length)


@lowers("select", "select_copy")
def _select(x: Node, dim: int, index: Dim) -> Node:
    return b.select(x, dim, _from_start(index, x.shape[dim]))


@lowers("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
@lowers("tensor_split.sections", "split_with_sizes_copy")
def _split(x: Node, _: Any, dim: int = 0, *, shape: Sequence[Shape]) -> list[Node]:
    sizes = [each[dim] for each in shape]
    starts = itertools.accumulate(sizes, initial=0)
    return [b.narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers("unbind")
def _unbind(x: Node, dim: int = 0) -> list[Node]:
    return [b.select(x, dim, index) for index in range(x.shape[dim])]


@lowers("cat", "concat", "concatenate")
def _cat(parts: Sequence[Node], dim: int = 0) -> Node:
    return b.concat([part for part in parts if part.shape != (0,)] or parts, dim)


@lowers("stack")
def _stack(parts: Sequence[Node], dim: int = 0) -> Node:
    return b.concat([b.unsqueeze(part, dim) for part in parts], dim)


@lowers("repeat", "tile")
def _repeat(x: Node, repeats: Sequence[Dim], *, shape: Shape) -> Node:
    times = [1] * (len(shape) - len(repeats)) + list(repeats)
    x = b.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    for axis, count in enumerate(times):
        x = repeated(x, axis, count, whole=True)
    return x


def repeated(x: Node, axis: int, count: Dim, *, whole: bool) -> Node:
    """Repeats an axis as a whole, or else each of its values."""
    size = x.shape[axis]
    if size == 1 or count == 1:
        return b.expand(x, b.replaced(x.shape, axis, size * count))
    before, after = ((1, size), (count, size)) if whole else ((size, 1), (size, count))
    spread = b.reshape(x, b.replaced(x.shape, axis, *before))
    spread = b.expand(spread, b.replaced(x.shape, axis, *after))
    return b.reshape(spread, b.replaced(x.shape, axis, size * count))


@lowers("repeat_interleave.self_int")
def _repeat_interleave(x: Node, repeats: Dim, dim: int | None = None, **_: Any) -> Node:
    flat = x if dim is not None else b.reshape(x, (b.count(x.shape),))
    return repeated(flat, dim or 0, repeats, whole=False)


@lowers("flip")
def flip(x: Node, dims: Sequence[int]) -> Node:
    for dim in dims:
        x = b.index_select(x, dim, b.sub(x.shape[dim] - 1, b.arange(x.shape[dim])))
    return x


@lowers("roll")
def _roll(x: Node, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Node:
    if not dims:
        return b.reshape(_roll(b.reshape(x, (b.count(x.shape),)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if is_open(size) or is_open(shift):
            x = b.index_select(x, dim, b.apply("mod", b.sub(b.arange(size), shift), size))
        else:
            cut = -shift % size
            x = b.concat([b.narrow(x, dim, cut, size - cut), b.narrow(x, dim, 0, cut)], dim)
    return x


@lowers("constant_pad_nd")
def _constant_pad(x: Node, widths: Sequence[Dim], value: float = 0) -> Node:
    return _pad(x, widths, "constant", value)


@lowers("pad")
def _pad(x: Node, widths: Sequence[Dim], mode: str = "constant", value: Any = None) -> Node:
    """A negative width cuts."""
    for place, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis, size = -1 - place, x.shape[-1 - place]
        if mode == "constant":
            x = b.pad(x, axis, b.most(before, 0), b.most(after, 0), value or 0)
            x = b.narrow(x, axis, b.most(-before, 0), before + size + after)
        elif before != 0 or after != 0:
            places = b.sub(b.arange(before + size + after), before)
            x = b.index_select(x, axis, _brought_inside(places, size, mode))
    return x


def _brought_inside(places: Node, size: Dim, mode: str) -> Node:
    if mode == "replicate":
        return b.apply("clamp", places, 0, size - 1)
    if mode == "circular":
        return b.apply("mod", places, size)
    return b.sub(size - 1, b.apply("abs", b.sub(size - 1, b.apply("abs", places))))


@lowers("slice_scatter")
def _slice_scatter(
    x: Node, source: Node, dim: int = 0, start: Dim = None, end: Dim = None, step: int = 1
) -> Node:
    size, count = x.shape[dim], source.shape[dim]
    first = _bound(start, size, 0)
    if step == 1:
        after = b.narrow(x, dim, first + count, size - first - count)
        return b.concat([b.narrow(x, dim, 0, first), b.cast(source, x.dtype), after], dim)
    offsets = b.sub(b.arange(size), first)
    nearest = b.apply("clamp", b.apply("floor_div", offsets, step), 0, count - 1)
    is_written = b.along(b.apply("eq", b.mul(nearest, step), offsets), dim, x.rank)
    return b.where(is_written, b.index_select(source, dim, nearest), x)


@lowers("select_scatter")
def _select_scatter(x: Node, source: Node, dim: int, index: Dim) -> Node:
    return _slice_scatter(x, b.unsqueeze(source, dim), dim, index)


def _diagonal_offsets(x: Node) -> Node:
    return b.sub(b.arange(x.shape[-1]), b.along(b.arange(x.shape[-2]), 0, 2))


@lowers("triu")
def _triu(x: Node, diagonal: Dim = 0) -> Node:
    return b.where(b.apply("ge", _diagonal_offsets(x), diagonal), x, 0)


@lowers("tril")
def _tril(x: Node, diagonal: Dim = 0) -> Node:
    return b.where(b.apply("le", _diagonal_offsets(x), diagonal), x, 0)


@lowers("diagonal", "diagonal_copy")
def _diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1, *, shape: Shape) -> Node:
    pair = [dim1 % x.rank, dim2 % x.rank]
    x = b.permute(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    flat = b.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
    first = offset if offset >= 0 else -offset * x.shape[-1]
    return b.index_select(flat, -1, b.add(b.mul(b.arange(shape[-1]), x.shape[-1] + 1), first))


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(x: Node, p: float, train: bool | None) -> Node:
    if p and train is not False:
        raise CannotLowerError("it is in training mode: call module.eval() first")
    return x


@lowers("native_dropout")
def _native_dropout(x: Node, p: float, train: bool | None) -> list[Node]:
    return [_dropout(x, p, train), b.full(x.shape, True, "bool")]
