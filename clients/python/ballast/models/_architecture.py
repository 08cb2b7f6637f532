"""What differs among the built-in decoders, as plain data that either file format fills in."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ballast._errors import invalid
from ballast.models._file import ModelFile, unsupported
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
    sinks: bool = False
    """Each head has one more score, which has no value."""
    sigmoid_router: bool = False
    """As in DeepSeek-V3: scores are sigmoids, and a bias is added to them only for choosing."""
    gates_shared_expert: bool = False


_GEMMA = Family(activation="geglu_tanh", post_norms=True, scales_embeddings=True)

FAMILIES = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "gemma2": replace(_GEMMA, window_period=2),
    "gemma3": replace(_GEMMA, window_period=6, head_norms=True),
    "phi3": Family(joins_gate_and_up=True),
    "qwen2moe": Family(gates_shared_expert=True),
    "qwen3moe": Family(head_norms=True),
    "gpt-oss": Family(window_period=2, sinks=True),
    "glm4moe": Family(sigmoid_router=True),
}
_MOST_EXPERTS = 1024  # That a routed Linear takes.


class Clamp(NamedTuple):
    """gpt-oss's activation: gate sigmoid(slope gate) (up + 1), with neither beyond the limit."""

    limit: float = 7.0
    slope: float = 1.702


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int
    width: int
    """Of one expert."""
    renormalizes: bool
    """The shares of a token's experts add up to one, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    shared_width: int = 0
    """Of an expert that every token goes to."""
    clamp: Clamp | None = None
    alternating: bool = False
    """The rows of gate and up alternate in their stack."""


@dataclass(frozen=True)
class Layer:
    rope: Rope
    window: int | None = None
    routed: bool = False
    """The mixture stands in for its feed-forward network."""


@dataclass(frozen=True)
class Architecture:
    family: Family
    names: Mapping[str, str]
    """Each part's tensors, less ".weight" or ".bias". A layer's index goes in the first {}, and an
    expert's in the second."""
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
    mixture: Mixture | None = None
    stack_suffixes: tuple[str, str] = (".weight", ".bias")
    """Of the tensors that hold all experts' matrices, and their biases."""


def checked_mixture(m: Mixture, settings: Settings) -> Mixture:
    if m.experts > _MOST_EXPERTS:
        raise unsupported(f"{settings.source} has {m.experts} experts, of at most {_MOST_EXPERTS}")
    size, rest = divmod(m.experts, m.groups)
    grouped = not rest and 0 < m.chosen_groups <= m.groups and (size > 1 or m.groups == 1)
    if not grouped or m.chosen > size * m.chosen_groups:
        groups = f", in {m.chosen_groups} of {m.groups} groups" * (m.groups * m.chosen_groups != 1)
        raise invalid(f"{settings.source} cannot choose {m.chosen} of {m.experts} experts{groups}")
    return m


def draft_layers(layers: int, drafts: int, pattern: str) -> list[str]:
    """Patterns for the tensors of the layers after the last, which only guess at later tokens."""
    return [pattern.format(layers + index) for index in range(min(drafts, layers))]


def layer_count(settings: Settings, key: str, file: ModelFile) -> int:
    count = settings.positive(key, int)
    if count > len(file.shapes) + len(file.skipped):
        raise settings.malformed(key, f"possible with {len(file.shapes)} tensors")
    return count


def windowed_by_period(layers: int, period: int) -> list[bool]:
    return [period == 0 or (index + 1) % period != 0 for index in range(layers)]
