"""The parts of a built-in decoder: finding each one's tensors in a file, and its Linear."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from ballast._errors import invalid
from ballast._program import Program, Value
from ballast.models._architecture import Architecture
from ballast.models._edits import HEAD, Edits, Update, update_product
from ballast.models._file import ModelFile
from ballast.models._settings import Settings


@dataclass(frozen=True)
class Part:
    """The weights of one Linear or norm, by their names on the server."""

    weight: str
    bias: str | None = None
    scale: str | None = None
    """Multiplies the product, before the bias. NVFP4's blocks are relative to it."""
    updates: tuple[Update, ...] = ()


class Tensors:
    """Finds each part's tensors and checks their shapes. `finish` refuses those left over."""

    def __init__(self, file: ModelFile, architecture: Architecture, edits: Edits) -> None:
        self._file = file
        self._edits = edits
        self._architecture = architecture
        self._ledger = Settings({**file.shapes, **file.skipped}, file.path)
        self._ledger.ignore(*architecture.idle_tensors)

    def name(self, part: str, layer: int = 0, expert: int = 0) -> str:
        return self._architecture.names[part].format(layer, expert)

    def has(self, tensor: str) -> bool:
        return tensor in self._ledger

    def has_bias(self, part: str, tensor: str) -> bool:
        biased = self._architecture.biased
        return self.has(tensor) if biased is None else part in biased

    def take(self, tensor: str, *shapes: tuple[int, ...]) -> str:
        weight, shape = self._file.weight(tensor), self._file.shapes[tensor]
        if shape not in shapes:
            found = f"{tensor!r} of {self._file.path} has shape {list(shape)}"
            raise invalid(f"{found}, but the model's settings make it {list(shapes[0])}")
        self._ledger.get(tensor, object)
        return self._edits.replacements.get(tensor, weight)

    def norm(self, part: str, layer: int, size: int) -> Part:
        return Part(self.take(f"{self.name(part, layer)}.weight", (size,)))

    def linear(self, part: str, layer: int, rows: int, columns: int) -> Part:
        name = self.name(part, layer)
        bias, scale = f"{name}.bias", f"{name}.scale"
        has_scale = self._architecture.biased is None and self.has(scale)
        self.take(f"{name}.weight", (rows, columns))
        return self.matrix(
            part,
            layer,
            self.take(bias, (rows,)) if self.has_bias(part, bias) else None,
            self.take(scale, (1,), (), (rows,)) if has_scale else None,
        )

    def matrix(
        self, part: str, layer: int = 0, bias: str | None = None, scale: str | None = None
    ) -> Part:
        """One that has been taken, as the edits leave it."""
        tensor = f"{self.name(part, layer)}.weight"
        key = HEAD if part == "output" else tensor
        updates = self._edits.updates.get(key, ())
        if key in self._edits.replacements:
            return Part(self._edits.replacements[key], bias, None, updates)
        return Part(self._file.weight(tensor), bias, scale, updates)

    def feed_forward(self, layer: int, hidden: int, stem: str = "") -> dict[str, Part]:
        """The parts of a gated network. `stem` goes before their names in the table."""
        a = self._architecture
        rows = {"gate": hidden, "up": hidden}
        if a.family.joins_gate_and_up:
            rows = {"gate_up": 2 * hidden}
        shapes = {part: (n, a.width) for part, n in rows.items()} | {"down": (a.width, hidden)}
        return {part: self.linear(stem + part, layer, *shape) for part, shape in shapes.items()}

    def finish(self) -> None:
        self._ledger.finish("tensor")


def linear(p: Program, x: Value, part: Part, dtype: str | None) -> Value:
    return update_product(p, x, _product(p, x, part, dtype), part.updates, dtype)


def _product(p: Program, x: Value, part: Part, dtype: str | None) -> Value:
    if part.scale is None:
        return p.linear(x, part.weight, part.bias, dtype=dtype)
    # Before its scale, the product may be beyond F16's range.
    product = p.linear(x, part.weight, dtype="f32")
    y = p.elementwise("mul", product, part.scale, dtype=None if part.bias else dtype)
    return p.elementwise("add", y, part.bias, dtype=dtype) if part.bias else y


def feed_forward(
    p: Program, x: Value, parts: Mapping[str, Part], hidden: int, activation: str, dtype: str | None
) -> Value:
    if "gate_up" in parts:
        gate, up = cut(linear(p, x, parts["gate_up"], dtype), [hidden] * 2)
    else:
        gate, up = (linear(p, x, parts[part], dtype) for part in ("gate", "up"))
    return linear(p, p.elementwise(activation, gate, up), parts["down"], dtype)


def cut(x: Value, widths: list[int]) -> list[Value]:
    return [x[..., a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(widths)])]
