"""Reads a Hugging Face folder's config.json, as transformers 4 or 5 writes it.

Each of its keys is applied, has no effect, or is refused.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ballast.models import _decoding
from ballast.models._architecture import (
    FAMILIES,
    Architecture,
    Layer,
    draft_layers,
    layer_count,
    windowed_by_period,
)
from ballast.models._file import ModelFile
from ballast.models._folder_mixture import mixture_names, read_mixture
from ballast.models._folder_rope import read_rope
from ballast.models._model_types import COMMON, MODEL_TYPES, ModelType
from ballast.models._settings import Settings

_NAMES = {
    "embeddings": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "q": "layers.{}.self_attn.q_proj",
    "k": "layers.{}.self_attn.k_proj",
    "v": "layers.{}.self_attn.v_proj",
    "qkv": "layers.{}.self_attn.qkv_proj",
    "q_norm": "layers.{}.self_attn.q_norm",
    "k_norm": "layers.{}.self_attn.k_norm",
    "sinks": "layers.{}.self_attn.sinks",
    "attention_output": "layers.{}.self_attn.o_proj",
    "feed_forward_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "gate_up": "layers.{}.mlp.gate_up_proj",
    "down": "layers.{}.mlp.down_proj",
    "output_norm": "norm",
}
_POST_NORM_NAMES = {
    "attention_post_norm": "layers.{}.post_attention_layernorm",
    "feed_forward_norm": "layers.{}.pre_feedforward_layernorm",
    "feed_forward_post_norm": "layers.{}.post_feedforward_layernorm",
}
_ROOTS = ("model.", "", "language_model.model.", "model.language_model.")
_HEADS = ("lm_head", "language_model.lm_head")
_IDLE_TENSORS = ("*.rotary_emb.inv_freq", "*vision_tower.*", "*multi_modal_projector.*")

_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
}

_IDLE_KEYS = (
    # Where it came from, and how it is stored.
    *("_*", "architectures", "auto_map", "name_or_path", "model_name", "*dtype", "*_version"),
    *("transformers.js_config", "unsloth_*", "is_llama_config", "tokenizer_*", "vocab_size"),
    # Training.
    *("*dropout", "*_pdrop", "initializer_range", "pretraining_tp", "gradient_checkpointing"),
    *("finetuning_task", "problem_type", "id2label", "label2id", "num_labels"),
    # How transformers runs it, and what else it returns.
    *("use_cache", "cache_implementation", "attn_implementation", "chunk_size_feed_forward"),
    *("output_*", "return_dict", "torchscript", "use_bfloat16", "tf_legacy_loss", "is_decoder"),
    *("prefix", "task_specific_params", "tie_encoder_decoder", "cross_attention_hidden_size"),
    # Copies of other keys under names that transformers does not read.
    *("max_sequence_length", "sliding_window_size"),
    *_decoding.KEYS,
)
_IMAGE_KEYS = ("vision_config", "mm_tokens_per_image", "*_token_index")
# Published files have these, with the values at which they do nothing.
_SWITCHED_OFF = {
    "add_cross_attention": False,
    "attention_bias": False,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "is_causal": True,
    "is_encoder_decoder": False,
    "lm_head_bias": False,
    "mlp_bias": False,
    "pruned_heads": {},
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


def read_folder(file: ModelFile) -> Architecture:
    source = f"config.json of {file.path}"
    config = _text_config(Settings(file.document("config.json"), source))
    found = Settings(config, source).choice("model_type", *MODEL_TYPES)
    kind = MODEL_TYPES[found]
    config = {kind.aliases.get(key, key): value for key, value in config.items()}
    settings = Settings(COMMON | kind.defaults | config, source)
    settings.ignore("model_type", *_IDLE_KEYS)
    for key, value in {**_SWITCHED_OFF, **kind.fixed}.items():
        if key not in kind.defaults:
            settings.choice(key, value)
    architecture = _read(file, settings, kind)
    settings.finish()
    return architecture


def _text_config(settings: Settings) -> dict[str, Any]:
    """Gemma 3 that also sees images keeps its language model's keys one level down."""
    if settings.need("model_type", str) != "gemma3":
        return settings.as_dict()
    tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", bool, True)}
    config = {"model_type": "gemma3_text"} | settings.get("text_config", dict, {}) | tied
    settings.ignore(*_IDLE_KEYS, *_IMAGE_KEYS)
    settings.finish()
    return config


