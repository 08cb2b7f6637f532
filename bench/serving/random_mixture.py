"""A GGUF file in the shape of a Qwen3 mixture of experts, with random weights in Q4_K_M."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from random_llama import HEAD_SIZE, matrix

from ballast import _gguf

# The layers would otherwise drown a token's embedding in what all tokens have in common, and all
# would choose the same few experts.
_EMBEDDING_DEVIATION = 16
_TENSORS_A_LAYER = 7


@dataclass(frozen=True)
class MixtureShape:
    """By default, that of Qwen3-30B-A3B."""

    layers: int = 48
    width: int = 2048
    heads: int = 32
    kv_heads: int = 4
    experts: int = 128
    chosen: int = 8
    hidden: int = 768
    vocabulary: int = 151936


def write(path: Path, shape: MixtureShape) -> None:
    random = np.random.default_rng(0)
    width, hidden, experts = shape.width, shape.hidden, shape.experts
    queries, keys = shape.heads * HEAD_SIZE, shape.kv_heads * HEAD_SIZE
    spare_rows = shape.layers * _TENSORS_A_LAYER
    first_rows = itertools.count()

    @functools.cache
    def pool(dtype: str, rows: int, columns: int) -> NDArray[np.uint8]:
        return matrix(random, dtype, rows + spare_rows, columns).rows()

    def view(dtype: str, *sizes: int) -> _gguf.Blocks:
        """Tensors of one type share their memory here, and each begins at another row."""
        rows, first = math.prod(sizes[:-1]), next(first_rows)
        return _gguf.Blocks(pool(dtype, rows, sizes[-1])[first : first + rows].data, dtype, sizes)

    ones = np.ones(width, np.float32)
    tensors: dict[str, _gguf.Blocks | NDArray[np.float32]] = {
        "token_embd": matrix(random, "q4_k", shape.vocabulary, width, _EMBEDDING_DEVIATION),
        "output_norm": ones,
        "output": matrix(random, "q6_k", shape.vocabulary, width),
    }
    for layer in range(shape.layers):
        finer = "q6_k" if layer % 2 == 0 else "q4_k"
        parts: dict[str, _gguf.Blocks | NDArray[np.float32]] = {
            "attn_norm": ones,
            "attn_q": view("q4_k", queries, width),
            "attn_k": view("q4_k", keys, width),
            "attn_v": view(finer, keys, width),
            "attn_q_norm": ones[:HEAD_SIZE],
            "attn_k_norm": ones[:HEAD_SIZE],
            "attn_output": view("q4_k", width, queries),
            "ffn_norm": ones,
            "ffn_gate_inp": random.normal(0, width**-0.5, (experts, width)).astype(np.float32),
            "ffn_gate_exps": view("q4_k", experts, hidden, width),
            "ffn_up_exps": view("q4_k", experts, hidden, width),
            "ffn_down_exps": view(finer, experts, width, hidden),
        }
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in parts.items()}
    settings = {
        "block_count": shape.layers,
        "context_length": 40960,
        "embedding_length": width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": experts,
        "expert_used_count": shape.chosen,
        "expert_feed_forward_length": hidden,
    }
    metadata: dict[str, object] = {"general.architecture": "qwen3moe"}
    metadata |= {f"qwen3moe.{name}": value for name, value in settings.items()}
    _gguf.write(path, {f"{name}.weight": tensor for name, tensor in tensors.items()}, metadata)
