"""A Hugging Face folder in the shape of a Llama, with random weights in 16 bits or in FP8."""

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

FRESH_VALUES = 1_000_003  # Then they repeat; being prime, never in step with the rows.
_FP8_BLOCK = 128
_FP8_DEVIATION = 100  # Of a code, as when a block's largest value becomes 448.


def write(folder: Path, shape: Shape, dtype: str = "float16", *, fp8: bool = False) -> None:
    """With `fp8`, the layers' matrices are in FP8, with a scale for each block."""
    kind = np.float16 if dtype == "float16" else ml_dtypes.bfloat16
    random = np.random.default_rng(0)
    width, hidden, keys = shape.width, shape.hidden, shape.kv_heads * HEAD_SIZE
    ones = np.ones(width, kind)
    shards: dict[str, str] = {}

    def matrix(rows: int, columns: int) -> NDArray[Any]:
        values = random.standard_normal(FRESH_VALUES) / math.sqrt(columns)
        return np.resize(values.astype(kind), (rows, columns))

    def linear(name: str, rows: int, columns: int) -> dict[str, NDArray[Any]]:
        if not fp8:
            return {f"{name}.weight": matrix(rows, columns)}
        codes = (_FP8_DEVIATION * random.standard_normal(FRESH_VALUES)).clip(-448, 448)
        blocks = math.ceil(rows / _FP8_BLOCK), math.ceil(columns / _FP8_BLOCK)
        scales = random.uniform(0.8, 1.2, blocks) / _FP8_DEVIATION / math.sqrt(columns)
        return {
            f"{name}.weight": np.resize(codes.astype(ml_dtypes.float8_e4m3fn), (rows, columns)),
            f"{name}.weight_scale_inv": scales.astype(np.float32),
        }

    def save(shard: str, prefix: str, tensors: dict[str, NDArray[Any]]) -> None:
        named = {prefix + name: tensor for name, tensor in tensors.items()}
        save_file(named, folder / f"{shard}.safetensors")
        shards.update(dict.fromkeys(named, f"{shard}.safetensors"))

    folder.mkdir()
    table = matrix(shape.vocabulary, width)
    ends = {"model.embed_tokens.weight": table, "model.norm.weight": ones, "lm_head.weight": table}
    save("ends", "", ends)
    layer = {
        "input_layernorm.weight": ones,
        **linear("self_attn.q_proj", width, width),
        **linear("self_attn.k_proj", keys, width),
        **linear("self_attn.v_proj", keys, width),
        **linear("self_attn.o_proj", width, width),
        "post_attention_layernorm.weight": ones,
        **linear("mlp.gate_proj", hidden, width),
        **linear("mlp.up_proj", hidden, width),
        **linear("mlp.down_proj", width, hidden),
    }
    for index in range(shape.layers):
        save(f"layer-{index}", f"model.layers.{index}.", layer)

    config: dict[str, Any] = {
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
    if fp8:
        method = {"quant_method": "fp8", "activation_scheme": "dynamic"}
        config["quantization_config"] = {**method, "weight_block_size": [_FP8_BLOCK] * 2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
