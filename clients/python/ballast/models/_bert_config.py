"""Reads the config.json of the BERT family. Each key is applied, has no effect, or is refused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ballast.models._settings import Settings


class Family(NamedTuple):
    """What a family calls its settings and its parts."""

    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    width: str = "hidden_size"
    inner_width: str = "intermediate_size"
    activation: str = "hidden_act"
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    has_types: bool = True
    head: tuple[str, str, str] = ("{root}pooler.dense", "tanh", "classifier")
    """A classifier's Linear, activation and Linear."""


_ROBERTA = Family(head=("classifier.dense", "tanh", "classifier.out_proj"))
FAMILIES = {
    "bert": Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Family(
        layers="n_layers",
        heads="n_heads",
        width="dim",
        inner_width="hidden_dim",
        activation="activation",
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
        has_types=False,
        head=("pre_classifier", "relu", "classifier"),
    ),
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_NO_EFFECT = {
    "where it came from": """
        _name_or_path name_or_path _commit_hash transformers_version transformers.js_config dtype
        torch_dtype unsloth_* language model_name finetuning_task task_specific_params""",
    "read by the callers": "architectures tokenizer_class",
    "training": """
        *dropout* initializer_range gradient_checkpointing problem_type sinusoidal_pos_embds""",
    "how to run it, and what to return": """
        _attn_implementation* attn_implementation chunk_size_feed_forward output_* return_dict*
        torchscript use_bfloat16 use_cache tf_legacy_loss""",
    "heads, whose tensors have their sizes": """
        *num_labels id2label label2id tie_weights_ tie_word_embeddings tie_encoder_decoder
        sbert_ce_default_activation_function sentence_transformers""",
    "TensorFlow's BERT, which transformers never read": "directionality pooler_*",
    "generating": """
        *_token_id *_token_ids bad_words_ids *suppress_tokens do_sample early_stopping
        *_penalty max_length min_length *no_repeat_ngram_size num_beam* num_return_sequences
        prefix remove_invalid_values temperature top_k top_p typical_p""",
}
_EPSILON = 1e-12


@dataclass(frozen=True)
class BertConfig:
    family: Family
    layers: int
    heads: int
    activation: str
    epsilon: float
    causal: bool
    padding_id: int | None
    """RoBERTa counts positions from after this id, and does not count that token."""


def read_config(config: Settings) -> BertConfig:
    """Takes all but the sizes, which the caller compares with the tensors."""
    name = config.choice("model_type", *FAMILIES)
    family = FAMILIES[name]
    config.choice("position_embedding_type", "absolute")
    config.choice("add_cross_attention", False)
    config.choice("is_encoder_decoder", False)
    config.section("pruned_heads")
    config.ignore(*" ".join(_NO_EFFECT.values()).split())
    if name == "distilbert":  # Its code has these built in.
        config.ignore("layer_norm_eps", "is_decoder", "hidden_act")
        epsilon, causal = _EPSILON, False
    else:
        epsilon = config.get("layer_norm_eps", float, _EPSILON)
        causal = config.get("is_decoder", bool, False)
    return BertConfig(
        family=family,
        layers=config.need(family.layers, int),
        heads=config.need(family.heads, int),
        activation=_ACTIVATIONS[config.choice(family.activation, *_ACTIVATIONS)],
        epsilon=epsilon,
        causal=causal,
        padding_id=config.get("pad_token_id", int, 1) if family is _ROBERTA else None,
    )
