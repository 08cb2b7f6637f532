"""Complex values, as pairs of real ones. There is enough here for rotary embeddings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ballast.torch import _build as b
from ballast.torch._build import add, apply, mul, sub
from ballast.torch._graph import CannotLowerError, Node
from ballast.torch._table import lowers

# These move values about, so they work on each part by itself.
_MOVES = {
    *("view", "reshape", "_unsafe_view", "flatten", "unsqueeze", "squeeze", "expand", "permute"),
    *("transpose", "slice", "select", "index", "index_select", "clone", "contiguous", "alias"),
}


class Complex(NamedTuple):
    real: Node
    imaginary: Node


@lowers("view_as_complex")
def _from_pairs(x: Node) -> Complex:
    return Complex(b.select(x, -1, 0), b.select(x, -1, 1))


@lowers("polar")
def _polar(radius: Node, angle: Node) -> Complex:
    return Complex(mul(radius, apply("cos", angle)), mul(radius, apply("sin", angle)))


lowers("complex")(Complex)


def _product(x: Any, y: Any) -> Complex:
    if not isinstance(x, Complex):
        x, y = y, x
    if not isinstance(y, Complex):
        return Complex(mul(x.real, y), mul(x.imaginary, y))
    real = sub(mul(x.real, y.real), mul(x.imaginary, y.imaginary))
    return Complex(real, add(mul(x.real, y.imaginary), mul(x.imaginary, y.real)))


_OWN_RULES: dict[str, Callable[..., Any]] = {
    "mul": _product,
    "real": lambda x: x.real,
    "imag": lambda x: x.imaginary,
    "view_as_real": lambda x: b.concat([b.unsqueeze(part, -1) for part in x], -1),
}


def lower_complex(name: str, args: tuple[Any, ...], real_rule: Callable[..., Node]) -> Any:
    """An op with a complex operand. `real_rule` lowers the same op for other `args`."""
    if name in _OWN_RULES:
        return _OWN_RULES[name](*args)
    if name in _MOVES or name in ("to", "_to_copy"):
        return Complex(*(real_rule(part, *args[1:]) for part in args[0]))
    raise CannotLowerError("it has complex operands")
