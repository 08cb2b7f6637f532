"""Reads a mixture of experts from a config.json, and names its tensors."""

from __future__ import annotations

from dataclasses import replace

from ballast.models._architecture import Clamp, Mixture, checked_mixture
from ballast.models._file import ModelFile
from ballast.models._settings import Settings

_PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}


def read_mixture(settings: Settings, family: str, layers: int) -> tuple[Mixture, list[bool]]:
    """The mixture, and which layers have it."""
    settings.ignore("router_aux_loss_coef", "router_jitter_noise")  # For training.
    count = {"qwen2moe": "num_experts", "qwen3moe": "num_experts", "glm4moe": "n_routed_experts"}
    has_dense_layers = family in count
    mixture = Mixture(
        experts=settings.positive(count.get(family, "num_local_experts"), int),
        chosen=settings.positive("num_experts_per_tok", int),
        width=settings.positive(f"{'moe_' * has_dense_layers}intermediate_size", int),
        renormalizes=not has_dense_layers or settings.get("norm_topk_prob", bool, False),
    )
    routed = [True] * layers
    if family == "gpt-oss":
        settings.ignore("experts_per_token", "initial_context_length")  # Copies that are not read.
        clamp = Clamp(*(settings.positive(f"swiglu_{key}", float) for key in ("limit", "alpha")))
        mixture = replace(mixture, clamp=clamp, alternating=True)
    elif family == "glm4moe":
        mixture = replace(
            mixture,
            scale=settings.positive("routed_scaling_factor", float),
            groups=settings.positive("n_group", int),
            chosen_groups=settings.positive("topk_group", int),
            shared_width=mixture.width * settings.positive("n_shared_experts", int),
        )
        routed = [index >= settings.need("first_k_dense_replace", int) for index in range(layers)]
    elif has_dense_layers:
        dense = settings.items("mlp_only_layers", int) or []
        step = settings.positive("decoder_sparse_step", int, 1)
        routed = [index not in dense and (index + 1) % step == 0 for index in range(layers)]
    if family == "qwen2moe":
        shared_width = settings.positive("shared_expert_intermediate_size", int)
        mixture = replace(mixture, shared_width=shared_width)
    return checked_mixture(mixture, settings), routed


def mixture_names(file: ModelFile, root: str, family: str) -> dict[str, str]:
    """As `Architecture.names`. Mixtral's are others unless its experts were saved in stacks."""
    block, projections = "mlp", _PROJECTIONS
    if file.has(f"{root}layers.0.block_sparse_moe.gate.weight"):
        block, projections = "block_sparse_moe", _MIXTRAL_PROJECTIONS
    shared = "shared_expert" if family == "qwen2moe" else "shared_experts"
    names = {
        "router": "router" if family == "gpt-oss" else "gate",
        "choosing_bias": "gate.e_score_correction_bias",
        "shared_router": "shared_expert_gate",
        "stacked_gate_up": "experts.gate_up_proj",
        **{f"stacked_{part}": f"experts.{name}" for part, name in _PROJECTIONS.items()},
        **{f"expert_{part}": f"experts.{{}}.{name}" for part, name in projections.items()},
        **{f"shared_{part}": f"{shared}.{name}" for part, name in _PROJECTIONS.items()},
    }
    return {part: f"{root}layers.{{}}.{block}.{name}" for part, name in names.items()}
