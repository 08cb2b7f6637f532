"""Rules for elementwise functions and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ballast.torch import _build as b
from ballast.torch._build import add, apply, div, mul, sub, where
from ballast.torch._graph import CannotLowerError, Node, Shape, fixed
from ballast.torch._table import lowers

_MOST_SORTED = 1024

_DIRECT = {
    **{name: name for name in ("neg", "abs", "sign", "exp", "expm1", "log", "log1p", "sqrt")},
    **{name: name for name in ("rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "silu", "mul")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{f"__{name}__": name for name in ("and", "or", "xor")},
    "maximum": "max",
    "max.other": "max",
    "clamp_min": "max",
    "minimum": "min",
    "min.other": "min",
    "clamp_max": "min",
    "floor_divide": "floor_div",
    "remainder": "mod",
    "true_divide": "div",
    "multiply": "mul",
    "logical_not": "not",
    "sgn": "sign",
    "where.self": "where",
    "where.Scalar": "where",
    "where.ScalarSelf": "where",
    "where.ScalarOther": "where",
}
_COMPOSED: dict[str, Callable[..., Node]] = {
    "add": lambda x, y, alpha=1: add(x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: sub(x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: sub(y, _scaled(x, alpha)),
    "addcmul": lambda x, y, z, value=1: add(x, mul(mul(y, z), value)),
    "addcdiv": lambda x, y, z, value=1: add(x, mul(div(y, z), value)),
    "lerp": lambda x, y, weight: add(x, mul(sub(y, x), weight)),
    "square": lambda x: mul(x, x),
    "reciprocal": lambda x: div(1, x),
    "relu": lambda x: apply("relu", x) if x.dtype == "f32" else apply("max", x, 0),
    "relu6": lambda x: apply("clamp", x, 0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: apply("clamp", x, min_val, max_val),
    "hardsigmoid": lambda x: div(apply("clamp", add(x, 3), 0, 6), 6),
    "hardswish": lambda x: div(mul(x, apply("clamp", add(x, 3), 0, 6)), 6),
    "leaky_relu": lambda x, negative_slope=0.01: _by_sign(x, x, mul(x, negative_slope)),
    "gelu": lambda x, approximate="none": apply("gelu" + "_tanh" * (approximate == "tanh"), x),
    "mish": lambda x: mul(x, apply("tanh", apply("softplus", x))),
    "log_sigmoid": lambda x: apply("neg", apply("softplus", apply("neg", x))),
    "log2": lambda x: div(apply("log", x), math.log(2)),
    "log10": lambda x: div(apply("log", x), math.log(10)),
    "exp2": lambda x: apply("pow", 2, x),
    "tan": lambda x: div(apply("sin", x), apply("cos", x)),
    "sinh": lambda x: div(sub(apply("expm1", x), apply("expm1", apply("neg", x))), 2),
    "cosh": lambda x: div(add(apply("exp", x), apply("exp", apply("neg", x))), 2),
    "atanh": lambda x: div(sub(apply("log1p", x), apply("log1p", apply("neg", x))), 2),
    "erfc": lambda x: sub(1, apply("erf", x)),
    "floor": lambda x: _rounded("floor", x),
    "ceil": lambda x: _rounded("ceil", x),
    "round.default": lambda x: _rounded("round", x),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "isfinite": lambda x: apply("lt", apply("abs", x), math.inf),
    "bitwise_not": lambda x: apply("not", x) if x.dtype == "bool" else sub(-1, x),
    "logical_and": lambda x, y: apply("and", b.cast(x, "bool"), b.cast(y, "bool")),
    "logical_or": lambda x, y: apply("or", b.cast(x, "bool"), b.cast(y, "bool")),
    "logical_xor": lambda x, y: apply("xor", b.cast(x, "bool"), b.cast(y, "bool")),
    "__lshift__": lambda x, count: mul(x, _two_to(count)),
    "__rshift__": lambda x, count: apply("floor_div", x, _two_to(count)),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fmax": lambda x, y: where(apply("or", apply("gt", x, y), apply("ne", y, y)), x, y),
    "fmin": lambda x, y: where(apply("or", apply("lt", x, y), apply("ne", y, y)), x, y),
    "fmod": lambda x, y: mul(apply("sign", x), apply("mod", apply("abs", x), apply("abs", y))),
}
for _name, _function in _DIRECT.items():
    lowers(_name)(functools.partial(apply, _function))
for _name, _rule in _COMPOSED.items():
    lowers(_name)(_rule)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else mul(x, factor)


def _two_to(count: Any) -> Any:
    return 2**count if isinstance(count, int) else power(2, count)


def _by_sign(x: Node, positive: Any, otherwise: Any) -> Node:
    return where(apply("gt", x, 0), positive, otherwise)


def _rounded(function: str, x: Node) -> Node:
    return apply(function, x) if x.dtype == "f32" else x


@lowers("trunc")
def _trunc(x: Node) -> Node:
    return _by_sign(x, _rounded("floor", x), _rounded("ceil", x))


@lowers("div", "divide")
def _div(x: Any, y: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return div(x, y)
    if rounding_mode == "floor":
        return apply("floor_div", x, y)
    if b.widest([x, y]) == "f32":
        return _trunc(div(x, y))
    magnitude = apply("floor_div", apply("abs", x), apply("abs", y))
    return mul(magnitude, mul(apply("sign", x), apply("sign", y)))


@lowers("pow")
def power(x: Any, exponent: Any) -> Node:
    """Small powers are products, which keeps integers exact and gives patterns one spelling."""
    known = b.uniform(exponent) if not isinstance(exponent, Node) or not exponent.rank else None
    if isinstance(x, Node) and known in (1, 2, 3, 4):
        return functools.reduce(mul, [x] * int(known))
    if known in (0.5, -0.5):
        return apply("sqrt" if known > 0 else "rsqrt", x)
    if b.widest([x, exponent]) != "f32":
        return _whole_power(b.as_node(x, "i64"), b.as_node(exponent, "i64"))
    return apply("pow", x, exponent)


def _whole_power(x: Node, exponent: Node) -> Node:
    """By squaring. Beyond 63, only the exponent's parity matters to a result that fits."""
    is_small = apply("and", apply("ge", exponent, 0), apply("lt", exponent, 64))
    bits = where(is_small, exponent, add(apply("mod", exponent, 2), 62))
    result, square = b.as_node(1), x
    for bit in range(6):
        result = where(apply("and", bits, 1 << bit), mul(result, square), result)
        square = mul(square, square)
    is_fraction = apply("and", apply("lt", exponent, 0), apply("ne", apply("abs", x), 1))
    return where(is_fraction, 0, result)


