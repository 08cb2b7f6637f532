"""Rules for convolutions, pools and resizing. Their spatial axes are a value's last."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ballast.torch import _build as b
from ballast.torch._aten_views import flip, repeated
from ballast.torch._build import add, apply, div, mul, sub, where
from ballast.torch._graph import Dim, Node, Shape, is_open
from ballast.torch._table import lowers

_CUBIC_SHARPNESS = -0.75


def _each(setting: int | Sequence[int], count: int) -> list[int]:
    listed = [setting] if isinstance(setting, int) else list(setting)
    return listed * count if len(listed) == 1 else listed


@lowers("conv1d", "conv2d", "conv3d")
def _convolution(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    shape: Shape,
) -> Node:
    count = weight.rank - 2
    stride, dilation = _each(stride, count), _each(dilation, count)
    if padding == "same":
        for axis in range(-count, 0):
            missing = dilation[axis] * (weight.shape[axis] - 1)
            x = b.pad(x, axis, missing // 2, missing - missing // 2)
    padding = _each(0 if isinstance(padding, str) else padding, count)
    x = x if x.rank == weight.rank else b.unsqueeze(x, 0)
    result = (x.shape[0], *shape[-count - 1 :])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if count == 3:
        return b.reshape(_by_slabs(x, weight, bias, result, options), shape)
    return b.reshape(Node("convolution", (x, weight, bias), result, "f32", options), shape)


def _by_slabs(x: Node, weight: Node, bias: Any, shape: Shape, options: dict[str, Any]) -> Node:
    """A 3-D convolution as a 2-D one, whose channels hold the depths that a window covers."""
    (stride, *strides), (padding, *paddings), (dilation, *dilations), groups = options.values()
    batch, outputs, depth, *area = shape
    slabs = _windows(x, 2, depth, weight.shape[2], stride, padding, dilation, 0)
    slabs = b.permute(slabs, [0, 2, 1, 5, 3, 4])
    slabs = b.reshape(slabs, (batch * depth, x.shape[1] * weight.shape[2], *x.shape[3:]))
    flat = b.reshape(weight, (outputs, weight.shape[1] * weight.shape[2], *weight.shape[3:]))
    result = (batch * depth, outputs, *area)
    y = _convolution(slabs, flat, bias, strides, paddings, dilations, groups, shape=result)
    return b.move(b.reshape(y, (batch, depth, outputs, *area)), 1, 2)


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _transposed_convolution(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    shape: Shape,
) -> Node:
    """A plain one, by the flipped kernel, of x with zeros between its values."""
    inputs, outputs, *kernel = weight.shape
    stride, padding, dilation = (_each(each, len(kernel)) for each in (stride, padding, dilation))
    for axis in range(-len(kernel), 0):
        spread = b.pad(b.unsqueeze(x, axis), axis, 0, stride[axis] - 1)
        x = b.reshape(spread, b.replaced(x.shape, axis, x.shape[axis] * stride[axis]))
        reach = dilation[axis] * (kernel[axis] - 1)
        x = b.pad(x, axis, reach, reach + dilation[axis])
        x = b.narrow(x, axis, padding[axis], shape[axis] + reach)
    grouped = b.move(b.reshape(weight, (groups, inputs // groups, outputs, *kernel)), 1, 2)
    weight = b.reshape(grouped, (groups * outputs, inputs // groups, *kernel))
    weight = flip(weight, range(2, weight.rank))
    return _convolution(x, weight, bias, 1, 0, dilation, groups, shape=shape)


@lowers("convolution")
def _any_convolution(x: Node, weight: Node, bias: Any, *settings: Any, shape: Shape) -> Node:
    stride, padding, dilation, is_transposed, extra, groups = settings
    if is_transposed:
        return _transposed_convolution(
            x, weight, bias, stride, padding, extra, groups, dilation, shape=shape
        )
    return _convolution(x, weight, bias, stride, padding, dilation, groups, shape=shape)


def _windows(
    x: Node, axis: int, count: Dim, size: Dim, stride: int, padding: int, dilation: int, fill: float
) -> Node:
    """`count` windows along `axis`, with a new last axis within each."""
    axis %= x.rank
    reach = dilation * (size - 1) + 1
    needed = (count - 1) * stride + reach
    x = b.pad(x, axis, padding, b.most(needed - padding - x.shape[axis], 0), fill)
    windows = b.narrow(b.unfold(x, axis, reach, stride), axis, 0, count)
    return b.narrow(windows, -1, 0, size, dilation)


def _over_windows(kind: str, windows: Node) -> Node:
    return b.select(b.reduce(kind, windows, [-1]), -1, 0)


def _max_pool(
    count: int,
    x: Node,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    shape: Shape,
) -> Node:
    settings = [
        _each(each, count) for each in (kernel_size, stride or kernel_size, padding, dilation)
    ]
    for axis in range(-count, 0):
        size, step, margin, spacing = (each[axis] for each in settings)
        windows = _windows(
            b.cast(x, "f32"), axis, shape[axis], size, step, margin, spacing, -math.inf
        )
        x = _over_windows("max", windows)
    return x


def _average_pool(
    count: int,
    x: Node,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    shape: Shape,
) -> Node:
    settings = [_each(each, count) for each in (kernel_size, stride or kernel_size, padding)]
    for axis in range(-count, 0):
        size, step, margin = (each[axis] for each in settings)
        low, high = (-margin, x.shape[axis] + margin) if count_include_pad else (0, x.shape[axis])
        x = _over_windows("sum", _windows(x, axis, shape[axis], size, step, margin, 1, 0))
        if divisor_override is None:
            starts = sub(mul(b.arange(shape[axis]), step), margin)
            covered = sub(apply("min", add(starts, size), high), apply("max", starts, low))
            x = div(x, b.along(covered, axis, x.rank))
    return div(x, divisor_override or 1)


def _adaptive_pool(kind: str, count: int, x: Node, _: Any, *, shape: Shape) -> Node:
    for axis in range(x.rank - count, x.rank):
        size, parts = x.shape[axis], shape[axis]
        if parts == 1:
            x = b.reduce(kind, x, [axis])
            continue
        places = b.along(b.arange(parts), 0, 2)
        starts = apply("floor_div", mul(places, size), parts)
        ends = apply("floor_div", add(mul(add(places, 1), size), parts - 1), parts)
        taken = add(starts, b.arange((size + parts - 1) // parts + 1))
        windows = b.index_select(x, axis, apply("min", taken, sub(ends, 1)))
        if kind == "mean":
            shares = div(apply("lt", taken, ends), sub(ends, starts))
            shares = b.reshape(shares, (*shares.shape, *[1] * (x.rank - 1 - axis)))
            windows = where(shares, mul(windows, shares), 0)
        x = b.select(b.reduce("sum" if kind == "mean" else kind, windows, [axis + 1]), axis + 1, 0)
    return x


def _without_indices(pool: Any, *args: Any, shape: Sequence[Shape]) -> list[Node]:
    return [pool(*args, shape=shape[0])]


def _source_places(
    size: Dim, count: Dim, factor: float | None, *, aligned: bool, offset: float
) -> Node:
    """Where in the source each place of a resized axis lies."""
    places = b.cast(b.arange(count), "f32")
    if aligned:
        return mul(places, div(size - 1, b.most(count - 1, 1)))
    return sub(mul(add(places, offset), 1 / factor if factor else div(size, count)), offset)


def _at(x: Node, axis: int, places: Node) -> Node:
    inside = apply("clamp", b.cast(places, "i64"), 0, x.shape[axis] - 1)
    return b.index_select(x, axis, inside)


def _nearest(offset: float, x: Node, _: Any, factors: Any, *, shape: Shape) -> Node:
    for axis, factor in enumerate(factors or [None] * (x.rank - 2), 2):
        size, count = x.shape[axis], shape[axis]
        times = factor if is_open(size) or is_open(count) else factor or count / size
        if times and times == int(times):
            x = repeated(x, axis, int(times), whole=False)
        else:
            places = add(b.cast(b.arange(count), "f32"), offset)
            x = _at(x, axis, mul(places, 1 / factor if factor else div(size, count)))
    return x


def _linear_share(distance: Node) -> Node:
    return sub(1, distance)


def _cubic_share(distance: Node) -> Node:
    a, square = _CUBIC_SHARPNESS, mul(distance, distance)
    near = add(mul(sub(mul(distance, a + 2), a + 3), square), 1)
    far = mul(add(mul(sub(distance, 5), square), sub(mul(distance, 8), 4)), a)
    return where(apply("le", distance, 1), near, far)


def _interpolate(
    share: Any, taps: range, x: Node, _: Any, aligned: bool, factors: Any, *, shape: Shape
) -> Node:
    for axis, factor in enumerate(factors or [None] * (x.rank - 2), 2):
        places = _source_places(x.shape[axis], shape[axis], factor, aligned=aligned, offset=0.5)
        neighbours = [add(apply("floor", places), tap) for tap in taps]
        terms = [
            mul(_at(x, axis, each), b.along(share(apply("abs", sub(places, each))), axis, x.rank))
            for each in neighbours
        ]
        x = functools.reduce(add, terms)
    return x


for _count, _name in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
    _max = functools.partial(_max_pool, _count)
    _adaptive_max = functools.partial(_adaptive_pool, "max", _count)
    _adaptive_mean = functools.partial(_adaptive_pool, "mean", _count)
    lowers(f"max_pool{_count}d")(_max)
    lowers(f"max_pool{_count}d_with_indices")(functools.partial(_without_indices, _max))
    lowers(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    lowers(f"adaptive_max_pool{_count}d")(functools.partial(_without_indices, _adaptive_max))
    lowers(f"adaptive_avg_pool{_count}d", f"_adaptive_avg_pool{_count}d")(_adaptive_mean)
    lowers(f"upsample_nearest{_count}d.vec")(functools.partial(_nearest, 0.0))
    lowers(f"_upsample_nearest_exact{_count}d.vec")(functools.partial(_nearest, 0.5))
    lowers(f"upsample_{_name}.vec")(functools.partial(_interpolate, _linear_share, range(2)))
lowers("upsample_bicubic2d.vec")(functools.partial(_interpolate, _cubic_share, range(-1, 3)))


@lowers("im2col")
def _im2col(
    x: Node, kernel: Any, dilation: Any, padding: Any, stride: Any, *, shape: Shape
) -> Node:
    for place, axis in enumerate(range(x.rank - 2, x.rank)):
        size, spacing, margin, step = (each[place] for each in (kernel, dilation, padding, stride))
        count = (x.shape[axis] + 2 * margin - spacing * (size - 1) - 1) // step + 1
        x = _windows(x, axis, count, size, step, margin, spacing, 0)
    return b.reshape(b.permute(x, [*range(x.rank - 4), -2, -1, -4, -3]), shape)
