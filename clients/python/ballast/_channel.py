"""The kinds of call that a client makes, and how a thread makes them with gRPC.

A call that fails, or is cancelled, raises a `grpc.RpcError` that has `code`, `details` and
`trailing_metadata`. Starting one on a closed channel raises `ValueError`.
"""

from __future__ import annotations

import itertools
import queue
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

import grpc

from ballast._framing import Outgoing, frame
from ballast._route import Route
from ballast.v1 import compute_pb2

Answer: TypeAlias = tuple[compute_pb2.ReplyHeader, bytearray]
Parse: TypeAlias = Callable[[bytes], Any]

# The four compute streams' responses have the same fields.
parse_reply: Parse = compute_pb2.RunResponse.FromString


class Ending(grpc.RpcError):
    """The failure of a call that gRPC's own classes cannot report."""

    def __init__(self, code: grpc.StatusCode, details: str = "", trailers: object = ()) -> None:
        self.status = code, details, trailers

    def code(self) -> grpc.StatusCode:
        return self.status[0]

    def details(self) -> str:
        return self.status[1]

    def trailing_metadata(self) -> Any:
        return self.status[2]


class Call(Protocol):
    def cancel(self) -> object:
        """Ends it, and so any wait for it. This never waits."""


class Download(Call, Protocol):
    def __iter__(self) -> Iterator[Any]: ...


class Upload(Call, Protocol):
    def write(self, message: bytes) -> bool:
        """Waits for its turn to be sent. Returns False if the call is over."""

    def finish(self) -> Any:
        """The response."""


class Stream(Call, Protocol):
    """An open compute stream, used by one caller at a time.

    Attributes:
        reused: Whether it has been idle in a pool.
    """

    path: str
    reused: bool

    def is_active(self) -> bool: ...

    def send(self, request: Outgoing) -> None:
        """If this fails, `receive` says why."""

    def receive(self) -> Answer:
        """Raises `StopIteration` if the server has ended the stream without an error."""

    def finish(self, seconds: float) -> None:
        """Ends an idle stream, so that no thread stays inside gRPC for it."""


class Channel(Protocol):
    def unary(self, path: str, request: bytes, parse: Parse, timeout: float) -> Any: ...

    def download(self, path: str, request: bytes, parse: Parse) -> Download: ...

    def upload(self, path: str, parse: Parse) -> Upload: ...

    def stream(self, path: str) -> Stream: ...

    def has_thread(self) -> bool:
        """Whether a thread stays inside gRPC even while no call is open."""

    def close(self) -> None: ...


def gather(responses: Iterator[compute_pb2.RunResponse]) -> Answer:
    """One reply, from the messages that carry it."""
    message = next(responses)
    header = message.header
    data = bytearray(message.data)
    while message.more:
        message = next(responses)
        data += message.data
    return header, data


class ThreadChannel:
    def __init__(self, route: Route) -> None:
        self._metadata = route.metadata
        self._grpc: Any = (
            grpc.secure_channel(route.address, route.credentials, route.options)
            if route.credentials
            else grpc.insecure_channel(route.address, route.options)
        )

    def unary(self, path: str, request: bytes, parse: Parse, timeout: float) -> Any:
        return self._grpc.unary_unary(path, None, parse)(request, timeout, self._metadata)

    def download(self, path: str, request: bytes, parse: Parse) -> Download:
        method = self._grpc.unary_stream(path, None, parse)
        call: Download = method(request, metadata=self._metadata)
        return call

    def upload(self, path: str, parse: Parse) -> Upload:
        return _ThreadUpload(self._grpc.stream_unary(path, None, parse), self._metadata)

    def stream(self, path: str) -> Stream:
        method = self._grpc.stream_stream(path, None, parse_reply)
        return _ThreadStream(path, method, self._metadata)

    def has_thread(self) -> bool:
        return False

    def close(self) -> None:
        self._grpc.close()


class _ThreadUpload:
    def __init__(self, method: Any, metadata: object) -> None:
        wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        ready: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

        def feed() -> Iterator[bytes]:
            for message in iter(ready.get, None):
                wanted.put(True)
                yield message

        self._wanted, self._ready = wanted, ready
        self._call = method.future(feed(), metadata=metadata)
        self._call.add_done_callback(lambda _: wanted.put(False))

    def write(self, message: bytes) -> bool:
        self._ready.put(message)
        return self._wanted.get()

    def finish(self) -> Any:
        self._ready.put(None)
        try:
            return self._call.result()
        except grpc.FutureCancelledError:
            raise self._call from None

    def cancel(self) -> None:
        self._call.cancel()
        self._ready.put(None)


class _ThreadStream:
    def __init__(self, path: str, method: Any, metadata: object) -> None:
        self.path = path
        self.reused = False
        self._requests: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        messages = itertools.chain.from_iterable(iter(self._requests.get, None))
        self._call = method(messages, metadata=metadata)

    def is_active(self) -> bool:
        return bool(self._call.is_active())

    def send(self, request: Outgoing) -> None:
        self._requests.put(frame(*request))

    def receive(self) -> Answer:
        return gather(self._call)

    def finish(self, seconds: float) -> None:
        self._requests.put(None)
        with suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
            self._call.exception(seconds)

    def cancel(self) -> None:
        self._call.cancel()
        self._requests.put(None)
