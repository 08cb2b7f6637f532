"""Rules for the inverses of the circular and hyperbolic functions, which programs do not have."""

from __future__ import annotations

import math
from typing import Any

from ballast.torch import _build as b
from ballast.torch._build import add, apply, div, mul, sub, where
from ballast.torch._graph import Node
from ballast.torch._table import lowers

_HALVINGS = 2  # They bring a slope of 1 below 0.2, where the terms below reach F32's precision.
_TERMS = (1 / 9, -1 / 7, 1 / 5, -1 / 3, 1)
_LARGE = 2.0**12  # From here on, 1 is lost beside a square.


def _angle_of(slope: Node) -> Node:
    """For a slope from 0 to 1."""
    for _ in range(_HALVINGS):
        slope = div(slope, add(apply("sqrt", add(mul(slope, slope), 1)), 1))
    square, series = mul(slope, slope), b.as_node(_TERMS[0])
    for term in _TERMS[1:]:
        series = add(mul(series, square), term)
    return mul(mul(series, slope), 2**_HALVINGS)


def _is_negative(x: Node) -> Node:
    """-0.0 is too."""
    return apply("lt", add(x, div(1, x)), 0)


def _with_sign_of(x: Node, magnitude: Node) -> Node:
    return where(_is_negative(x), apply("neg", magnitude), magnitude)


lowers("signbit")(_is_negative)
lowers("copysign")(lambda x, y: _with_sign_of(b.as_node(y), apply("abs", b.cast(x, "f32"))))


@lowers("atan2", "arctan2")
def _atan2(y: Any, x: Any) -> Node:
    y, x = b.as_node(y, "f32"), b.as_node(x, "f32")
    rise, run = apply("abs", y), apply("abs", x)
    is_steep = apply("gt", rise, run)
    slope = where(is_steep, div(run, rise), div(rise, run))
    angle = _angle_of(where(apply("eq", rise, run), apply("sign", rise), slope))
    angle = where(is_steep, sub(math.pi / 2, angle), angle)
    return _with_sign_of(y, where(_is_negative(x), sub(math.pi, angle), angle))


def _other_leg(x: Node) -> Node:
    return apply("sqrt", mul(sub(1, x), add(x, 1)))


lowers("atan")(lambda x: _atan2(x, 1.0))
lowers("asin")(lambda x: _atan2(x, _other_leg(x)))
lowers("acos")(lambda x: _atan2(_other_leg(x), x))


def _unless_large(x: Node, excess: Node) -> Node:
    """log(1 + excess), which is log(2x) for a large x."""
    return where(apply("gt", x, _LARGE), add(apply("log", x), math.log(2)), apply("log1p", excess))


@lowers("asinh")
def _asinh(x: Node) -> Node:
    x = b.cast(x, "f32")
    size, square = apply("abs", x), mul(x, x)
    excess = add(size, div(square, add(apply("sqrt", add(square, 1)), 1)))
    return _with_sign_of(x, _unless_large(size, excess))


@lowers("acosh")
def _acosh(x: Node) -> Node:
    return _unless_large(x, add(sub(x, 1), mul(apply("sqrt", sub(x, 1)), apply("sqrt", add(x, 1)))))
