"""Converts between arrays, NumPy's or PyTorch's, and the wire's types and bytes.

PyTorch is never imported here: whoever passes one of its tensors has done that already.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ballast._errors import invalid
from ballast.v1 import tensor_pb2

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor."""

_NUMBERS = {
    name.removeprefix("DATA_TYPE_").lower(): number
    for name, number in tensor_pb2.DataType.items()
    if number != tensor_pb2.DATA_TYPE_UNSPECIFIED
}
_NAMES = {number: name for name, number in _NUMBERS.items()}

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype("<f2"),
    "f32": np.dtype("<f4"),
    "f64": np.dtype("<f8"),
    "c64": np.dtype("<c8"),
    "bool": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8_e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "f8_e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_NAMES_OF_NUMPY = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
_VALUE_DTYPES = ("f32", "f16", "bf16", "i32", "i64", "bool")


def dtype_number(name: str | None) -> Any:
    """The `DataType` of a name such as "q4_k", unspecified for None."""
    if name is None:
        return tensor_pb2.DATA_TYPE_UNSPECIFIED
    if name not in _NUMBERS:
        raise invalid(f"unknown dtype {name!r}: choose from {', '.join(_NUMBERS)}")
    return _NUMBERS[name]


def dtype_name(number: int) -> str:
    return _NAMES.get(number, f"dtype {number}")


def dtype_of(array: NDArray[Any]) -> str:
    if array.dtype not in _NAMES_OF_NUMPY:
        raise invalid(f"an array of {array.dtype} cannot be sent")
    return _NAMES_OF_NUMPY[array.dtype]


def wire_type(dtype: str, shape: Sequence[int]) -> tensor_pb2.TensorType:
    return tensor_pb2.TensorType(dtype=dtype_number(dtype), shape=shape)


def first_torch_tensor(candidates: Iterable[object]) -> Any:
    """The first of `candidates` that is a PyTorch tensor, or None."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    return next((item for item in candidates if isinstance(item, torch.Tensor)), None)


def as_numpy(data: object) -> NDArray[Any]:
    """`data` in little-endian, row-major order, copied only if need be."""
    if type(data) is not np.ndarray and first_torch_tensor([data]) is not None:
        data = _from_torch(data)
    array = np.asarray(data, order="C")
    if array.dtype.byteorder == ">":
        return array.astype(array.dtype.newbyteorder("<"))
    return array


def as_value(data: object, declared: str | None = None) -> NDArray[Any]:
    """`data` as something to compute with. A Python list or number takes the `declared` dtype."""
    if declared is not None and (isinstance(data, list | tuple) or type(data) in (int, float)):
        return _from_list(data, declared)
    array = as_numpy(data)
    if _NAMES_OF_NUMPY.get(array.dtype) not in _VALUE_DTYPES:
        hint = "; to round it, use .astype('float32')" if array.dtype == np.float64 else ""
        raise invalid(f"an operand is {array.dtype}, not one of {', '.join(_VALUE_DTYPES)}{hint}")
    return array


def raw_bytes(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def from_bytes(data: bytearray, offset: int, kind: tensor_pb2.TensorType) -> NDArray[Any]:
    """A view of the tensor at `offset`, or a copy where that would be misaligned."""
    dtype = NUMPY_DTYPES[_NAMES[kind.dtype]]
    shape = tuple(kind.shape)
    array = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
    return array.copy() if offset % dtype.itemsize else array


def to_torch(array: NDArray[Any], like: Any) -> Any:
    """`array` as a PyTorch tensor on the device of `like`."""
    torch = sys.modules["torch"]
    if array.dtype == NUMPY_DTYPES["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(like.device)
    return torch.from_numpy(array).to(like.device)


def _from_torch(tensor: Any) -> Any:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.numpy()
    # NumPy lacks the type, so its bits cross as integers.
    bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return tensor.view(bits).numpy().view(getattr(ml_dtypes, name))


def _from_list(data: object, dtype: str) -> NDArray[Any]:
    given = np.asarray(data)
    array = given.astype(NUMPY_DTYPES[dtype])
    if array.dtype.kind in "ib" and (array != given).any():
        raise invalid(f"{given[array != given][0]} is not a value of {dtype}")
    return array
