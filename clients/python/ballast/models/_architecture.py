"""What differs among the built-in decoders, as plain data that either file format fills in."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ballast.models._file import ModelFile
from ballast.models._rope import Rope
from ballast.models._settings import Settings


@dataclass(frozen=True)
class Family:
    """What a model's files leave to its architecture's name."""

    activation: str = "swiglu"
    head_norms: bool = False
    """Each head of q and k is normalized before RoPE."""
    post_norms: bool = False
    """Attention and the feed-forward network are normalized after, as well as before."""
    scales_embeddings: bool = False
    """By the square root of the width."""
    joins_gate_and_up: bool = False
    window_period: int | None = None
    """The last of every so many layers sees the whole text, and the others see a window."""


_GEMMA = Family(activation="geglu_tanh", post_norms=True, scales_embeddings=True)

FAMILIES = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "gemma2": replace(_GEMMA, window_period=2),
    "gemma3": replace(_GEMMA, window_period=6, head_norms=True),
    "phi3": Family(joins_gate_and_up=True),
}


@dataclass(frozen=True)
class Layer:
    rope: Rope
    window: int | None = None


@dataclass(frozen=True)
class Architecture:
    family: Family
    names: Mapping[str, str]
    """Each part's tensors, less ".weight" or ".bias". A layer's index goes in the {}."""
    layers: tuple[Layer, ...]
    width: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward_width: int
    eps: float
    trained_length: int | None
    attention_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None
    norms_add_one: bool = False
    """A norm's stored weight is one less than its scale."""
    biased: Collection[str] | None = None
    """The parts that have a bias, or None if only the tensors tell."""
    idle_tensors: Collection[str] = ()
    """Patterns of those that have no effect on a text's logits."""


def layer_count(settings: Settings, key: str, file: ModelFile) -> int:
    count = settings.positive(key, int)
    if count > len(file.shapes) + len(file.skipped):
        raise settings.malformed(key, f"possible with {len(file.shapes)} tensors")
    return count


def windowed_by_period(layers: int, period: int) -> list[bool]:
    return [period == 0 or (index + 1) % period != 0 for index in range(layers)]
