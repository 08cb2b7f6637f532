"""A Hugging Face folder in the shape of a Llama, with random 16-bit weights."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from random_llama import HEAD_SIZE, Shape
from safetensors.numpy import save_file

_FRESH_VALUES = 1_000_003  # Then they repeat; being prime, never in step with the rows.


def write(folder: Path, shape: Shape, dtype: str = "float16") -> None:
    kind = np.float16 if dtype == "float16" else ml_dtypes.bfloat16
    random = np.random.default_rng(0)
    width, hidden, keys = shape.width, shape.hidden, shape.kv_heads * HEAD_SIZE
    ones = np.ones(width, kind)
    shards: dict[str, str] = {}

    def matrix(rows: int, columns: int) -> NDArray[Any]:
        values = random.standard_normal(_FRESH_VALUES) / math.sqrt(columns)
        return np.resize(values.astype(kind), (rows, columns))

    def save(shard: str, prefix: str, tensors: dict[str, NDArray[Any]]) -> None:
        named = {f"{prefix}{name}.weight": tensor for name, tensor in tensors.items()}
        save_file(named, folder / f"{shard}.safetensors")
        shards.update(dict.fromkeys(named, f"{shard}.safetensors"))

    folder.mkdir()
    table = matrix(shape.vocabulary, width)
    save("ends", "", {"model.embed_tokens": table, "model.norm": ones, "lm_head": table})
    layer = {
        "input_layernorm": ones,
        "self_attn.q_proj": matrix(width, width),
        "self_attn.k_proj": matrix(keys, width),
        "self_attn.v_proj": matrix(keys, width),
        "self_attn.o_proj": matrix(width, width),
        "post_attention_layernorm": ones,
        "mlp.gate_proj": matrix(hidden, width),
        "mlp.up_proj": matrix(hidden, width),
        "mlp.down_proj": matrix(width, hidden),
    }
    for index in range(shape.layers):
        save(f"layer-{index}", f"model.layers.{index}.", layer)

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": dtype,
        "vocab_size": shape.vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