def _read(file: ModelFile, settings: Settings, kind: ModelType) -> Architecture:
    def own(key: str) -> float | None:
        return settings.get(key, float) if key in kind.defaults else None

    family = replace(FAMILIES[kind.family], activation=_activation(settings, kind))
    width = settings.positive("hidden_size", int)
    heads = settings.positive("num_attention_heads", int)
    head_size = settings.positive("head_dim", int, width // heads)
    rope, local_rope, length = read_rope(settings, kind.family, head_size)
    count = layer_count(settings, "num_hidden_layers", file)
    windows = _windows(settings, kind, count)
    mixture, routed, drafts = None, [False] * count, 0
    if "num_experts_per_tok" in kind.defaults:
        mixture, routed = read_mixture(settings, kind.family, count)
    if kind.family == "glm4moe":
        family = replace(family, head_norms=settings.get("use_qk_norm", bool, False))
        drafts = settings.get("num_nextn_predict_layers", int, 0)
    is_gemma = "query_pre_attn_scalar" in kind.defaults
    return Architecture(
        family=family,
        names=_names(file, settings, kind.family),
        layers=tuple(
            Layer(local_rope if window else rope, window, is_routed)
            for window, is_routed in zip(windows, routed, strict=True)
        ),
        width=width,
        heads=heads,
        kv_heads=settings.positive("num_key_value_heads", int, heads),
        head_size=head_size,
        feed_forward_width=settings.positive("intermediate_size", int),
        eps=settings.need("rms_norm_eps", float),
        trained_length=length,
        attention_scale=(
            settings.positive("query_pre_attn_scalar", float) ** -0.5 if is_gemma else None
        ),
        attention_cap=own("attn_logit_softcapping"),
        logit_cap=own("final_logit_softcapping"),
        norms_add_one=is_gemma,
        biased=_biased(settings, kind),
        idle_tensors=[
            *_IDLE_TENSORS,
            *draft_layers(count, drafts, "*layers.{}.*"),
            *(["*.bias"] if file.has_spare_biases else []),
        ],
        mixture=mixture,
        stack_suffixes=(".T" if kind.family == "gpt-oss" else "", "_bias"),
    )


def _activation(settings: Settings, kind: ModelType) -> str:
    if FAMILIES[kind.family].activation == "swiglu":
        return _ACTIVATIONS[settings.choice("hidden_act", *_ACTIVATIONS)]
    settings.ignore("hidden_act")  # Gemma's files have both, and this one is not read.
    names = dict.fromkeys(["gelu_pytorch_tanh", *_ACTIVATIONS])
    return _ACTIVATIONS[settings.choice("hidden_activation", *names)]


def _biased(settings: Settings, kind: ModelType) -> set[str]:
    parts = {"q", "k", "v"} if kind.family == "qwen2" else set()
    if kind.family == "qwen2moe" and settings.get("qkv_bias", bool):
        parts |= {"q", "k", "v"}
    if settings.get("attention_bias", bool):
        parts |= {"q", "k", "v"} | (set() if kind.family == "glm4moe" else {"attention_output"})
    if kind.family == "gpt-oss":
        parts |= {"router", "stacked_gate_up", "stacked_down"}
    if settings.get("mlp_bias", bool):
        parts |= {"gate", "up", "down"}
    return parts


def _names(file: ModelFile, settings: Settings, family: str) -> dict[str, str]:
    root = next((r for r in _ROOTS if file.optional_weight(f"{r}norm.weight")), _ROOTS[0])
    parts = _NAMES | (_POST_NORM_NAMES if FAMILIES[family].post_norms else {})
    names = {part: root + name for part, name in parts.items()} | mixture_names(file, root, family)
    names["output"] = next((h for h in _HEADS if file.optional_weight(f"{h}.weight")), _HEADS[0])
    if settings.get("tie_word_embeddings", bool):
        # Either of the two may be the one that was saved.
        for absent, present in (("output", "embeddings"), ("embeddings", "output")):
            if not file.optional_weight(f"{names[absent]}.weight"):
                names[absent] = names[present]
    return names


def _windows(settings: Settings, kind: ModelType, count: int) -> list[int | None]:
    if "sliding_window" not in kind.defaults:
        return [None] * count
    window = None
    if "use_sliding_window" in kind.defaults and not settings.get("use_sliding_window", bool):
        settings.get("sliding_window", int)
    elif "sliding_window" in settings:
        window = settings.positive("sliding_window", int)
    period = FAMILIES[kind.family].window_period
    windowed = [True] * count
    if "use_sliding_window" in kind.defaults:
        border = settings.get("max_window_layers", int, count)
        if kind.family == "qwen2moe":
            windowed = [index < border and index % 2 == 0 for index in range(count)]
        elif kind.family != "qwen3moe":
            windowed = [index >= border for index in range(count)]
    elif period:
        if kind.family == "gemma3":
            period = settings.positive("sliding_window_pattern", int, period)
        windowed = windowed_by_period(count, period)
    windows_all = kind.family in ("phi3", "qwen3moe") or kind is MODEL_TYPES["mixtral"]
    if not windows_all and "layer_types" in settings:
        windowed = _listed_windows(settings, count, window)
    return [window if each else None for each in windowed]


def _listed_windows(settings: Settings, count: int, window: int | None) -> list[bool]:
    types = settings.items("layer_types", str) or []
    if len(types) != count:
        raise settings.malformed("layer_types", f"a list of {count} layers")
    known = {"full_attention", "sliding_attention"} if window else {"full_attention"}
    if not known.issuperset(types):
        raise settings.refusal("layer_types", f"the model has no {min(set(types) - known)}")
    return [each == "sliding_attention" for each in types]
