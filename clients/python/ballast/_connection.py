"""One server: its channel, the calls on it, and the workspaces that this client has there.

Each method makes one attempt, and raises `Error` if it fails. Retrying is up to `Replicas`.
"""

from __future__ import annotations

import copy
import os
import queue
import threading
import urllib.request
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from ballast import _errors, _fork
from ballast._errors import Error, UnansweredError
from ballast._streams import Stream, StreamPool, Watchdog
from ballast.v1 import compute_pb2, models_pb2, server_pb2, weights_pb2

_Response = TypeVar("_Response", bound=Message)

Answer: TypeAlias = tuple[compute_pb2.ReplyHeader, bytearray]

_PATHS = {
    method.input_type.name: f"/{service.full_name}/{method.name}"
    for module in (compute_pb2, models_pb2, server_pb2, weights_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

_CLEANUP_SECONDS = 2.0  # For deleting a workspace or ending a stream that nobody waits for.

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


def _is_exempt_from_proxy(address: str, host: str | None) -> bool:
    """gRPC reads `no_proxy` too, but sees only the address that a name was resolved to."""
    listed = next(filter(None, map(os.environ.get, ("no_grpc_proxy", "no_proxy", "NO_PROXY"))), "")
    listed = listed.replace("*.", ".")
    name = f"{host}:{address.rpartition(':')[2]}" if host else address
    return bool(urllib.request.proxy_bypass_environment(name, {"no": listed}))  # type: ignore[attr-defined]


def _open_channel(address: str, tls: Tls | None, host: str | None) -> grpc.Channel:
    _fork.prepare_grpc()
    options = list(_CHANNEL_OPTIONS)
    if _is_exempt_from_proxy(address, host):
        options.append(("grpc.enable_http_proxy", 0))
    if tls is None:
        return grpc.insecure_channel(address, options)
    if (tls.cert is None) != (tls.key is None):
        raise _errors.invalid("mutual TLS takes both a certificate and its key")
    files = (Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert))
    if name := tls.server_name or host:
        options.append(("grpc.ssl_target_name_override", name))
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def _checked(answer: Answer) -> Answer:
    if answer[0].HasField("error"):
        raise _errors.from_proto(answer[0].error)
    return answer


def _is_retirement(error: Error) -> bool:
    """Whether the server ended a stream, and said that it had not run the request."""
    return error.code is grpc.StatusCode.UNAVAILABLE and not isinstance(error, UnansweredError)


class Connection:
    """Any number of threads may share one.

    Attributes:
        answered: Whether a call has ever succeeded.
        inherited: Whether this is a forked child's copy, which cannot be used.
        workspaces: The ids of those that closing it deletes.
    """

    def __init__(
        self, address: str, settings: Settings, client_id: str, host: str | None = None
    ) -> None:
        """`host` is the name that `address` was resolved from, if it was."""
        self.address = address
        self.answered = False
        self.inherited = False
        self.workspaces: set[str] = set()
        self._unwanted: deque[str] = deque()
        self._deleting = threading.Lock()
        self._timeout = settings.timeout
        bearer = [("authorization", f"Bearer {settings.token}")] if settings.token else []
        self._metadata = (("ballast-client-id", client_id), *bearer)
        self._channel = _open_channel(address, settings.tls, host)
        self._streams = StreamPool(self._channel, self._metadata)
        self._closed = False
        self._calls: list[None] = []  # One for each under way, apart from those on `_streams`.
        self._watchdog = Watchdog(settings.timeout, self.delete_unwanted)
        _fork.watch(self)
        _fork.watch_calls(self)

    @property
    def gaps(self) -> int:
        """As `StreamPool.gaps`."""
        return self._streams.gaps

    def close(self) -> None:
        self._closed = True
        self._watchdog.stop()
        self._streams.discard_all()
        self._unwanted.extend(self.workspaces.copy())
        self._delete_unwanted()  # Without the lock, since the garbage collector may be calling.
        self._channel.close()

    def _before_fork(self) -> None:
        self._streams.finish_idle(_CLEANUP_SECONDS)

    def _is_busy(self) -> bool:
        return bool(self._calls) or not self._streams.is_empty()

    def _after_fork(self) -> None:
        self.inherited = True
        _fork.never_free(self)

    def check_process(self) -> None:
        if self.inherited:
            message = "a workspace, or a call under way, stays with the parent of a forked process"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message, "forked")

    def let_go(self, workspace: str) -> None:
        """Has it deleted soon. This never waits, so the garbage collector may call it."""
        if workspace in self.workspaces:
            self._unwanted.append(workspace)

    def delete_unwanted(self) -> None:
        """It also waits for those that another thread is deleting."""
        with self._deleting:
            self._delete_unwanted()

    def _delete_unwanted(self) -> None:
        """If the server cannot be reached, they are left to expire."""
        with suppress(IndexError, Error):
            while True:
                request = compute_pb2.DeleteWorkspaceRequest(id=self._unwanted.popleft())
                with suppress(_errors.WorkspaceLostError):
                    self.call(request, compute_pb2.DeleteWorkspaceResponse, _CLEANUP_SECONDS)
                self.workspaces.discard(request.id)

    def call(
        self, request: Message, response: type[_Response], timeout: float | None = None
    ) -> _Response:
        """The unary method that takes `request`. A `timeout` can only shorten the client's."""
        path = _PATHS[type(request).__name__]
        timeout = min(timeout or self._timeout, self._timeout)
        with self._translating():
            method: Any = self._channel.unary_unary(path, None, response.FromString)
            result: _Response = method(request.SerializeToString(), timeout, self._metadata)
        self.answered = True
        return result

    def pages(
        self, request: Any, response: type[_Response], timeout: float | None = None
    ) -> Iterator[_Response]:
        """Every page of the list method that takes `request`."""
        request = copy.copy(request)
        while True:
            page: Any = self.call(request, response, timeout)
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

    def exchange(self, request: str, messages: Callable[[], Iterable[bytes]]) -> Answer:
        """Sends one request on the compute stream that takes messages of the type `request`.

        If the server has just retired the pooled stream, the request goes on another.
        """
        while True:
            outgoing = messages()
            stream = self._take_stream(request)
            stream.requests.put(outgoing)
            try:
                answer = self._next_answer(stream)
            except Error as error:
                if stream.reused and _is_retirement(error):
                    continue
                raise
            self._streams.give_back(stream)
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
                    self.check_process()
                unanswered = True
        except GeneratorExit:
            # Waiting for the one request that is out keeps the stream fit for use.
            with suppress(Error):
                self._next_answer(stream)
                self._streams.give_back(stream)
            raise
        except BaseException:
            if not self.inherited:
                self._streams.discard(stream)
            raise
        last = self._next_answer(stream) if unanswered else None
        self._streams.give_back(stream)
        if last:
            yield _checked(last)

    def _next_answer(self, stream: Stream) -> Answer:
        """Discards the stream if it fails."""
        self.check_process()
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
            self._streams.discard(stream)
            raise self._failure(call) from None
        except BaseException:
            self._streams.discard(stream)  # Or the next request would get this one's reply.
            self._watchdog.release(call)
            raise
        self._watchdog.release(call)
        self.answered = True
        return header, data

    def _take_stream(self, request: str) -> Stream:
        self.check_process()
        try:
            return self._streams.take(_PATHS[request])
        except (grpc.RpcError, ValueError):
            with self._translating():
                raise

    @contextmanager
    def _translating(self) -> Iterator[None]:
        self.check_process()
        self._calls.append(None)
        try:
            yield
        except grpc.RpcError as call:
            raise self._failure(call) from None
        except ValueError:
            if self._closed:
                raise self._closed_error() from None
            raise
        finally:
            self._calls.pop()

    @contextmanager
    def _watching(self, call: Any) -> Iterator[None]:
        self._watchdog.extend(call)
        self._calls.append(None)
        try:
            yield
            self.answered = True
        except (grpc.RpcError, grpc.FutureCancelledError):
            raise self._failure(call) from None
        finally:
            call.cancel()
            self._calls.pop()
            self._watchdog.release(call)

    def _failure(self, call: Any) -> Error:
        if self._watchdog.release(call):
            message = f"{self.address}: no answer within {self._timeout:g} s"
            return UnansweredError(grpc.StatusCode.DEADLINE_EXCEEDED, message)
        if self._closed and call.code() is grpc.StatusCode.CANCELLED:
            return self._closed_error()
        if call.code() is grpc.StatusCode.OK:
            return UnansweredError(grpc.StatusCode.UNAVAILABLE, f"{self.address}: the stream ended")
        error = _errors.from_call(call, self.address)
        if error.reason == "overloaded":
            self._streams.discard_idle()  # They count against the server's limit.
        return error

    def _closed_error(self) -> Error:
        return UnansweredError(grpc.StatusCode.CANCELLED, f"{self.address}: connection closed")
