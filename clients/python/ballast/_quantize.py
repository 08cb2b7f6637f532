"""Rounds matrices to Q8_0 or Q4_0: blocks of 32 small integers that share an F16 scale."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ballast._errors import invalid
from ballast._gguf import Blocks

BLOCK_VALUES = 32
FORMATS = ("q8_0", "q4_0")


def quantize(matrix: NDArray[Any], dtype: str) -> Blocks:
    """`matrix`, whose rows are whole blocks, in one of `FORMATS`."""
    values = matrix.astype(np.float32).reshape(-1, BLOCK_VALUES)
    peaks = np.take_along_axis(values, np.abs(values).argmax(axis=1, keepdims=True), axis=1)
    # Q4_0 runs from -8 to 7, so its scale's sign puts the peak at the longer end.
    exact = np.abs(peaks) / 127 if dtype == "q8_0" else peaks / -8
    if not (np.abs(exact) <= np.finfo(np.float16).max).all():
        raise invalid(f"{dtype} cannot hold a weight of {np.abs(peaks).max()}")
    scales = exact.astype("<f2")
    steps = np.rint(np.divide(values, scales, out=np.zeros_like(values), where=scales != 0))
    if dtype == "q8_0":
        codes = steps.clip(-127, 127).astype(np.int8).view(np.uint8)
    else:
        low, high = np.split((steps.clip(-8, 7) + 8).astype(np.uint8), 2, axis=1)
        codes = low | high << 4
    return Blocks(np.hstack([scales.view(np.uint8), codes]).tobytes(), dtype, matrix.shape)


def dequantize(blocks: Blocks) -> NDArray[np.float64]:
    """The values that the result of `quantize` stands for."""
    code_bytes = BLOCK_VALUES if blocks.dtype == "q8_0" else BLOCK_VALUES // 2
    rows = np.frombuffer(blocks.data, [("scale", "<f2", (1,)), ("codes", "u1", (code_bytes,))])
    codes = rows["codes"]
    if blocks.dtype == "q8_0":
        steps = codes.astype(np.int8)
    else:
        steps = np.hstack([codes & 15, codes >> 4]).astype(np.int8) - 8
    values: NDArray[np.float64] = rows["scale"].astype(np.float64) * steps
    return values.reshape(blocks.shape)
