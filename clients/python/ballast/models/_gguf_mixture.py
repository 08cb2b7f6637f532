"""Reads a mixture of experts from a GGUF file's keys, and names its tensors."""

from __future__ import annotations

from dataclasses import replace

from ballast.models._architecture import Clamp, Mixture, checked_mixture
from ballast.models._settings import Settings

_PROJECTIONS = ("gate", "up", "down")
NAMES = {
    "router": "blk.{}.ffn_gate_inp",
    "choosing_bias": "blk.{}.exp_probs_b.bias",
    "shared_router": "blk.{}.ffn_gate_inp_shexp",
    **{f"stacked_{part}": f"blk.{{}}.ffn_{part}_exps" for part in (*_PROJECTIONS, "gate_up")},
    **{f"expert_{part}": f"blk.{{}}.ffn_{part}.{{}}" for part in _PROJECTIONS},  # In older files.
    **{f"shared_{part}": f"blk.{{}}.ffn_{part}_shexp" for part in _PROJECTIONS},
}

_ALWAYS = ("qwen2moe", "qwen3moe", "gpt-oss", "glm4moe")
_SOFTMAX, _SIGMOID = 1, 2


def read_mixture(
    settings: Settings, name: str, shapes: dict[str, tuple[int, ...]]
) -> Mixture | None:
    def columns(tensor: str) -> int | None:
        return (None, *shapes.get(f"blk.0.ffn_down_{tensor}.weight", ()))[-1]

    if name not in _ALWAYS and settings.get("expert_count", int, 0) <= 1:
        settings.ignore("expert_used_count")
        return None
    if name not in (*_ALWAYS, "llama"):
        raise settings.refusal("expert_count", f"a {name} has no experts")
    width = "feed_forward_length" if name == "llama" else "expert_feed_forward_length"
    mixture = Mixture(
        experts=settings.positive("expert_count", int),
        chosen=settings.positive("expert_used_count", int),
        width=settings.positive(width, int, columns("exps")),
        renormalizes=name != "qwen2moe",
        clamp=Clamp() if name == "gpt-oss" else None,
    )
    settings.choice("expert_gating_func", _SIGMOID if name == "glm4moe" else _SOFTMAX, 0)
    if name == "qwen2moe":
        shared = settings.positive("expert_shared_feed_forward_length", int, columns("shexp"))
        mixture = replace(mixture, shared_width=shared)
    elif name == "glm4moe":
        mixture = replace(
            mixture,
            renormalizes=settings.get("expert_weights_norm", bool, False),
            scale=settings.get("expert_weights_scale", float) or 1.0,
            groups=settings.get("expert_group_count", int) or 1,
            chosen_groups=settings.get("expert_group_used_count", int) or 1,
            shared_width=mixture.width * settings.get("expert_shared_count", int, 0),
        )
    else:
        settings.choice("expert_shared_feed_forward_length", 0)
    return checked_mixture(mixture, settings)
