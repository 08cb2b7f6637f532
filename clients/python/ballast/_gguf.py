"""Writes GGUF files, so that the demo, the tests and the benchmarks need no download."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ballast import _tensors

_VERSION = 3
_ALIGNMENT = 32
_TENSOR_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "q4_k": 12, "q6_k": 14, "bf16": 30}
_SCALAR_TYPES = {"uint16": 2, "uint32": 4, "int32": 5, "float32": 6, "bool": 7}
_STRING, _ARRAY = 8, 9


class Blocks(NamedTuple):
    """A tensor as raw bytes."""

    data: bytes | memoryview
    dtype: str
    shape: Sequence[int]


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value: Any) -> tuple[int, bytes]:
    """Its type and bytes. Python's numbers take 32 bits, and NumPy's their own type."""
    if isinstance(value, str):
        return _STRING, _string(value)
    if isinstance(value, list):
        items = [_value(item) for item in value]
        head = struct.pack("<IQ", items[0][0] if items else _STRING, len(items))
        return _ARRAY, head + b"".join(data for _, data in items)
    narrowed: dict[type, Any] = {int: np.uint32, float: np.float32}
    scalar = np.asarray(value, narrowed.get(type(value)))
    return _SCALAR_TYPES[scalar.dtype.name], scalar.tobytes()


def _blocks(tensor: Blocks | NDArray[Any]) -> Blocks:
    if isinstance(tensor, Blocks):
        return tensor
    array = _tensors.as_numpy(tensor)
    return Blocks(_tensors.raw_bytes(array), _tensors.dtype_of(array), array.shape)


def write(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Blocks | NDArray[Any]],
    metadata: Mapping[str, object] | None = None,
) -> None:
    metadata = metadata or {}
    blocks = {name: _blocks(tensor) for name, tensor in tensors.items()}
    header = bytearray(b"GGUF" + struct.pack("<IQQ", _VERSION, len(blocks), len(metadata)))
    for key, value in metadata.items():
        kind, encoded = _value(value)
        header += _string(key) + struct.pack("<I", kind) + encoded
    offset = 0
    for name, (data, dtype, shape) in blocks.items():
        layout = f"<I{len(shape)}QIQ"
        header += _string(name)
        header += struct.pack(layout, len(shape), *reversed(shape), _TENSOR_TYPES[dtype], offset)
        offset += len(data) + -len(data) % _ALIGNMENT
    with Path(path).open("wb") as file:
        for part in (header, *(tensor.data for tensor in blocks.values())):
            file.write(part)
            file.write(bytes(-len(part) % _ALIGNMENT))
