"""Shapes whose dimensions may be open, and the arithmetic that finds a result's.

Nothing here judges whether operands agree: the server does that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from ballast.v1 import program_pb2

TOKENS = -1
"""As an input's first dimension: the axis whose size each run chooses."""

SEQUENCES = -2
"""The axis with a row for each sequence: an input's first dimension, or what `pool` leaves."""

_FIRST_SIZE = -(2**62)  # On the wire, this plus i stands for the program's size i.


def _operator(function: str) -> Callable[[Size, Extent], Size]:
    return lambda a, b: a._with(function, a, b)


def _reflected(function: str) -> Callable[[Size, Extent], Size]:
    return lambda b, a: b._with(function, a, b)


class Size:
    """A number that each run chooses: an axis from `Program.axis`, or arithmetic on those.

    It serves as a dimension, as a bound of a slice, and as a number in `elementwise`.
    """

    def __init__(self, table: SizeTable, code: int, text: str) -> None:
        self._table = table
        self._code = code
        self._text = text

    def __repr__(self) -> str:
        return self._text

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _reflected("floor_div")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    min = _operator("min")
    max = _operator("max")

    def _with(self, function: str, a: Extent, b: Extent) -> Any:
        if not (isinstance(a, int | Size) and isinstance(b, int | Size)):
            return NotImplemented
        return self._table.arithmetic(function, a, b)


Extent: TypeAlias = "int | Size"
Dimension: TypeAlias = "int | Size | None"
"""A number, `TOKENS`, `SEQUENCES`, a `Size`, or None for any other that is not known yet."""
Shape: TypeAlias = "tuple[Dimension, ...]"
ShapeOf: TypeAlias = Callable[[Any], "Shape"]


class UnknownWeightError(LookupError):
    """A shape depends on that of a weight which nobody has described."""


class SizeTable:
    """The sizes of one program. Equal arithmetic gives the same `Size`."""

    def __init__(self) -> None:
        self.messages: list[program_pb2.Size] = []
        self._known: dict[tuple[str, int, int], Size] = {}

    def axis(self, name: str, example: int, least: int, most: int | None) -> Size:
        axis = program_pb2.Size.Axis(name=name, example=example, least=least, most=most)
        return self._add(program_pb2.Size(axis=axis), name)

    def arithmetic(self, function: str, a: Extent, b: Extent) -> Size:
        key = (function, on_wire(a), on_wire(b))
        if key not in self._known:
            name = f"ELEMENTWISE_FUNCTION_{function.upper()}"
            arithmetic = program_pb2.Size.Arithmetic(function=name, a=key[1], b=key[2])
            message = program_pb2.Size(arithmetic=arithmetic)
            self._known[key] = self._add(message, f"{function}({a}, {b})")
        return self._known[key]

    def _add(self, message: program_pb2.Size, text: str) -> Size:
        self.messages.append(message)
        return Size(self, _FIRST_SIZE + len(self.messages) - 1, text)


def on_wire(setting: Any) -> Any:
    """`setting`, with each `Size` in it as the number that stands for it."""
    if isinstance(setting, list | tuple):
        return [on_wire(item) for item in setting]
    return setting._code if isinstance(setting, Size) else setting


def _counts(*dimensions: Dimension) -> bool:
    """Whether arithmetic can be done on them all."""
    return all(isinstance(n, Size) or (n is not None and n >= 0) for n in dimensions)


def total(dimensions: Iterable[Any]) -> Dimension:
    first, *rest = dimensions
    return sum(rest, first) if _counts(first, *rest) or not rest else None


def product(dimensions: Iterable[Any]) -> Dimension:
    first, *rest = [n for n in dimensions if n != 1] or [1]
    return math.prod(rest, start=first) if _counts(first, *rest) or not rest else None


def of_weight(of: ShapeOf, name: str) -> Shape:
    """For ops that take a weight of any rank as a matrix."""
    try:
        return of(name)
    except UnknownWeightError:
        return (None, None)


def replace(shape: Shape, axis: int, *dimensions: Dimension) -> Shape:
    place = range(len(shape))[axis]
    return (*shape[:place], *dimensions, *shape[place + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(_widest(column) for column in columns)


def _widest(dimensions: Shape) -> Dimension:
    if TOKENS in dimensions:  # A sequence's row goes to each of its tokens.
        return TOKENS
    return next((n for n in dimensions if n not in (1, None)), None if None in dimensions else 1)


def expanded(source: Shape, target: Sequence[Extent]) -> Shape:
    own = (1,) * (len(target) - len(source)) + source
    return tuple(n if had == 1 or _counts(n) else had for had, n in zip(own, target, strict=True))


def reshaped(source: Shape, target: Sequence[Extent]) -> Shape:
    if -1 not in target:
        return tuple(target)
    left, divisors = list(source), []
    for n in target:  # What both have cancels, so that open dimensions come through.
        if n != -1 and n in left:
            left.remove(n)
        elif n != -1:
            divisors.append(n)
    whole: Any = product(n for n in left if _counts(n))
    divisor: Any = product(divisors)
    inferred = whole if divisor == 1 else whole // divisor if divisor else None
    inferred = product([inferred, *(n for n in left if not _counts(n))])
    return tuple(inferred if n == -1 else n for n in target)


def sliced(size: Any, start: Any, stop: Any, step: int) -> Dimension:
    if (start, stop, step) == (0, None, 1):
        return size  # type: ignore[no-any-return]
    if not (_counts(size) or (stop is not None and _counts(start, stop))):
        return None
    first, end = (n if _counts(n) else size + n for n in (start, size if stop is None else stop))
    length: Dimension = end if first == 0 else end - first
    return length if step == 1 else windows(length, 1, step)


def windows(size: Any, width: Any, step: Any, padding: Any = 0, dilation: Any = 1) -> Dimension:
    """How many times a window fits."""
    if not _counts(size, width):
        return None
    count: Dimension = (size + 2 * padding - dilation * (width - 1) - 1) // step + 1
    return count
