"""Hands tensors to the gguf package, so that the demo, tests and benchmarks need no download."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from ballast import _tensors


class Blocks(NamedTuple):
    """A tensor as raw bytes."""

    data: bytes | memoryview
    dtype: str
    shape: Sequence[int]

    @property
    def kind(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.dtype.upper()]

    def rows(self) -> NDArray[np.uint8]:
        """The bytes in the shape that gguf takes: each row of values is a row of bytes."""
        shape = gguf.quant_shape_to_byte_shape(self.shape, self.kind)
        return np.frombuffer(self.data, np.uint8).reshape(shape)


def _blocks(tensor: Blocks | NDArray[Any]) -> Blocks:
    if isinstance(tensor, Blocks):
        return tensor
    array = _tensors.as_numpy(tensor)
    return Blocks(_tensors.raw_bytes(array), _tensors.dtype_of(array), array.shape)


def _value_type(value: object) -> gguf.GGUFValueType:
    """Python's numbers take 32 bits, and NumPy's their own type."""
    if isinstance(value, np.number | np.bool_):
        return gguf.GGUFValueType[value.dtype.name.upper()]
    if type(value) is int and value >= 0:
        return gguf.GGUFValueType.UINT32
    return gguf.GGUFValueType.get_type(value)


def write(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Blocks | NDArray[Any]],
    metadata: Mapping[str, object] | None = None,
) -> None:
    with closing(gguf.GGUFWriter(path, arch="")) as writer:
        for key, value in (metadata or {}).items():
            items = _value_type(value[0]) if isinstance(value, list) and value else None
            writer.add_key_value(key, value, _value_type(value), items)
        for name, tensor in tensors.items():
            blocks = _blocks(tensor)
            writer.add_tensor(name, blocks.rows(), raw_dtype=blocks.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
