"""Reads RoPE from a config.json.

transformers 5 writes it all under "rope_parameters". transformers 4 writes the scaling under
"rope_scaling", and the rest at the top.
"""

from __future__ import annotations

from dataclasses import replace

from ballast.models import _rope
from ballast.models._rope import Rope
from ballast.models._settings import Settings

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "su", "dynamic")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_GPT_OSS = {"rope_type": "yarn", "factor": 32.0, "truncate": False, _ORIGINAL_LENGTH: 4096}


def read_rope(config: Settings, family: str, head_size: int) -> tuple[Rope, Rope, int]:
    """That of the layers with no window, that of those with one, and the length they serve."""
    base = config.positive("rope_theta", float)
    older = config.get("rope_scaling", dict)
    if older and config.get("rope_parameters", dict):
        raise config.refusal("rope_scaling", "it has rope_parameters too")
    key = "rope_scaling" if older else "rope_parameters"
    parameters = config.section(key)
    if family == "gpt-oss" and key not in config:
        parameters = Settings(_GPT_OSS, config.source)
    if family != "gemma3":
        rope, length = _read(config, parameters, family, head_size, base)
        return rope, rope, length
    full = parameters if older else parameters.section("full_attention")
    rope, length = _read(config, full, family, head_size, base)
    base = config.positive("rope_local_base_freq", float, 10000.0)
    local, _ = _read(config, parameters.section("sliding_attention"), family, head_size, base)
    if rope.long_factors or local.long_factors:
        raise config.refusal(key, "LongRoPE in some layers only is not supported")
    return rope, local, length


def _read(
    config: Settings, own: Settings, family: str, head_size: int, base: float
) -> tuple[Rope, int]:
    rope = Rope(_size(config, own, family, head_size), own.positive("rope_theta", float, base))
    length = config.positive("max_position_embeddings", int)
    original = config.positive(_ORIGINAL_LENGTH, int, own.positive(_ORIGINAL_LENGTH, int, length))
    kind = own.choice("rope_type" if "rope_type" in own else "type", *_KINDS)
    own.ignore("type", "finetuned")
    if kind in ("longrope", "su") or (kind, family) == ("yarn", "phi3"):  # Phi-3's older names.
        return _long_rope(own, rope, original, length), length
    if kind == "yarn":
        factor = own.positive("factor", float, length / original)
        return _yarn(own, rope, factor, original), max(length, int(factor * original))
    if kind == "llama3":
        few, many = (own.positive(f"{end}_freq_factor", float) for end in ("low", "high"))
        if many <= few:
            raise own.malformed("high_freq_factor", "above low_freq_factor")
        return _rope.llama3(rope, own.positive("factor", float), original, few, many), length
    if kind == "linear":
        return replace(rope, stretch=own.positive("factor", float)), length
    if kind == "dynamic":
        own.ignore("factor")  # It sets in only beyond `length`.
    return rope, length


def _size(config: Settings, own: Settings, family: str, head_size: int) -> int:
    key = "partial_rotary_factor"
    if family not in ("phi3", "glm4moe"):
        config.choice(key, 1.0)
        own.choice(key, 1.0)
        return head_size
    size = int(head_size * own.positive(key, float, config.positive(key, float, 1.0)))
    if not 0 < size <= head_size or size % 2:
        raise (own if key in own else config).malformed(key, "an even part of a head")
    return size


def _yarn(own: Settings, rope: Rope, factor: float, original: int) -> Rope:
    amplitude = _rope.yarn_amplitude(factor)
    above, below = own.get("mscale", float), own.get("mscale_all_dim", float)
    if above and below:
        amplitude = _rope.yarn_amplitude(factor, above) / _rope.yarn_amplitude(factor, below)
    return _rope.yarn(
        replace(rope, amplitude=own.positive("attention_factor", float, amplitude)),
        factor,
        original,
        few_turns=own.positive("beta_slow", float, 1.0),
        many_turns=own.positive("beta_fast", float, 32.0),
        whole_pairs=own.get("truncate", bool, True),
    )


def _long_rope(own: Settings, rope: Rope, original: int, length: int) -> Rope:
    def factors(key: str) -> tuple[float, ...]:
        values = own.items(key, float) or []
        if len(values) != rope.size // 2 or min(values) <= 0:
            raise own.malformed(key, f"a list of {rope.size // 2} positive numbers")
        return tuple(values)

    factor = own.positive("factor", float, length / original)
    amplitude = _rope.long_rope_amplitude(factor, original)
    return replace(
        rope,
        factors=factors("short_factor"),
        long_factors=factors("long_factor"),
        short_length=original,
        amplitude=own.positive("attention_factor", float, amplitude),
    )
