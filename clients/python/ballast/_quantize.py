"""Rounds matrices to Q8_0 or Q4_0 with the gguf package, refusing values that they cannot hold."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ballast._errors import invalid
from ballast._gguf import Blocks

BLOCK_VALUES = 32
_LARGEST_STEP = {"q8_0": 127, "q4_0": 8}  # Times a block's F16 scale.
FORMATS = tuple(_LARGEST_STEP)


def quantize(matrix: NDArray[Any], dtype: str) -> Blocks:
    """`matrix`, whose rows are whole blocks, in one of `FORMATS`."""
    values = matrix.astype(np.float32, copy=False)
    peak = np.abs(values).max(initial=0)
    if not peak <= _LARGEST_STEP[dtype] * float(np.finfo(np.float16).max):
        raise invalid(f"{dtype} cannot hold a weight of {peak}")
    # A block of denormals overflows on its way to a scale of 0, which is right for it.
    with np.errstate(over="ignore", invalid="ignore"):
        rows = gguf.quantize(values, gguf.GGMLQuantizationType[dtype.upper()])
    return Blocks(rows.tobytes(), dtype, matrix.shape)


def dequantize(blocks: Blocks) -> NDArray[np.float64]:
    """The values that `blocks` stand for."""
    return np.asarray(gguf.dequantize(blocks.rows(), blocks.kind), np.float64)
