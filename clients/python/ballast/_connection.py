"""One server: its channel, a pool of open compute streams, and deadlines.

Each method makes one attempt, and raises `Error` if it fails. Retrying is up to `Replicas`.
"""

from __future__ import annotations

import copy
import itertools
import math
import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from ballast import _errors
from ballast._errors import Error, UnansweredError
from ballast.v1 import compute_pb2, models_pb2, server_pb2, weights_pb2

_Response = TypeVar("_Response", bound=Message)

Answer: TypeAlias = tuple[compute_pb2.ReplyHeader, bytearray]

_PATHS = {
    method.input_type.name: f"/{service.full_name}/{method.name}"
    for module in (compute_pb2, models_pb2, server_pb2, weights_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

_CHANNEL_OPTIONS: list[tuple[str, object]] = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
    # A connection of its own: clients that share one wait for each other's large messages.
    ("grpc.use_local_subchannel_pool", 1),
]


@dataclass(frozen=True)
class Tls:
    """PEM files for TLS.

    Attributes:
        ca: The authorities that the server's certificate is checked against; by default the usual.
        cert, key: The client's own certificate, for mutual TLS.
        server_name: The name to expect in the server's certificate, if not the target's host.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


@dataclass(frozen=True)
class Settings:
    token: str | None = field(repr=False)
    tls: Tls | None
    timeout: float


def _open_channel(address: str, tls: Tls | None, host: str | None) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
    if (tls.cert is None) != (tls.key is None):
        raise _errors.invalid("mutual TLS takes both a certificate and its key")
    files = (Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert))
    name = tls.server_name or host
    override = [("grpc.ssl_target_name_override", name)] if name else []
    credentials = grpc.ssl_channel_credentials(*files)
    return grpc.secure_channel(address, credentials, [*_CHANNEL_OPTIONS, *override])


class _Watchdog:
    """Cancels streaming calls that make no progress. gRPC's deadlines cover only a whole call."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadlines: dict[Any, float] = {}
        self._stopped = threading.Event()
        threading.Thread(target=self._patrol, name="ballast-watchdog", daemon=True).start()

    def extend(self, call: Any) -> None:
        self._deadlines[call] = time.monotonic() + self._timeout

    def release(self, call: Any) -> bool:
        """Stops watching `call`, and says whether its time was up."""
        return self._deadlines.pop(call, math.inf) <= time.monotonic()

    def stop(self) -> None:
        self._stopped.set()

    def _patrol(self) -> None:
        while not self._stopped.wait(min(self._timeout / 8, 1.0)):
            now = time.monotonic()
            for call, deadline in self._deadlines.copy().items():
                if deadline <= now:
                    call.cancel()


class _Stream:
    """An open compute stream, used by one thread at a time."""

    def __init__(self, channel: grpc.Channel, path: str, metadata: Any) -> None:
        self.requests: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        messages = itertools.chain.from_iterable(iter(self.requests.get, None))
        # The four streams' responses have the same fields.
        method: Any = channel.stream_stream(path, None, compute_pb2.RunResponse.FromString)
        self.call = method(messages, metadata=metadata)

    def close(self) -> None:
        self.call.cancel()
        self.requests.put(None)


def _checked(answer: Answer) -> Answer:
    if answer[0].HasField("error"):
        raise _errors.from_proto(answer[0].error)
    return answer


class Connection:
    def __init__(self, address: str, settings: Settings, host: str | None = None) -> None:
        """`host` is the name that `address` was resolved from, if it was."""
        self.address = address
        self.answered = False  # Whether a call has ever succeeded.
        self._timeout = settings.timeout
        self._metadata = (("authorization", f"Bearer {settings.token}"),) if settings.token else ()
        self._channel = _open_channel(address, settings.tls, host)
        self._watchdog = _Watchdog(settings.timeout)
        self._idle: defaultdict[str, deque[_Stream]] = defaultdict(deque)
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._watchdog.stop()
        self._close_idle_streams()
        self._channel.close()

    def call(self, request: Message, response: type[_Response]) -> _Response:
        """The unary method that takes `request`."""
        path = _PATHS[type(request).__name__]
        with self._translating():
            method: Any = self._channel.unary_unary(path, None, response.FromString)
            result: _Response = method(request.SerializeToString(), self._timeout, self._metadata)
        self.answered = True
        return result

    def pages(self, request: Any, response: type[_Response]) -> Iterator[_Response]:
        """Every page of the list method that takes `request`."""
        request = copy.copy(request)
        while True:
            page: Any = self.call(request, response)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def receive(self, request: Message, response: type[_Response]) -> Iterator[_Response]:
        """The method that takes `request` and streams its response."""
        path = _PATHS[type(request).__name__]
        with self._translating():
            method: Any = self._channel.unary_stream(path, None, response.FromString)
            call = method(request.SerializeToString(), metadata=self._metadata)
        with self._watching(call):
            for message in call:
                yield message
                self._watchdog.extend(call)

    def upload(self, messages: Iterable[bytes]) -> weights_pb2.UploadWeightResponse:
        """UploadWeight. `messages` is iterated on this thread, as fast as the server takes them."""
        wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        ready: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

        def feed() -> Iterator[bytes]:
            for message in iter(ready.get, None):
                wanted.put(True)
                yield message

        with self._translating():
            parse = weights_pb2.UploadWeightResponse.FromString
            method: Any = self._channel.stream_unary(_PATHS["UploadWeightRequest"], None, parse)
            call = method.future(feed(), metadata=self._metadata)
        call.add_done_callback(lambda _: wanted.put(False))
        try:
            with self._watching(call):
                for message in messages:
                    ready.put(message)
                    if not wanted.get():
                        break
                    self._watchdog.extend(call)
                ready.put(None)
                result: weights_pb2.UploadWeightResponse = call.result()
        finally:
            ready.put(None)
        return result

    def exchange(self, request: str, messages: Iterable[bytes]) -> Answer:
        """Sends one request on the compute stream that takes messages of the type `request`."""
        stream = self._take_stream(request)
        stream.requests.put(messages)
        answer = self._next_answer(stream)
        self._return_stream(request, stream)
        return _checked(answer)

    def pipeline(
        self, request: str, requests: Iterable[Iterable[bytes]]
    ) -> Generator[Answer, None, None]:
        """As `exchange` for each of `requests`, but sends one ahead, so the server never waits."""
        stream = self._take_stream(request)
        unanswered = False
        try:
            for messages in requests:
                stream.requests.put(messages)
                if unanswered:
                    yield _checked(self._next_answer(stream))
                unanswered = True
        except GeneratorExit:
            # Waiting for the one request that is out keeps the stream fit for use.
            with suppress(Error):
                self._next_answer(stream)
                self._return_stream(request, stream)
            raise
        except BaseException:
            stream.close()
            raise
        last = self._next_answer(stream) if unanswered else None
        self._return_stream(request, stream)
        if last:
            yield _checked(last)

    def _next_answer(self, stream: _Stream) -> Answer:
        """Closes the stream if it fails."""
        call = stream.call
        self._watchdog.extend(call)
        try:
            message = next(call)
            header = message.header
            data = bytearray(message.data)
            while message.more:
                message = next(call)
                data += message.data
        except (grpc.RpcError, StopIteration):
            stream.close()
            raise self._failure(call) from None
        except BaseException:
            stream.close()  # Or the next request would get this one's reply.
            self._watchdog.release(call)
            raise
        self._watchdog.release(call)
        self.answered = True
        return header, data

    def _return_stream(self, request: str, stream: _Stream) -> None:
        self._idle[request].append(stream)
        if self._closed:
            stream.close()

    def _close_idle_streams(self) -> None:
        for streams in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    streams.pop().close()

    def _take_stream(self, request: str) -> _Stream:
        idle = self._idle[request]
        while True:
            try:
                stream = idle.pop()
            except IndexError:
                with self._translating():
                    return _Stream(self._channel, _PATHS[request], self._metadata)
            if stream.call.is_active():
                return stream
            stream.close()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as call:
            raise self._failure(call) from None
        except ValueError:
            if self._closed:
                raise self._closed_error() from None
            raise

    @contextmanager
    def _watching(self, call: Any) -> Iterator[None]:
        self._watchdog.extend(call)
        try:
            yield
            self.answered = True
        except (grpc.RpcError, grpc.FutureCancelledError):
            raise self._failure(call) from None
        finally:
            call.cancel()
            self._watchdog.release(call)

    def _failure(self, call: Any) -> Error:
        if self._watchdog.release(call):
            message = f"{self.address}: no answer within {self._timeout:g} s"
            return UnansweredError(grpc.StatusCode.DEADLINE_EXCEEDED, message)
        if self._closed:
            return self._closed_error()
        if call.code() is grpc.StatusCode.OK:
            return UnansweredError(grpc.StatusCode.UNAVAILABLE, f"{self.address}: the stream ended")
        error = _errors.from_call(call, self.address)
        if error.reason == "overloaded":
            self._close_idle_streams()  # They count against the server's limit.
        return error

    def _closed_error(self) -> Error:
        return UnansweredError(grpc.StatusCode.CANCELLED, f"{self.address}: connection closed")
