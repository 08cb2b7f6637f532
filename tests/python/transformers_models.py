"""Small random decoders of transformers, and any such decoder as a GGUF file."""

import re
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from ballast import _gguf

VOCABULARY = 200


def _rope(kind: str, **parameters) -> dict:
    return {"rope_type": kind, "rope_theta": 5e3, **parameters}


_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
_LONG_ROPE = _rope(
    "longrope",
    short_factor=np.linspace(1, 2, 12).tolist(),
    long_factor=np.linspace(1, 30, 12).tolist(),
    partial_rotary_factor=0.75,
)
_GEMMA = {"head_dim": 48, "query_pre_attn_scalar": 48, "sliding_window": 11}

DECODERS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {
            "rope_parameters": _rope(
                "llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCH
            ),
            "tie_word_embeddings": True,
        },
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 48}),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, "rope_parameters": _rope("yarn", **_STRETCH)}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 7,
            "rope_parameters": {
                "full_attention": _rope("linear", factor=8.0),
                "sliding_attention": _rope("default", rope_theta=1e4),
            },
        },
    ),
    "phi3": ("phi3", {}),
    "phi3-longrope": (
        "phi3",
        {"original_max_position_embeddings": 32, "rope_parameters": _LONG_ROPE},
    ),
}
# llama.cpp does not apply what sets these apart, or a GGUF file does not record it.
MORE_DECODERS = {
    "mistral": ("mistral", {"sliding_window": 11, "head_dim": 16}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    ),
    "phi3-window": ("phi3", {"sliding_window": 11}),
    "gemma2-scalar": (
        "gemma2",
        _GEMMA | {"query_pre_attn_scalar": 20, "hidden_activation": "gelu"},
    ),
    "llama-yarn": (
        "llama",
        {
            "rope_parameters": _rope(
                "yarn", beta_fast=8.0, truncate=False, mscale=0.7, mscale_all_dim=1.2, **_STRETCH
            )
        },
    ),
}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GPT_OSS = {
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "intermediate_size": 64,
    "head_dim": 32,
    "sliding_window": 11,
    "initializer_range": 0.3,  # So that some gates reach the limit.
}
_GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 64}),
    "qwen2-moe": ("qwen2_moe", _QWEN_MOE | {"shared_expert_intermediate_size": 64}),
    "qwen3-moe": ("qwen3_moe", _QWEN_MOE | {"head_dim": 48, "norm_topk_prob": True}),
    "gpt-oss": ("gpt_oss", _GPT_OSS | {"rope_parameters": _rope("yarn", **_STRETCH)}),
    "glm4-moe": (
        "glm4_moe",
        _GLM
        | {
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "use_qk_norm": True,
            "attention_bias": True,
        },
    ),
}
MORE_MIXTURES = {
    "qwen2-moe-window": (
        "qwen2_moe",
        MIXTURES["qwen2-moe"][1]
        | {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 2}
        | {"norm_topk_prob": True, "qkv_bias": False, "decoder_sparse_step": 2},
    ),
    "qwen3-moe-window": (
        "qwen3_moe",
        _QWEN_MOE | {"use_sliding_window": True, "sliding_window": 11, "mlp_only_layers": [1]},
    ),
    "gpt-oss-limit": ("gpt_oss", _GPT_OSS | {"swiglu_limit": 1.5, "swiglu_alpha": 1.2}),
    "glm4-moe-plain": ("glm4_moe", _GLM | {"norm_topk_prob": False, "n_shared_experts": 2}),
}


def random_decoder(name: str, **changes):
    model_type, own = (DECODERS | MORE_DECODERS | MIXTURES | MORE_MIXTURES)[name]
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "pad_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings | own | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():  # Biases and norms too.
        parameter += torch.randn_like(parameter) * 0.1
    for key, buffer in model.named_buffers():
        if key.endswith("correction_bias"):
            buffer += torch.randn_like(buffer) * 0.2
    if "swiglu_alpha" in own:  # Some releases of transformers ignore these two settings.
        for layer in model.model.layers:
            layer.mlp.experts.alpha = own["swiglu_alpha"]
            layer.mlp.experts.limit = own["swiglu_limit"]
    return model.eval()


