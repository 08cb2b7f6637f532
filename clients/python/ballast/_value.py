"""A value in a program, and its operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ballast._errors import Error, invalid
from ballast._op import Operand
from ballast._shapes import Extent, Shape, Size

if TYPE_CHECKING:
    from ballast._program import Program

_Index: TypeAlias = "Extent | slice | EllipsisType | Value | None"


class _Reduce(Protocol):
    def __call__(
        self, axis: int | Sequence[int] | None = None, keepdims: bool = False
    ) -> Value: ...


def _unary(function: str) -> Callable[[Value], Value]:
    return lambda x: x._program.elementwise(function, x)


def _binary(function: str) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a._program.elementwise(function, a, b)


def _reflected(function: str) -> Callable[[Value, Operand], Value]:
    return lambda b, a: b._program.elementwise(function, a, b)


def _reduction(kind: str) -> _Reduce:
    def method(x: Value, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
        return x._program.reduce(kind, x, axis, keepdims=keepdims)

    return method  # type: ignore[return-value]


def _listed(items: tuple[Any, ...]) -> Any:
    """Both f(1, 2) and f((1, 2)) are usual."""
    return items[0] if len(items) == 1 and isinstance(items[0], Sequence) else items


class Value:
    """An input or a result in a `Program`. Its operators and methods add ops to that program."""

    __array_ufunc__ = None  # NumPy's operators then defer to ours.
    __iter__ = None  # Or Python would iterate by indexing.

    def __init__(self, program: Program, name: str) -> None:
        self._program = program
        self._name = name

    def __repr__(self) -> str:
        return f"<ballast.Value {self._name}>"

    def __bool__(self) -> bool:
        raise TypeError("a value is neither true nor false until its program runs: use where()")

    @property
    def shape(self) -> Shape:
        """Each dimension is a number, `TOKENS`, `SEQUENCES`, a `Size`, or None if not known yet."""
        return self._program._shape_of(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _binary("floor_div"), _reflected("floor_div")
    __mod__, __rmod__ = _binary("mod"), _reflected("mod")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __xor__, __rxor__ = _binary("xor"), _reflected("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__ = _unary("neg")
    __abs__ = abs = _unary("abs")
    sign, floor, ceil, round = _unary("sign"), _unary("floor"), _unary("ceil"), _unary("round")
    exp, expm1, log, log1p = _unary("exp"), _unary("expm1"), _unary("log"), _unary("log1p")
    sqrt, rsqrt = _unary("sqrt"), _unary("rsqrt")
    sin, cos, tanh, erf = _unary("sin"), _unary("cos"), _unary("tanh"), _unary("erf")
    sigmoid, softplus, relu = _unary("sigmoid"), _unary("softplus"), _unary("relu")
    silu, gelu, gelu_tanh = _unary("silu"), _unary("gelu"), _unary("gelu_tanh")
    sum, mean, max, min = (
        _reduction("sum"),
        _reduction("mean"),
        _reduction("max"),
        _reduction("min"),
    )

    def __invert__(self) -> Value:
        return self ^ -1

    def __matmul__(self, other: Operand) -> Value:
        return self._program.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Value:
        return self._program.matmul(other, self)

    def astype(self, dtype: str) -> Value:
        return self._program.elementwise("cast", self, dtype=dtype)

    def clamp(self, low: Operand = None, high: Operand = None) -> Value:
        if low is None or high is None:
            bound = ("min", high) if low is None else ("max", low)
            return self._program.elementwise(bound[0], self, bound[1])
        return self._program.elementwise("clamp", self, low, high)

    def cumsum(self, axis: int = -1) -> Value:
        return self._program.cumsum(self, axis)

    def reshape(self, *shape: Extent | Sequence[Extent]) -> Value:
        return self._program.reshape(self, _listed(shape))

    def expand(self, *shape: Extent | Sequence[Extent]) -> Value:
        return self._program.expand(self, _listed(shape))

    def permute(self, *axes: int | Sequence[int]) -> Value:
        return self._program.permute(self, _listed(axes))

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        return self._program.transpose(self, first, second)

    @property
    def T(self) -> Value:
        """With its axes reversed."""
        return self.permute(*reversed(range(self.ndim)))

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> Value:
        """Numbers, slices, None and one ellipsis, as in NumPy; or slices and one value."""
        items = list(index) if isinstance(index, tuple) else [index]
        ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
        values = sum(isinstance(item, Value) for item in items)
        numbers = sum(isinstance(item, int | Size) for item in items)
        if len(ellipses) > 1 or (values > 0 and values + numbers > 1):
            raise invalid("a value takes one ... at most, and one value only among slices")
        split = ellipses[0] if ellipses else len(items)

        # Inwards from each end, the innermost first, so that no item moves another's axis.
        result = self
        for place in reversed(range(split)):
            axis = sum(item is not None for item in items[:place])
            result = result._index(items[place], axis)
        for place in range(split + 1, len(items)):
            axis = -1 - sum(item is not None for item in items[place + 1 :])
            result = result._index(items[place], axis)
        return result

    def _index(self, item: _Index, axis: int) -> Value:
        p = self._program
        if item is None:
            return p.unsqueeze(self, axis)
        if isinstance(item, Value):
            return p.index_select(self, item, axis=axis)
        if isinstance(item, slice):
            if item == slice(None):
                return self
            return p.slice(self, *self._within(item, axis), item.step, axis=axis)
        if isinstance(item, int | Size) and not isinstance(item, bool):
            return p.select(self, item, axis=axis)
        raise invalid(f"a value cannot be indexed by {item!r}")

    def _within(self, bounds: slice, axis: int) -> tuple[Extent, Extent | None]:
        """NumPy cuts a slice down to its axis. That takes a size that is known here."""
        start, stop = bounds.start or 0, bounds.stop
        with contextlib.suppress(Error, IndexError):
            size = self.shape[axis]
            if isinstance(size, int) and size >= 0 and Size not in (type(start), type(stop)):
                start, stop, _ = slice(start, stop).indices(size)
                return start, max(start, stop)
        return start, stop
