"""Reads a GGUF file's architecture. Each of its keys is applied, has no effect, or is refused."""

from __future__ import annotations

import math
from dataclasses import replace

from ballast.models import _gguf_mixture, _rope
from ballast.models._architecture import (
    FAMILIES,
    Architecture,
    Family,
    Layer,
    draft_layers,
    layer_count,
    windowed_by_period,
)
from ballast.models._file import ModelFile, unsupported
from ballast.models._rope import Rope
from ballast.models._settings import Settings

_NAMES = {
    "embeddings": "token_embd",
    "attention_norm": "blk.{}.attn_norm",
    "q": "blk.{}.attn_q",
    "k": "blk.{}.attn_k",
    "v": "blk.{}.attn_v",
    "qkv": "blk.{}.attn_qkv",
    "q_norm": "blk.{}.attn_q_norm",
    "k_norm": "blk.{}.attn_k_norm",
    "sinks": "blk.{}.attn_sinks.weight",
    "attention_output": "blk.{}.attn_output",
    "attention_post_norm": "blk.{}.post_attention_norm",
    "feed_forward_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "gate_up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "feed_forward_post_norm": "blk.{}.post_ffw_norm",
    "output_norm": "output_norm",
    "output": "output",
    **_gguf_mixture.NAMES,
}
# In these, the norm that is named for coming after attention is that of the feed-forward network.
_OTHER_NORM_NAME = ("gpt-oss", "glm4moe")

_IDLE_KEYS = (
    "vocab_size",  # The embeddings tell.
    "pooling_type",  # For embeddings, not logits.
    "attention.layer_norm_epsilon",  # There are only RMS norms.
    "rope.scaling.finetuned",
)
# Outside the architecture's and the tokenizer's own, only these keys change what the tensors mean.
_FOREIGN_PREFIXES = ("adapter.", "prism.")

# Gemma 27B scales its scores by the width of a head's share of the model. No key says so, and its
# number of layers is what tells it from the other sizes.
_GEMMA_27B = {("gemma2", 46), ("gemma3", 62)}


def read_gguf(file: ModelFile) -> Architecture:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in FAMILIES:
        raise unsupported(f"{file.path} has architecture {name!r}, not {', '.join(FAMILIES)}")
    for prefix in _FOREIGN_PREFIXES:
        Settings(file.metadata, file.path, prefix).finish()
    settings = Settings(file.metadata, file.path, f"{name}.")
    settings.choice("attention.causal", True)
    settings.choice("tensor_data_layout", "Meta AI original pth", "reference")
    settings.ignore(*_IDLE_KEYS)
    architecture = _read(file, settings, name)
    settings.finish()
    return architecture


