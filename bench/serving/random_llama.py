"""A GGUF file in the shape of a Llama or a Qwen3, with random weights in the Q4_K_M mix."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ballast import _gguf

_BLOCK_VALUES = 256
_BLOCK_BYTES = {"q4_k": 144, "q6_k": 210}
_FRESH_BLOCKS = 65521  # Then they repeat; being prime, never in step with the rows.
HEAD_SIZE = 128


@dataclass(frozen=True)
class Shape:
    """By default, that of Llama 3 8B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    vocabulary: int = 128256
    architecture: str = "llama"
    head_size: int = HEAD_SIZE

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return max(self.heads // 4, 1)


def _halves(*values: float) -> NDArray[np.uint8]:
    return np.array(values, "<f2").view(np.uint8)


def matrix(
    random: np.random.Generator, dtype: str, rows: int, columns: int, spread: float | None = None
) -> _gguf.Blocks:
    """Random bytes, scaled to a deviation of `spread`, or a variance of 1 / columns."""
    blocks = random.integers(0, 256, (_FRESH_BLOCKS, _BLOCK_BYTES[dtype]), np.uint8)
    spread = spread or 1 / math.sqrt(columns)
    if dtype == "q4_k":
        blocks[:, :4] = _halves(spread / 260, 7.5 * spread / 260)
    else:
        blocks[:, -2:] = _halves(spread / 1370)
    size = rows * columns // _BLOCK_VALUES * _BLOCK_BYTES[dtype]
    return _gguf.Blocks(np.resize(blocks, size).data, dtype, (rows, columns))


def write(path: Path, shape: Shape) -> None:
    random = np.random.default_rng(0)
    width, hidden, kv_heads = shape.width, shape.hidden, shape.kv_heads
    ones = np.ones(width, np.float32)
    tensors: dict[str, _gguf.Blocks | NDArray[np.float32]] = {
        "token_embd": matrix(random, "q4_k", shape.vocabulary, width),
        "output_norm": ones,
        "output": matrix(random, "q6_k", shape.vocabulary, width),
    }
    for layer in range(shape.layers):
        finer = "q6_k" if layer % 2 == 0 else "q4_k"
        matrices = {
            "attn_q": ("q4_k", width, width),
            "attn_k": ("q4_k", kv_heads * shape.head_size, width),
            "attn_v": (finer, kv_heads * shape.head_size, width),
            "attn_output": ("q4_k", width, width),
            "ffn_gate": ("q4_k", hidden, width),
            "ffn_up": ("q4_k", hidden, width),
            "ffn_down": (finer, width, hidden),
        }
        tensors |= {f"blk.{layer}.{name}": matrix(random, *of) for name, of in matrices.items()}
        tensors |= {f"blk.{layer}.{name}": ones for name in ("attn_norm", "ffn_norm")}
        if shape.architecture == "qwen3":
            tensors |= {f"blk.{layer}.attn_{part}_norm": ones[: shape.head_size] for part in "qk"}
    settings = {
        "block_count": shape.layers,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
    }
    metadata: dict[str, object] = {"general.architecture": shape.architecture}
    metadata |= {f"{shape.architecture}.{name}": value for name, value in settings.items()}
    _gguf.write(path, {f"{name}.weight": tensor for name, tensor in tensors.items()}, metadata)