def write_gguf(model, path: Path, vocabulary: dict | None = None) -> Path:
    """With the tensors' names that the gguf package gives."""
    config = model.config
    kind = config.model_type
    name = {"mixtral": "llama", "gpt_oss": "gpt-oss"}.get(kind, re.sub("_text|_", "", kind))
    head_size = model.model.layers[0].self_attn.head_dim
    settings, tensors = _rope_in_gguf(model, head_size)
    settings |= {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None) or None,
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }
    if hasattr(config, "num_experts_per_tok"):
        settings |= _mixture_settings(config, name)
    (architecture,) = (each for each, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for tensor, array in _arrays(model):
        if name == "llama" and re.search(r"[qk]_proj", tensor):
            # A Llama GGUF has each rotary pair in adjacent rows.
            halves = array.reshape(-1, 2, head_size // 2, *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if name.startswith("gemma") and tensor.endswith("norm.weight"):
            array = array + 1
        tensors[names.get_name(tensor, (".weight", ".bias"))] = array
    metadata = {f"{name}.{key}": value for key, value in settings.items() if value is not None}
    _gguf.write(path, tensors, {"general.architecture": name, **metadata, **(vocabulary or {})})
    return path


def _arrays(model):
    """Its tensors, with the experts' in the layout and by the names that gguf knows."""
    biases = [item for item in model.named_buffers() if item[0].endswith("correction_bias")]
    for name, tensor in [*model.named_parameters(), *biases]:
        array = tensor.detach().numpy()
        name = re.sub("_bias$", ".bias", re.sub("(_proj|sinks)$", r"\1.weight", name))
        if name.endswith("shared_expert_gate.weight"):
            array = array[0]
        if model.config.model_type == "gpt_oss" and ".experts." in name:
            array = array.swapaxes(1, -1)
            if "gate_up" in name:
                array = np.concatenate([array[:, ::2], array[:, 1::2]], axis=1)
        if "experts.gate_up" in name:
            for part, half in zip(("gate", "up"), np.split(array, 2, axis=1), strict=True):
                yield name.replace("gate_up", part), half
        else:
            yield name, array


def _mixture_settings(config, name: str) -> dict:
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    settings = {
        "expert_count": getattr(config, "num_local_experts", None) or config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": None if name == "llama" else width,
    }
    if name == "qwen2moe":
        settings["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    if name == "glm4moe":
        settings |= {
            "expert_gating_func": 2,
            "expert_group_count": config.n_group,
            "expert_group_used_count": config.topk_group,
            "expert_shared_count": config.n_shared_experts,
            "expert_weights_norm": config.norm_topk_prob,
            "expert_weights_scale": config.routed_scaling_factor,
            "leading_dense_block_count": config.first_k_dense_replace,
        }
    return settings


def _rope_in_gguf(model, head_size: int) -> tuple[dict, dict]:
    """Its settings and its tensors."""
    rope = model.config.rope_parameters.get("full_attention", model.config.rope_parameters)
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    original = rope.get("original_max_position_embeddings")
    settings, tensors = {"freq_base": float(rope["rope_theta"]), "dimension_count": size}, {}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy())
    elif rope["rope_type"] == "longrope":
        tensors = {
            f"rope_factors_{k}.weight": np.float32(rope[f"{k}_factor"]) for k in ("short", "long")
        }
        settings["scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        settings["scaling.original_context_length"] = original
    elif rope["rope_type"] != "default":
        settings |= {"scaling.type": rope["rope_type"], "scaling.factor": rope["factor"]}
        if model.config.model_type == "gpt_oss" and rope.get("truncate", True):
            settings["scaling.yarn_truncate"] = True
        settings["scaling.original_context_length"] = original
    return {f"rope.{key}": value for key, value in settings.items()}, tensors
