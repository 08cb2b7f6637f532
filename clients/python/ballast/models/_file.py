"""A model's file on the server: what it says, and the names of its weights."""

from __future__ import annotations

import json
import os
from typing import Any

import grpc

from ballast._client import Client
from ballast._errors import Error, invalid
from ballast._weights import Progress


def unsupported(message: str) -> Error:
    return Error(grpc.StatusCode.UNIMPLEMENTED, message)


class ModelFile:
    """Only looks at the file until `load` is called, so that an unusable model loads nothing."""

    def __init__(
        self, client: Client, path: str | os.PathLike[str], prefix: str | None, device: str | None
    ) -> None:
        self.path = os.fspath(path)
        self._client = client
        self._device = device
        self._contents = client.load(path, validate_only=True)
        self.metadata = self._contents.metadata
        self.shapes = {tensor.name: tensor.shape for tensor in self._contents}
        loaded = self._loaded_prefixes()
        self.prefix = prefix if prefix is not None else next(iter(loaded), f"{self.path}/")
        self._is_loaded = self.prefix in loaded

    def load(self, progress: Progress | None) -> None:
        """Even weights that are there are asked for, in case the file has changed since."""
        try:
            self._client.load(self.path, self.prefix, device=self._device, progress=progress)
        except Error as error:
            if not (self._is_loaded and error.code is grpc.StatusCode.PERMISSION_DENIED):
                raise

    def weight(self, tensor: str) -> str:
        """The name on the server of one of the file's tensors."""
        if tensor not in self.shapes:
            why = self._contents.skipped.get(tensor, "there is no such tensor")
            raise invalid(f"the model needs {tensor!r} from {self.path}, but {why}")
        return self.prefix + tensor

    def optional_weight(self, tensor: str) -> str | None:
        present = tensor in self.shapes or tensor in self._contents.skipped
        return self.weight(tensor) if present else None

    def document(self, name: str) -> Any:
        """A JSON file from beside the weights, or None."""
        try:
            return json.loads(self._contents.documents.get(name, "null"))
        except ValueError as error:
            raise invalid(f"{name} of {self.path} is not JSON: {error}") from None

    def _loaded_prefixes(self) -> list[str]:
        """Those under which every tensor has been loaded from this file."""
        if not self._contents:
            return []
        paths = {self.path, self._contents[0].path}
        held = {
            weight.name: (weight.dtype, weight.shape)
            for weight in self._client.weights(device=self._device)
            if any(_same_file(weight.path, path) for path in paths)
        }
        first = self._contents[0].name
        return [
            prefix
            for prefix in (name.removesuffix(first) for name in held if name.endswith(first))
            if all(held.get(prefix + t.name) == (t.dtype, t.shape) for t in self._contents)
        ]


def _same_file(a: str, b: str) -> bool:
    return bool(a) and os.path.normpath(a) == os.path.normpath(b)
