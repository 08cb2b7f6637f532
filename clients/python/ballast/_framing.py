"""Cuts a request into serialized messages.

Every request on a stream is `header = 1`, `data = 2` and, on the compute streams, `more = 3`.
Appending the last two by hand copies a tensor's bytes once, where Protobuf would take three copies.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

Outgoing: TypeAlias = tuple[bytes, Sequence[memoryview]]
"""A serialized request with only its header, and the tensors that follow it."""

CHUNK_BYTES = 1 << 20

_DATA_TAG = 2 << 3 | 2
_MORE = bytes([3 << 3, 1])


def _data_prefix(size: int) -> bytearray:
    prefix = bytearray([_DATA_TAG])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return prefix


def frame(head: bytes, parts: Sequence[memoryview], *, mark_more: bool = True) -> Iterator[bytes]:
    """The messages that carry `head`, a serialized request with only its header, then `parts`."""
    pieces: list[memoryview] = []
    size = 0
    for part in parts:
        while size + len(part) > CHUNK_BYTES:
            room = CHUNK_BYTES - size
            more = _MORE if mark_more else b""
            yield b"".join((head, _data_prefix(CHUNK_BYTES), *pieces, part[:room], more))
            head, pieces, size, part = b"", [], 0, part[room:]
        pieces.append(part)
        size += len(part)
    yield b"".join((head, _data_prefix(size), *pieces))
