"""The open sizes of an exported graph, and what its trace assumed about them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch

from ballast._errors import invalid
from ballast._trace import Axis
from ballast.torch._graph import Dim, Shape, is_open
from ballast.torch._lower import shape_of

_UNBOUNDED = 2**40
_MOST_REMEMBERED = 4096


class Sizes:
    """Attributes:
    shapes: Of the inputs.
    axes: For each open dimension of an input, its example and its range.
    solved: Each symbol in terms of `placeholder`s of those dimensions.
    """

    def __init__(self, exported: Any, examples: Sequence[Any]) -> None:
        names = exported.graph_signature.user_inputs
        values = [node.meta["val"] for node in exported.graph.nodes if node.name in names]
        self.shapes: list[Shape] = shape_of(values)
        self.axes: dict[Dim, Axis] = {}
        self._conditions: list[Any] = []
        for value, example in zip(values, examples, strict=True):
            for size, n in zip(value.shape, example.shape, strict=True):
                if isinstance(size, torch.SymInt) and is_open(size.node.expr):
                    environment = size.node.shape_env
                    self.axes[size.node.expr] = _axis(n, environment.bound_sympy(size.node.expr))
        if self.axes:
            self._conditions = [*{*_conditions(environment), *_unsqueezed(exported.graph)}]
        self.solved = _solved([*self.axes])
        self.broken = functools.lru_cache(_MOST_REMEMBERED)(self._broken)

    def restrict(self, dim: Dim, least: int, most: int | None) -> None:
        axis = self.axes[dim]
        bounds = [each for each in (axis.most, most) if each is not None]
        self.axes[dim] = Axis(axis.example, max(axis.least, least), min(bounds, default=None))

    def check(self, shapes: Sequence[Sequence[int]], names: Sequence[str]) -> None:
        """Refuses inputs for which the trace may be wrong."""
        given: dict[Dim, tuple[int, str]] = {}
        for name, shape, traced in zip(names, shapes, self.shapes, strict=True):
            if len(shape) != len(traced) or any(
                n != dim for n, dim in zip(shape, traced, strict=True) if not is_open(dim)
            ):
                wanted = ", ".join("any" if is_open(dim) else str(dim) for dim in traced)
                raise invalid(
                    f"{name} has the shape {list(shape)}, but was compiled for [{wanted}]."
                    " dynamic_shapes opens an axis"
                )
            for axis, (n, dim) in enumerate(zip(shape, traced, strict=True)):
                place = f"{name}.shape[{axis}]"
                if is_open(dim) and (first := given.setdefault(dim, (n, place)))[0] != n:
                    raise invalid(f"{place} is {n}, but must equal {first[1]}, which is {first[0]}")
        for dim, (n, place) in given.items():
            _, least, most = self.axes[dim]
            if n < least or (most is not None and n > most):
                bound = f"at least {least}" if n < least else f"at most {most}"
                raise invalid(f"{place} is {n}, but the module was compiled for {bound}")
        if (condition := self.broken(tuple(given[dim][0] for dim in self.axes))) is not None:
            places = {dim: sympy.Symbol(place) for dim, (_, place) in given.items()}
            found = ", ".join(f"{place} is {n}" for n, place in given.values())
            raise invalid(f"the module's trace holds only if {condition.subs(places)}, but {found}")

    def places_that_cannot_be_one(self) -> Iterator[frozenset[tuple[int, int]]]:
        """For each size that may be 1, but not in this trace, the inputs and axes that have it."""
        for dim, (_, least, _) in self.axes.items():
            sizes = tuple(1 if each == dim else axis.example for each, axis in self.axes.items())
            if least == 1 and self.broken(sizes) is not None:
                shapes = enumerate(self.shapes)
                yield frozenset((i, a) for i, x in shapes for a, n in enumerate(x) if n == dim)

    def _broken(self, sizes: tuple[int, ...]) -> Any:
        """A condition that these sizes of `axes` do not meet, or None."""
        given = {
            placeholder(dim): sympy.Integer(n) for dim, n in zip(self.axes, sizes, strict=True)
        }
        symbols = {symbol: formula.xreplace(given) for symbol, formula in self.solved.items()}
        for dim, n in zip(self.axes, sizes, strict=True):
            if dim.xreplace(symbols) != n:
                return sympy.Eq(sympy.Symbol("a size"), dim)
        return next((each for each in self._conditions if not each.xreplace(symbols)), None)


def placeholder(dim: Dim) -> Any:
    """The symbol for an input's open dimension."""
    return dim if dim.is_Symbol else sympy.Symbol(str(dim), integer=True, positive=True)


def _axis(example: int, bounds: Any) -> Axis:
    """PyTorch may trace for sizes from 2 on. If 1 is not right too, a condition says so."""
    least = int(bounds.lower) if bounds.lower > 2 else 1
    return Axis(example, least, int(bounds.upper) if bounds.upper < _UNBOUNDED else None)


def _conditions(environment: Any) -> Iterator[Any]:
    checks = [check for each in environment.deferred_runtime_asserts.values() for check in each]
    for guard in [*environment.guards, *checks]:
        condition = environment.replace(guard.expr)
        if is_open(condition) and not any(
            map(environment.is_unbacked_symint, condition.free_symbols)
        ):
            yield condition


def _unsqueezed(graph: Any) -> Iterator[Any]:
    """`squeeze` keeps an open axis, and PyTorch notes no condition for that."""
    for node in graph.nodes:
        if str(node.target).startswith("aten.squeeze"):
            shape, named = node.args[0].meta["val"].shape, node.args[1:]
            axes = np.ravel(named) if named and shape else range(len(shape))
            dims = (shape[axis] for axis in axes)
            known = (n for n in dims if isinstance(n, torch.SymInt) and n.node.has_hint())
            yield from (sympy.Ne(n.node.expr, 1) for n in known)


def _solved(dims: Sequence[Dim]) -> Mapping[Any, Any]:
    """An export may find that a dimension is, say, twice a symbol that is none itself."""
    solved = {dim: dim for dim in dims if dim.is_Symbol}
    for dim in dims:
        for symbol in dim.free_symbols - solved.keys():
            solved[symbol] = sympy.floor(sympy.solve(dim - placeholder(dim), symbol)[0])
    return solved