def _read(file: ModelFile, settings: Settings, name: str) -> Architecture:
    def columns(tensor: str) -> int:
        file.weight(tensor)  # Which says why, if there is none.
        return (1, *file.shapes[tensor])[-1]

    family = FAMILIES[name]
    count = layer_count(settings, "block_count", file)
    mixture = _gguf_mixture.read_mixture(settings, name, file.shapes)
    dense, drafts = 0 if mixture else count, 0
    if name == "glm4moe":
        family = replace(family, head_norms=file.has("blk.0.attn_q_norm.weight"))
        dense = settings.get("leading_dense_block_count", int, 0)
        drafts = settings.get("nextn_predict_layers", int, 0)
        if not 0 <= drafts < count:
            raise settings.malformed("nextn_predict_layers", f"some of {count} layers")
        count -= drafts
    heads = settings.positive("attention.head_count", int)
    width = settings.positive("embedding_length", int, columns("token_embd.weight"))
    head_size = columns("blk.0.attn_output.weight") // heads
    head_size = settings.positive("attention.key_length", int, head_size)
    settings.choice("attention.value_length", head_size)
    rope = Rope(
        size=settings.get("rope.dimension_count", int) or head_size,
        base=settings.positive("rope.freq_base", float, 10000.0),
        split_halves=name != "llama",  # Converting a Llama makes each pair's rows adjacent.
    )
    if not 0 < rope.size <= head_size or rope.size % 2:
        raise settings.malformed("rope.dimension_count", f"an even part of a head of {head_size}")
    stretched, length = _stretch(file, settings, name, rope)
    windows = _windows(settings, name, family, count, length)
    local = _local_rope(settings, name, rope, stretched)
    hidden = settings.get("feed_forward_length", int, 0)
    if dense:
        hidden = settings.positive("feed_forward_length", int, columns("blk.0.ffn_down.weight"))
    names = _NAMES | ({} if file.has("output.weight") else {"output": _NAMES["embeddings"]})
    if name in _OTHER_NORM_NAME:
        names["feed_forward_norm"] = names["attention_post_norm"]
    return Architecture(
        family=family,
        names=names,
        layers=tuple(
            Layer(local if window else stretched, window, routed=index >= dense)
            for index, window in enumerate(windows)
        ),
        width=width,
        heads=heads,
        kv_heads=settings.positive("attention.head_count_kv", int, heads),
        head_size=head_size,
        feed_forward_width=hidden,
        eps=settings.need("attention.layer_norm_rms_epsilon", float),
        trained_length=length,
        attention_scale=(width // heads) ** -0.5 if (name, count) in _GEMMA_27B else None,
        attention_cap=_cap(settings, "attn_logit_softcapping", {"gemma2": 50.0}.get(name)),
        logit_cap=_cap(settings, "final_logit_softcapping", {"gemma2": 30, "gemma3": 0}.get(name)),
        # An input's scale is for rounding it to 4 bits, which is not done.
        idle_tensors=["*.input_scale", *draft_layers(count, drafts, "blk.{}.*")],
        mixture=mixture,
    )


def _cap(settings: Settings, key: str, default: float | None) -> float | None:
    """Only the families that have a default have the key."""
    return None if default is None else settings.get(key, float, default) or None


def _stretch(file: ModelFile, settings: Settings, name: str, rope: Rope) -> tuple[Rope, int | None]:
    """`rope` with the file's scaling, and the length of text that it is good for."""
    length = settings.get("context_length", int) or None
    original = settings.get("rope.scaling.original_context_length", int) or length
    kind = settings.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
    older_factor = settings.get("rope.scale_linear", float)
    factor = settings.get("rope.scaling.factor", float) or older_factor or 1.0
    if factor < 0:
        raise settings.malformed("rope.scaling.factor", "positive")
    rope = replace(rope, amplitude=settings.positive("rope.scaling.attn_factor", float, 1.0))
    if kind == "yarn":
        original = original or settings.need("rope.scaling.original_context_length", int)
        return _yarn(settings, name, rope, factor, original), max(
            length or 0, int(factor * original)
        )
    rope = replace(rope, stretch=1.0 if kind == "none" else factor)
    if kind == "longrope" or file.optional_weight("rope_factors_long.weight"):
        short, long = "rope_factors_short.weight", "rope_factors_long.weight"
        original = original or settings.need("rope.scaling.original_context_length", int)
        return replace(rope, factors=short, long_factors=long, short_length=original), length
    if file.optional_weight("rope_freqs.weight"):
        return replace(rope, factors="rope_freqs.weight"), length
    return rope, length


def _yarn(settings: Settings, name: str, rope: Rope, factor: float, original: int) -> Rope:
    amplitude = _rope.yarn_amplitude(factor)
    key = "rope.scaling.yarn_attn_factor"
    if not math.isclose(settings.get(key, float, amplitude), amplitude, rel_tol=1e-6):
        raise settings.refusal(key, "files differ on whether it replaces YaRN's or multiplies it")
    settings.choice("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    return _rope.yarn(
        replace(rope, amplitude=rope.amplitude * amplitude),
        factor,
        original,
        few_turns=settings.positive("rope.scaling.yarn_beta_slow", float, 1.0),
        many_turns=settings.positive("rope.scaling.yarn_beta_fast", float, 32.0),
        # gpt-oss was trained without, though its files do not say so.
        whole_pairs=settings.get("rope.scaling.yarn_truncate", bool, name != "gpt-oss"),
    )


def _local_rope(settings: Settings, name: str, plain: Rope, stretched: Rope) -> Rope:
    """That of the layers with a window."""
    if name == "gemma3":
        return replace(plain, base=settings.positive("rope.freq_base_swa", float, 10000.0))
    settings.choice("rope.freq_base_swa", plain.base)
    return stretched


def _windows(
    settings: Settings, name: str, family: Family, count: int, length: int | None
) -> list[int | None]:
    key = "attention.sliding_window"
    window = settings.get(key, int, {"gemma2": 4096, "gpt-oss": 128}.get(name, 0))
    if family.window_period is None:
        if not window or (length and window >= length):
            return [None] * count
        if name != "phi3":
            raise settings.refusal(key, f"nothing says which layers of a {name} have it")
        return [window] * count
    key = "attention.sliding_window_pattern"
    pattern = settings.get(key, object, family.window_period)
    if isinstance(pattern, int):
        pattern = windowed_by_period(count, pattern)
    if not isinstance(pattern, list) or len(pattern) != count:
        raise settings.malformed(key, "a period, or a list with an item for each layer")
    return [window if window and windowed else None for windowed in pattern]
