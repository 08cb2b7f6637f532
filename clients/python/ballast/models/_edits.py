"""How one variant of a decoder differs from the model's files: its adapters and its hooks."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from ballast._errors import invalid
from ballast._op import Op
from ballast._program import TOKENS, Program, Value

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")

Hook: TypeAlias = Callable[[Program, Value], Value | None]
"""Adds ops to the program, and returns the value to go on with, or None for the same one."""

HEAD = "lm_head.weight"
"""Stands for the matrix that gives the logits, whose tensor may be the embeddings too."""


class Update(NamedTuple):
    """Adds scale (x a^T b^T + bias). For a table, x a^T is rows of `a`. These are weights."""

    a: str
    b: str
    scale: float
    bias: str | None = None


@dataclass(frozen=True)
class Edits:
    """Tensors go by their names in the model's file, or by `HEAD`."""

    hooks: Mapping[int, tuple[Hook, ...]] = field(default_factory=dict)
    updates: Mapping[str, tuple[Update, ...]] = field(default_factory=dict)
    replacements: Mapping[str, str] = field(default_factory=dict)
    """The weights that stand in for some tensors."""

    def then(self, later: Edits) -> Edits:
        return Edits(
            _chained(self.hooks, later.hooks),
            _chained(self.updates, later.updates),
            {**self.replacements, **later.replacements},
        )

    def after_layer(self, p: Program, layer: int, h: Value, width: int, dtype: str) -> Value:
        """Runs the layer's hooks on `h`, which they see as [tokens, width]."""
        for hook in self.hooks.get(layer, ()):
            result = hook(p, _as_rows(p, h, width))
            if result is None:
                continue
            if not isinstance(result, Value):
                kind = type(result).__name__
                raise invalid(f"the hook of layer {layer} returned a {kind}, not a value or None")
            h = _as_rows(p, result, width).astype(dtype)
        return h


def edits_for(hooks: Mapping[int, Hook], layers: int) -> Edits:
    if not isinstance(hooks, Mapping):
        raise invalid(f"hooks is a {type(hooks).__name__}, not a dict from layers to functions")
    edits = Edits()
    for layer, hook in hooks.items():
        if not isinstance(layer, numbers.Integral) or not -layers <= layer < layers:
            raise invalid(f"{layer!r} is not one of the model's {layers} layers that take hooks")
        if not callable(hook):
            raise invalid(f"the hook of layer {layer} is {hook!r}, not a function")
        edits = edits.then(Edits({int(layer) % layers: (hook,)}))
    return edits


def update_product(
    p: Program, x: Value, y: Value, updates: tuple[Update, ...], dtype: str | None
) -> Value:
    """`y` is a product of `x`, with that dtype. The server knows this form, and batches it."""
    for a, b, scale, bias in updates:
        y = y + p.linear(p.linear(x, a, dtype=dtype), b, bias, dtype=dtype) * scale
    return y


def update_rows(
    p: Program, indices: Value, rows: Value, updates: tuple[Update, ...], dtype: str | None
) -> Value:
    for a, b, scale, bias in updates:
        rows = rows + p.linear(p.gather(indices, a, dtype=dtype), b, bias) * scale
    return rows


def _as_rows(p: Program, h: Value, width: int) -> Value:
    """A value whose `shape` is known, though the program does not know its weights'."""
    shape = TOKENS, width
    return p._apply(Op("reshape", {"x": h}, {"shape": shape}, lambda _: shape), {})[0]


def _chained(
    first: Mapping[_Key, tuple[_Item, ...]], second: Mapping[_Key, tuple[_Item, ...]]
) -> dict[_Key, tuple[_Item, ...]]:
    return {key: first.get(key, ()) + second.get(key, ()) for key in {**first, **second}}
