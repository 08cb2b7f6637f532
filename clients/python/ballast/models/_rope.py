"""Rotary position embedding, and the ways in which models stretch it over longer texts.

Each way comes down to a factor that slows each pair's turning, and an amplitude.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Factors: TypeAlias = str | tuple[float, ...]
"""One for each pair: a tensor's name, or the numbers."""


@dataclass(frozen=True)
class Rope:
    size: int
    base: float
    split_halves: bool = True
    stretch: float = 1.0
    """Slows all pairs alike."""
    factors: Factors | None = None
    amplitude: float = 1.0
    long_factors: Factors | None = None
    """LongRoPE: these replace `factors` for all of a text that is longer than `short_length`."""
    short_length: int | None = None

    def turns(self, length: int) -> NDArray[np.float64]:
        """How often each pair goes round in `length` tokens, unstretched."""
        return length / (2 * math.pi) * self.base ** (-np.arange(0, self.size, 2) / self.size)


def llama3(rope: Rope, factor: float, length: int, few_turns: float, many_turns: float) -> Rope:
    """Slows the pairs that turned few times in training, and blends by their number of turns."""
    kept = (rope.turns(length) - few_turns) / (many_turns - few_turns)
    return _blend(rope, factor, slowed=1 - kept.clip(0, 1))


def yarn(
    rope: Rope, factor: float, length: int, few_turns: float, many_turns: float, whole_pairs: bool
) -> Rope:
    """As `llama3`, but it blends by the pairs' indices."""

    def pair_with(turns: float) -> float:
        return rope.size / 2 * math.log(length / (2 * math.pi * turns), rope.base)

    first, last = pair_with(many_turns), pair_with(few_turns)
    if whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    slowed = (np.arange(rope.size // 2) - first) / (last - first or 1e-3)
    return _blend(rope, factor, slowed.clip(0, 1))


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def long_rope_amplitude(factor: float, short_length: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), short_length))


def _blend(rope: Rope, factor: float, slowed: NDArray[np.float64]) -> Rope:
    return replace(rope, factors=tuple(1 / (1 - slowed + slowed / factor)))
