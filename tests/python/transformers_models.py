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


def random_decoder(name: str):
    model_type, own = (DECODERS | MORE_DECODERS)[name]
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
    config = transformers.AutoConfig.for_model(model_type, **settings | own)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():  # Biases and norms too.
        parameter += torch.randn_like(parameter) * 0.1
    return model.eval()


def write_gguf(model, path: Path, vocabulary: dict | None = None) -> Path:
    """With the tensors' names that the gguf package gives."""
    config = model.config
    name = config.model_type.removesuffix("_text")
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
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
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    for tensor, parameter in model.named_parameters():
        array = parameter.detach().numpy()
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
        settings["scaling.original_context_length"] = original
    return {f"rope.{key}": value for key, value in settings.items()}, tensors
