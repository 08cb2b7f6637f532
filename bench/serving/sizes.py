"""How large each measurement is, for Ballast and for its peer."""

from __future__ import annotations

import random
from dataclasses import dataclass

from random_llama import Shape
from random_mixture import MixtureShape


@dataclass(frozen=True)
class Sizes:
    shape: Shape
    qwen3: Shape
    mixture: MixtureShape
    keys: int
    steps: int
    prefill: int
    long_prefill: int
    repeats: int
    linear_repeats: dict[int, int]  # By M.
    streams: int
    weights: int


FULL = Sizes(
    Shape(),
    Shape(layers=36, hidden=12288, vocabulary=151936, architecture="qwen3"),
    MixtureShape(),
    keys=1024,
    steps=256,
    prefill=512,
    long_prefill=8192,
    repeats=20,
    linear_repeats={1: 5000, 512: 50},
    streams=64,
    weights=1000,
)

# Wide enough for two KV heads, so that comparing logits with the peer checks their grouping.
SMALL = Sizes(
    Shape(layers=2, width=1024, hidden=256, vocabulary=512),
    Shape(layers=2, width=1024, hidden=256, vocabulary=512, architecture="qwen3"),
    MixtureShape(layers=2, width=256, heads=4, kv_heads=2, experts=32, hidden=256, vocabulary=4096),
    keys=64,
    steps=8,
    prefill=32,
    long_prefill=1024,
    repeats=3,
    linear_repeats={1: 100, 512: 3},
    streams=4,
    weights=20,
)


def tokens(count: int) -> list[int]:
    """The prompt that ballast_peer feeds too."""
    return [position % 256 for position in range(count)]


def random_tokens(count: int) -> list[int]:
    """A prompt of which the server has computed no part."""
    return list(random.randbytes(count))
