"""The built-in values of a config.json's `model_type`, and the keys that each has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class ModelType(NamedTuple):
    family: str
    defaults: dict[str, Any]
    """The keys that it has beyond the common ones, and what transformers takes for absent keys."""
    aliases: Mapping[str, str] = {}
    """From another spelling of a key to the one in `defaults`."""
    fixed: Mapping[str, Any] = {}
    """Keys of published files that transformers does not read, with the values that it acts on."""


COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_LLAMA = {"intermediate_size": 11008, "max_position_embeddings": 2048}
_MISTRAL = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "attention_bias": False,
}
_GEMMA_2 = {
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA_3 = {"max_position_embeddings": 131072, "rope_theta": 1e6, "final_logit_softcapping": None}
_PHI_3 = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "sliding_window": None,
}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN_2_MOE = _QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}
_QWEN_3_MOE = _QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_GPT_OSS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
_GLM_4_MOE = {
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
    "attention_bias": False,
    "use_qk_norm": False,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
}
MODEL_TYPES = {
    "llama": ModelType("llama", _LLAMA | {"attention_bias": False, "mlp_bias": False}),
    "mistral": ModelType("llama", _MISTRAL),
    "qwen2": ModelType("qwen2", _QWEN),
    "qwen3": ModelType("qwen3", _QWEN | {"head_dim": 128, "attention_bias": False}),
    "gemma2": ModelType("gemma2", _GEMMA | _GEMMA_2),
    "gemma3_text": ModelType("gemma3", _GEMMA | _GEMMA_3),
    "phi3": ModelType("phi3", _PHI_3),
    "mixtral": ModelType("llama", _MIXTRAL, {"num_experts": "num_local_experts"}),
    "qwen2_moe": ModelType("qwen2moe", _QWEN_2_MOE),
    "qwen3_moe": ModelType(
        "qwen3moe",
        _QWEN_3_MOE,
        {"num_local_experts": "num_experts"},
        {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
    ),
    "gpt_oss": ModelType("gpt-oss", _GPT_OSS, {"num_experts": "num_local_experts"}),
    "glm4_moe": ModelType(
        "glm4moe",
        _GLM_4_MOE,
        {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
        {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    ),
}