@lowers("clamp", "clip")
def _clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    if min is None or max is None:
        return apply("min", x, max) if min is None else apply("max", x, min)
    return apply("clamp", x, min, max)


@lowers("softplus")
def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = mul(x, beta)
    return where(apply("gt", scaled, threshold), x, div(apply("softplus", scaled), beta))


@lowers("elu")
def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return mul(_by_sign(x, x, mul(apply("expm1", mul(x, input_scale)), alpha)), scale)


@lowers("prelu")
def _prelu(x: Node, slopes: Node) -> Node:
    return _by_sign(x, x, mul(x, b.along(slopes, 1, x.rank) if x.rank > 1 else slopes))


@lowers("glu")
def _glu(x: Node, dim: int = -1) -> Node:
    half = x.shape[dim] // 2
    return mul(b.narrow(x, dim, 0, half), apply("sigmoid", b.narrow(x, dim, half, half)))


def _axes(x: Node, dim: int | Sequence[int] | None) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.rank)


def _reduction(*names: str) -> Callable[[Callable[[Node, Sequence[int]], Node]], Any]:
    """Registers a function that keeps the axes which it reduces."""

    def register(function: Callable[[Node, Sequence[int]], Node]) -> Any:
        @lowers(*names)
        def rule(
            x: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, shape: Shape
        ) -> Node:
            x = x if dtype is None else b.cast(x, b.dtype_of(dtype))
            return b.reshape(function(x, _axes(x, dim)), shape)

        return function

    return register


