"""Any architecture of transformers, shrunk to a few layers, with random weights."""

import torch
import transformers

VOCABULARY, WIDTH, POSITIONS, WINDOW = 128, 64, 96, 8
_MOST_PARAMETERS = 20_000_000

# Each size, with the names that configs give it. A config takes those that it has set.
_SIZES = [
    (VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size"),
    (VOCABULARY, "vocab_size_per_layer_input shape_vocab_size pronunciation_vocab_size"),
    (WIDTH, "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim"),
    (WIDTH, "pooler_hidden_size input_embedding_size output_embedding_size d_latents"),
    (96, "intermediate_size d_ff n_inner hidden_dim ffn_dim d_inner dff ffn_hidden_size"),
    (96, "encoder_ffn_dim decoder_ffn_dim feed_forward_size intermediate_size_mlp"),
    (32, "moe_intermediate_size shared_expert_intermediate_size q_lora_rank kv_lora_rank"),
    (2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers"),
    (2, "num_encoder_layers num_decoder_layers depth"),
    (4, "num_attention_heads num_heads n_head n_heads attention_heads"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (4, "num_encoder_attention_heads num_decoder_attention_heads"),
    (32, "shared_experts_intermediate_size expert_ffn_hidden_size dense_intermediate_size"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_key_value_heads num_experts_per_tok moe_k moe_topk n_group"),
    (1, "topk_group first_k_dense_replace"),
    (16, "head_dim d_kv d_head attention_head_size v_head_dim"),
    (8, "rotary_dim qk_rope_head_dim qk_nope_head_dim"),
    (POSITIONS, "max_position_embeddings n_positions max_seq_len"),
    (WINDOW, "sliding_window local_attention attention_window window_size attention_chunk_size"),
]
_SIZE_OF = {name: size for size, names in _SIZES for name in names.split()}

# What the sizes alone do not settle.
_SETTINGS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 96,
        "activation_sparsity_pattern": [0.95, 0.0] * 2,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [8, 12]},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(config) -> dict:
    """The settings that make it small. What it derives from them is left for it to derive again."""
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **_shrunk(value)}
        elif type(value) is int and name in _SIZE_OF and value > 0:
            settings[name] = _SIZE_OF[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            settings[name] = value if value < 8 else VOCABULARY - 1 - value % 8
    if {"kv_lora_rank", "num_key_value_heads"} <= settings.keys():  # Each head has its own keys.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "qk_rope_head_dim" in settings and vars(config).get("head_dim") == config.qk_rope_head_dim:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings


def tiny_config(model_type: str, **settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind()) | _SETTINGS.get(model_type, {}) | settings)


def tiny_model(model_type: str, auto_class: str, **settings):
    """In F32, for inference. `settings` are its config's."""
    config, build = tiny_config(model_type, **settings), getattr(transformers, auto_class)
    with torch.device("meta"):
        count = build.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = build.from_config(config).float().eval()
    for parameter in model.parameters():  # Biases and norms too, which start as 0 and 1.
        if parameter.is_floating_point():
            parameter.data += torch.randn_like(parameter) * 0.05
    return model
