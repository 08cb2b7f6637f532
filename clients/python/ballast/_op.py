"""One use of an op: its operands, its settings, and the fields of its message."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypedDict

from ballast import _shapes
from ballast._shapes import Shape, ShapeOf, Size

Operand: TypeAlias = Any
"""A weight's name; an array or a `Kept` (in a program, a `Value`); for `elementwise`, a number."""


LISTS = ("parts", "weights")
"""The fields that hold several operands."""

_SEVERAL_RESULTS = {
    "top_k": ("values", "indices"),
    "sample": ("tokens", "log_probabilities", "log_sums"),
}


@dataclass(frozen=True)
class Kept:
    """A tensor that stays in a workspace, whose calls take it in place of an array."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class RoundingWeight(str):
    """The name of an FP8 weight, whose every Linear has `fp8_activations`."""

    __slots__ = ()


class Sampling(NamedTuple):
    """One row of the `settings` of `sample`. The defaults draw from the plain softmax."""

    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int = 0
    """Keeps so many of the likeliest tokens. 0 keeps all."""
    top_p: float = 1.0
    """Of those, keeps the fewest whose chances add up to this."""
    min_p: float = 0.0
    """Of those, keeps the ones with at least this share of the likeliest one's chance."""
    repetition_penalty: float = 1.0
    """Divides the positive logit of a token that has occurred, and multiplies a negative one."""
    presence_penalty: float = 0.0
    """Is taken from the logit of a token that has been written."""
    frequency_penalty: float = 0.0
    """Likewise, once for each time."""


class Options(TypedDict, total=False):
    """What any computing call takes. In a program they belong to `run`, not to the ops."""

    device: str | None
    """Such as "cuda:1". By default one that has the weights."""
    lengths: Sequence[int] | None
    """Divides the tokens axis into sequences."""
    position: int | None
    """That of each sequence's first token. With a KV cache, by default the workspace's length."""
    keep: str | Mapping[str, str] | None
    """In a workspace: a name to keep the only result under, or one for each output to keep."""
    profile: bool
    """Time each op, for `Client.last_reply`."""


class Op(NamedTuple):
    """One use of an op."""

    kind: str  # Its field of ballast.v1.Op.
    operands: Mapping[str, Operand]  # By field, in the fields' order. None if absent.
    attributes: Mapping[str, object]
    shape: Callable[[ShapeOf], Shape]  # Of each result, given a way to find an operand's.
    dtype: str | None = None

    @property
    def results(self) -> tuple[str, ...]:
        return _SEVERAL_RESULTS.get(self.kind, ("result",))

    def fields(self, source: Callable[[Operand], Mapping[str, object]]) -> dict[str, Any]:
        """The fields of its message. `source` gives those of an operand that is a tensor."""

        def convert(operand: Operand) -> Mapping[str, object]:
            if isinstance(operand, str):
                return {"weight": operand}
            if isinstance(operand, Size) or _fits_i64(operand):
                return {"integer": int(_shapes.on_wire(operand))}
            if isinstance(operand, numbers.Real):
                return {"scalar": float(operand)}
            return source(operand)

        fields: dict[str, Any] = {
            name: _shapes.on_wire(value) for name, value in self.attributes.items()
        }
        for name, operand in self.operands.items():
            if name in LISTS:
                fields[name] = [convert(part) for part in operand]
            elif operand is not None:
                fields[name] = convert(operand)
        return fields


def _fits_i64(operand: Operand) -> bool:
    """Integers too near the ends are left to `scalar`, since some of those stand for sizes."""
    return isinstance(operand, numbers.Integral) and abs(int(operand)) < 2**61
