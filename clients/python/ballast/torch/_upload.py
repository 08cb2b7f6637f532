"""Sends a module's tensors to a server once, and again if the server loses them.

A weight is named PREFIX/MODEL/CHECKSUM. Equal modules so have equal names in every process, and
bytes that the server holds are not sent. The bytes are kept in an unnamed temporary file, which
costs no memory and does not follow later changes to the module.
"""

from __future__ import annotations

import hashlib
import mmap
import tempfile
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ballast import _quantize, _tensors, _weights
from ballast._client import Client
from ballast._errors import Error, invalid

_T = TypeVar("_T")

_DIGEST_CHARACTERS = 8


class _Stored(NamedTuple):
    """A weight in the temporary file."""

    span: slice
    dtype: str
    shape: Sequence[int]


def check_format(quantize: str | None) -> None:
    if quantize not in (None, *_quantize.FORMATS):
        raise invalid(f"cannot quantize to {quantize!r}, only to {' or '.join(_quantize.FORMATS)}")


def _encode(tensor: Any, quantize: str | None) -> tuple[memoryview, str, Sequence[int]]:
    array = _tensors.as_value(tensor)
    if quantize and array.size and array.shape[-1] % _quantize.BLOCK_VALUES == 0:
        return _weights.describe(*_quantize.quantize(array, quantize))
    return _weights.describe(array, None, None)


class Upload:
    """Tensors that are on a server once this is constructed.

    Args:
        tensors: PyTorch's or NumPy's, under any keys.
        model: What to call them, such as the module's class. A digest of them all is added.
        quantize: The format of those whose keys are in `matrices` and whose rows are whole blocks.

    Attributes:
        names: The weight's name for each key.
        versions: Of each weight, by its name.
    """

    def __init__(
        self,
        client: Client,
        tensors: Mapping[Any, Any],
        model: str,
        *,
        quantize: str | None = None,
        matrices: Container[Any] = (),
        prefix: str = "torch/",
        device: str | None = None,
    ) -> None:
        check_format(quantize)
        self.client = client
        self.device = device
        self._stored: dict[str, _Stored] = {}
        checksums: dict[Hashable, str] = {}
        with tempfile.TemporaryFile() as file:
            for key, tensor in tensors.items():
                raw, dtype, shape = _encode(tensor, quantize if key in matrices else None)
                checksums[key] = checksum = _weights.checksum(raw, dtype, shape)
                if checksum not in self._stored:
                    start = file.tell()
                    self._stored[checksum] = _Stored(slice(start, start + len(raw)), dtype, shape)
                    file.write(raw)
            file.write(b"\0")  # An empty file cannot be mapped.
            file.flush()
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        digest = hashlib.sha256("".join(sorted(self._stored)).encode()).hexdigest()
        self._prefix = f"{prefix}{model}-{digest[:_DIGEST_CHARACTERS]}/"
        self.names = {key: self._prefix + checksum for key, checksum in checksums.items()}
        self.versions: dict[str, str] = {}
        self._send()

    def __deepcopy__(self, _: object) -> Upload:
        return self

    def call(self, compute: Callable[[], _T]) -> _T:
        """The result of `compute`, which is tried again if the weights had to be sent again."""
        try:
            return compute()
        except Error as error:
            if error.reason not in ("weight_not_found", "weight_replaced"):
                raise
        self._send()
        return compute()

    def _send(self) -> None:
        for checksum, (span, dtype, shape) in self._stored.items():
            raw, name = memoryview(self._bytes)[span], self._prefix + checksum
            sent = self.client.upload(name, raw, dtype, shape, device=self.device, reuse=True)
            self.versions[name] = sent.version
            self._bytes.madvise(mmap.MADV_DONTNEED)