_reduction("sum")(functools.partial(b.reduce, "sum"))
_reduction("mean")(functools.partial(b.reduce, "mean"))
_reduction("amax", "max.default")(functools.partial(b.reduce, "max"))
_reduction("amin", "min.default")(functools.partial(b.reduce, "min"))
_reduction("any")(lambda x, axes: b.cast(b.reduce("sum", b.cast(x, "bool"), axes), "bool"))
_reduction("all")(lambda x, axes: apply("not", b.reduce("sum", apply("not", x), axes)))


@_reduction("logsumexp")
def _logsumexp(x: Node, axes: Sequence[int]) -> Node:
    peak = b.reduce("max", x, axes)
    peak = where(apply("eq", apply("abs", peak), math.inf), 0, peak)
    return add(apply("log", b.reduce("sum", apply("exp", sub(x, peak)), axes)), peak)


@_reduction("prod")
def _prod(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes if x.rank else ():
        while (size := fixed(x.shape[axis], "the axis of a product")) != 1:
            half = max((size + 1) // 2, 1)
            x = b.pad(x, axis, 0, 2 * half - size, 1)
            x = mul(b.narrow(x, axis, 0, half), b.narrow(x, axis, half, half))
    return x


def _variance(x: Node, axes: Sequence[int], correction: float) -> Node:
    centred = sub(x, b.reduce("mean", x, axes))
    if not correction:
        return b.reduce("mean", mul(centred, centred), axes)
    count = sub(b.count(x.shape[axis] for axis in axes), correction)
    return div(b.reduce("sum", mul(centred, centred), axes), apply("max", count, 0))


@lowers("var")
def _var(
    x: Node,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    shape: Shape,
) -> Node:
    if isinstance(dim, bool):  # The overload without axes.
        dim, unbiased = None, dim
    taken = int(unbiased) if correction is None else correction
    return b.reshape(_variance(x, _axes(x, dim), taken), shape)


@lowers("std")
def _std(*args: Any, shape: Shape, **options: Any) -> Node:
    return apply("sqrt", _var(*args, shape=shape, **options))


@lowers("var_mean")
def _var_mean(x: Node, *args: Any, shape: Sequence[Shape], **options: Any) -> list[Node]:
    dim = args[0] if args and not isinstance(args[0], bool) else None
    mean = b.reshape(b.reduce("mean", x, _axes(x, dim)), shape[1])
    return [_var(x, *args, shape=shape[0], **options), mean]


@lowers("linalg_vector_norm", "norm")
def _norm(
    x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, shape: Shape, **_: Any
) -> Node:
    axes, order = _axes(x, dim), 2 if ord is None else ord
    if order == 0:
        norm = b.reduce("sum", apply("ne", x, 0), axes)
    elif math.isinf(order):
        norm = b.reduce("max" if order > 0 else "min", apply("abs", x), axes)
    else:
        norm = power(
            b.reduce("sum", power(x if order == 2 else apply("abs", x), order), axes), 1 / order
        )
    return b.reshape(norm, shape)


@lowers("cdist", "_cdist_forward")
def _cdist(x: Node, y: Node, p: float = 2, compute_mode: Any = None, *, shape: Shape) -> Node:
    return _norm(sub(b.unsqueeze(x, -2), b.unsqueeze(y, -3)), p, -1, shape=shape)


@lowers("cumsum")
def _cumsum(x: Node, dim: int, dtype: Any = None) -> Node:
    x = x if dtype is None else b.cast(x, b.dtype_of(dtype))
    return b.cumsum(x, dim) if x.rank else x


@lowers("cumprod")
def _cumprod(x: Node, dim: int, dtype: Any = None) -> Node:
    """Each round doubles the run of values that a place has multiplied."""
    x = x if dtype is None else b.cast(x, b.dtype_of(dtype))
    x = x if x.dtype == "f32" else b.cast(x, "i64")
    size = fixed(x.shape[dim], "the axis of a product") if x.rank else 1
    for reach in (2**n for n in range(max(size - 1, 0).bit_length())):
        x = mul(x, b.pad(b.narrow(x, dim, 0, size - reach), dim, reach, 0, 1))
    return x


def _place_of(kind: str, x: Node, dim: int | None) -> Node:
    """The index of the first largest or smallest."""
    x = b.move(x, dim, -1) if dim is not None and x.rank else b.reshape(x, (b.count(x.shape),))
    if x.dtype != "f32":  # F32 would make ties of large integers.
        x = b.cast(apply("eq", x, b.reduce(kind, b.cast(x, "i64"), [-1])), "f32")
    elif kind == "min":
        x = apply("neg", x)
    return Node("argmax", (x,), x.shape[:-1], "i32")


def _arg_extreme(
    kind: str, x: Node, dim: int | None = None, keepdim: bool = False, *, shape: Shape
) -> Node:
    return b.reshape(_place_of(kind, x, dim), shape)


def _extreme(
    kind: str, x: Node, dim: int, keepdim: bool = False, *, shape: Sequence[Shape]
) -> list[Node]:
    return [b.reshape(y, shape[0]) for y in (b.reduce(kind, x, [dim]), _place_of(kind, x, dim))]


for _kind in ("max", "min"):
    lowers(f"arg{_kind}")(functools.partial(_arg_extreme, _kind))
    lowers(f"{_kind}.dim")(functools.partial(_extreme, _kind))


@lowers("topk")
def _topk(x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    if x.dtype != "f32" or fixed(k, "the number of sorted values") > _MOST_SORTED:
        raise CannotLowerError(f"only floats are sorted, and {_MOST_SORTED} at most")
    rows = b.move(x, dim, -1)
    keys = rows
    if not largest:  # NaN comes last in this order.
        keys = where(apply("ne", rows, rows), -math.inf, apply("neg", rows))
    places = Node("top_k", (keys,), (*rows.shape[:-1], k), "i32")
    return [b.move(y, -1, dim) for y in (b.take_along(rows, -1, places), places)]


@lowers("sort")
def _sort(x: Node, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Node]:
    return _topk(x, x.shape[dim], dim, descending)


@lowers("kthvalue")
def _kth_smallest(
    x: Node, k: int, dim: int = -1, keepdim: bool = False, *, shape: Sequence[Shape]
) -> list[Node]:
    return [b.reshape(b.select(y, dim, k - 1), shape[0]) for y in _topk(x, k, dim, largest=False)]


@lowers("median.dim")
def _median(x: Node, dim: int, keepdim: bool = False, *, shape: Sequence[Shape]) -> list[Node]:
    """The lower of two in the middle, or else the first NaN."""
    middle = _kth_smallest(x, (x.shape[dim] + 1) // 2, dim, shape=shape)
    has_nan, place = _extreme("max", b.cast(apply("ne", x, x), "f32"), dim, shape=shape)
    return [where(has_nan, *pair) for pair in zip((math.nan, place), middle, strict=True)]


@lowers("searchsorted.Tensor")
def _searchsorted(
    bounds: Node, x: Node, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Node:
    """It counts the bounds that come first, in whatever order they are."""
    bounds = bounds if bounds.rank == 1 else b.unsqueeze(bounds, -2)
    is_later = apply("gt" if right or side == "right" else "ge", bounds, b.unsqueeze(x, -1))
    return b.select(b.reduce("sum", apply("not", is_later), [-1]), -1, 0)


lowers("bucketize.Tensor")(lambda x, bounds, **options: _searchsorted(bounds, x, **options))
