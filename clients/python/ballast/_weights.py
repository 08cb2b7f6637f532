"""The client's calls that manage weights."""

from __future__ import annotations

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ballast import _tensors
from ballast._connection import Connection
from ballast._errors import Error, invalid
from ballast._framing import CHUNK_BYTES, frame
from ballast._records import Loaded, WeightInfo, weight_info
from ballast._replicas import Replicas
from ballast._tensors import Array
from ballast.v1 import tensor_pb2, weights_pb2

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all."""


def describe(
    data: Array, dtype: str | None, shape: Sequence[int] | None
) -> tuple[memoryview, str, Sequence[int]]:
    """The bytes, dtype and shape of what `Client.upload` is given."""
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data)
        raw = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    else:
        array = _tensors.as_numpy(data)
        raw, own = _tensors.raw_bytes(array), _tensors.dtype_of(array)
        if dtype in (None, own):
            return raw, own, array.shape if shape is None else shape
        if own != "u8":
            raise invalid(f"the array is {own}, not {dtype}: an upload is never converted")
    if dtype is None or shape is None:
        raise invalid("raw bytes need a dtype and a shape")
    return raw, dtype, shape


def checksum(raw: memoryview, dtype: str, shape: Sequence[int]) -> str:
    digest = hashlib.sha256(f"{dtype}[{','.join(map(str, shape))}]\n".encode())
    digest.update(raw)
    return digest.hexdigest()


def weight_name(weight: object) -> str:
    """`weight`, if it is a name."""
    if isinstance(weight, str):
        return weight
    if isinstance(weight, WeightInfo):
        hint = "use its .name"
    elif isinstance(weight, list | tuple | set) and all(isinstance(w, str) for w in weight):
        hint = "give each name as an argument of its own"
    else:
        hint = "upload it first"
    raise invalid(f"a weight is given by name, not as {type(weight).__name__}: {hint}")


def _listed(names: str | Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def _selector(
    names: Sequence[str], prefix: str | None, device: str | None
) -> weights_pb2.WeightSelector:
    return weights_pb2.WeightSelector(names=map(weight_name, names), prefix=prefix, device=device)


def _upload_messages(
    header: dict[str, Any], raw: memoryview, progress: Progress | None
) -> Iterator[bytes]:
    head = weights_pb2.UploadWeightRequest(header=header).SerializeToString()
    for count, message in enumerate(frame(head, [raw], mark_more=False), 1):
        yield message
        if progress:
            progress(min(count * CHUNK_BYTES, len(raw)), len(raw))


def _collect(parts: Iterator[weights_pb2.LoadWeightsResponse], progress: Progress | None) -> Loaded:
    loaded = Loaded()
    documents: defaultdict[str, bytearray] = defaultdict(bytearray)
    for part in parts:
        if progress and part.total_bytes:
            progress(part.loaded_bytes, part.total_bytes)
        loaded += map(weight_info, part.weights)
        loaded.skipped.update((tensor.name, tensor.reason) for tensor in part.skipped)
        loaded.prefixes += part.prefixes
        loaded.settings_version += part.settings_version
        for document in part.documents:
            documents[document.name] += document.data
    loaded.metadata = json.loads(documents.pop("metadata", b"{}")) or {}
    loaded.files = {name: bytes(data) for name, data in documents.items()}
    return loaded


class Weights:
    """Calls that change weights go to every replica. Those that look need them to agree.

    `delete`, `pin`, `unpin`, `prefetch` and `evict` take weights by name, by prefix ("" is all) or
    both, on every device unless one is given, and return how many they took.
    """

    _replicas: Replicas

    def upload(
        self,
        name: str,
        data: Array,
        dtype: str | None = None,
        shape: Sequence[int] | None = None,
        *,
        pin: bool = False,
        device: str | Sequence[str] | None = None,
        reuse: bool = False,
        private: bool = False,
        progress: Progress | None = None,
    ) -> WeightInfo:
        """Makes a weight, or replaces one atomically.

        Args:
            data: An array; or raw bytes (or an array of uint8), with their `dtype` and `shape`.
            device: One or several. By default those that have this name, or else the first.
            reuse: Compute a checksum, and send nothing if the server has a weight that matches.
            private: For this token alone, as every upload of a `compute` token is.
        """
        raw, dtype, shape = describe(data, dtype, shape)
        header = {
            "name": name,
            "type": _tensors.wire_type(dtype, shape),
            "devices": _listed(device),
            "pin": pin,
            "private": private,
            "sha256": checksum(raw, dtype, shape) if reuse else None,
        }

        def attempt(connection: Connection) -> weights_pb2.UploadWeightResponse:
            if reuse:
                request = weights_pb2.UploadWeightRequest(header={**header, "reuse": True})
                try:
                    return connection.upload([request.SerializeToString()])
                except Error as error:
                    if error.reason != "weight_not_found":
                        raise
            return connection.upload(_upload_messages(header, raw, progress))

        return weight_info(self._replicas.on_all(attempt)[0].weights[0])

    def load(
        self,
        path: str | os.PathLike[str],
        prefix: str = "",
        *,
        tensors: str | Sequence[str] | None = None,
        pin: bool = False,
        device: str | Sequence[str] | None = None,
        replace: bool = False,
        quantize: str | None = None,
        keep: str | Sequence[str] | None = None,
        raw: bool = False,
        private: bool = False,
        validate_only: bool = False,
        progress: Progress | None = None,
    ) -> Loaded:
        """Loads a GGUF file, a safetensors file or a model's folder from the server's disk.

        Args:
            path: Under one of the server's weights roots, or relative to one.
            prefix: Put before each tensor's name.
            tensors: Names, or patterns with * and ?. By default all.
            device: As for `upload`.
            replace: Take names over from another file or an upload, instead of failing.
            quantize: "q8_0" or "q4_0", for each float matrix whose rows are a multiple of 32.
            keep: Names or patterns of tensors that `quantize` leaves as they are.
            raw: Take a quantized folder's tensors as they are stored, not as whole weights.
            private: For this token alone. A `compute` token may load a LoRA adapter so.
            validate_only: Only report what the file holds.
        """
        request = weights_pb2.LoadWeightsRequest(
            path=os.fspath(path),
            prefix=prefix,
            tensors=_listed(tensors),
            devices=_listed(device),
            pin=pin,
            replace=replace,
            quantize=_tensors.dtype_number(quantize),
            keep=_listed(keep),
            raw=raw,
            private=private,
            validate_only=validate_only,
        )
        return self._load(request, progress)

    def _load(self, request: weights_pb2.LoadWeightsRequest, progress: Progress | None) -> Loaded:
        def attempt(connection: Connection) -> Loaded:
            return _collect(connection.receive(request, weights_pb2.LoadWeightsResponse), progress)

        replicas = self._replicas
        return replicas.on_any(attempt) if request.validate_only else replicas.on_all(attempt)[0]

    def weights(self, prefix: str = "", *, device: str | None = None) -> list[WeightInfo]:
        """The weights whose names start with `prefix`, by name and then device."""
        request = weights_pb2.ListWeightsRequest(prefix=prefix, device=device)
        return [weight_info(weight) for weight in self._replicas.listed(request)]

    def weight(self, name: str, *, device: str | None = None) -> WeightInfo:
        request = weights_pb2.GetWeightRequest(name=weight_name(name), device=device)
        response = self._replicas.on_holder(
            name, lambda c: c.call(request, weights_pb2.GetWeightResponse)
        )
        return weight_info(response.weight)

    def read(self, name: str, *, device: str | None = None) -> bytes:
        """The weight's original bytes."""
        data, _ = self._read(weights_pb2.ReadWeightRequest(name=weight_name(name), device=device))
        return bytes(data)

    def dequantize(self, name: str, *, device: str | None = None) -> NDArray[np.float32]:
        """The weight's values."""
        request = weights_pb2.ReadWeightRequest(name=weight_name(name), device=device, decode=True)
        data, kind = self._read(request)
        return _tensors.from_bytes(data, 0, kind)

    def delete(self, *names: str, prefix: str | None = None, device: str | None = None) -> int:
        """Removes weights. Calls that are using them finish."""
        return self._replicas.delete(_selector(names, prefix, device))

    def pin(self, *names: str, prefix: str | None = None, device: str | None = None) -> int:
        """Makes weights resident, and keeps them so."""
        return self._change("PinWeights", names, prefix, device)

    def unpin(self, *names: str, prefix: str | None = None, device: str | None = None) -> int:
        """Lets weights be evicted again."""
        return self._change("UnpinWeights", names, prefix, device)

    def prefetch(self, *names: str, prefix: str | None = None, device: str | None = None) -> int:
        """Makes evicted weights resident now, ahead of their use."""
        return self._change("PrefetchWeights", names, prefix, device)

    def evict(self, *names: str, prefix: str | None = None, device: str | None = None) -> int:
        """Frees the device memory of weights that can be restored. Their next use restores them."""
        return self._change("EvictWeights", names, prefix, device)

    def _read(
        self, request: weights_pb2.ReadWeightRequest
    ) -> tuple[bytearray, tensor_pb2.TensorType]:
        def attempt(connection: Connection) -> tuple[bytearray, tensor_pb2.TensorType]:
            data, kind = bytearray(), tensor_pb2.TensorType()
            for part in connection.receive(request, weights_pb2.ReadWeightResponse):
                kind.MergeFrom(part.type)
                data += part.data
            return data, kind

        return self._replicas.on_holder(request.name, attempt)

    def _change(
        self, method: str, names: Sequence[str], prefix: str | None, device: str | None
    ) -> int:
        selector = _selector(names, prefix, device)
        request = getattr(weights_pb2, f"{method}Request")(selector=selector)
        response = getattr(weights_pb2, f"{method}Response")
        return max(self._replicas.on_all(lambda c: int(c.call(request, response).count)))
