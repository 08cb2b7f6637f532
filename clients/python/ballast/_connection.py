"""One server: its channel, the calls on it, and the workspaces that this client has there.

Each method makes one attempt, and raises `Error` if it fails. Retrying is up to `Replicas`.
"""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ballast import _errors, _fork
from ballast._channel import Answer, Call, Stream
from ballast._errors import Error, UnansweredError
from ballast._framing import Outgoing
from ballast._route import Route, Settings
from ballast._runtime import Runtime
from ballast._shared_stream import Opener
from ballast._streams import StreamPool, Watchdog
from ballast.v1 import compute_pb2, models_pb2, server_pb2, weights_pb2

_Response = TypeVar("_Response", bound=Message)

_PATHS = {
    method.input_type.name: f"/{service.full_name}/{method.name}"
    for module in (compute_pb2, models_pb2, server_pb2, weights_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

_CLEANUP_SECONDS = 2.0  # For deleting a workspace or ending a stream that nobody waits for.
_IN_FLIGHT = 2  # Of a pipeline's requests.
_QUICK_SECONDS = 0.25  # Beside a longer answer, the pause between two does not matter.


def _checked(answer: Answer) -> Answer:
    if answer[0].HasField("error"):
        raise _errors.from_proto(answer[0].error)
    return answer


def _is_retirement(error: Error) -> bool:
    """Whether the server ended a stream, and said that it had not run the request."""
    return error.code is grpc.StatusCode.UNAVAILABLE and not isinstance(error, UnansweredError)


class Connection:
    """Any number of threads, or tasks, may share one.

    Attributes:
        answered: Whether a call has ever succeeded.
        inherited: Whether this is a forked child's copy, which cannot be used.
        workspaces: The ids of those that closing it deletes.
        prefixes: Those of the private weights that closing it deletes. Each ends in "/".
    """

    def __init__(
        self, runtime: Runtime, address: str, settings: Settings, client_id: str, host: str | None
    ) -> None:
        """`host` is the name that `address` was resolved from, if it was."""
        self.address = address
        self.answered = False
        self.inherited = False
        self.workspaces: set[str] = set()
        self.prefixes: set[str] = set()
        self._unwanted: deque[str] = deque()
        self._deleting = runtime.lock()
        self._timeout = settings.timeout
        _fork.prepare_grpc()
        route = Route(address, settings, client_id, host)
        self._channel = runtime.channel(route)
        self._streams = StreamPool(Opener(runtime, route, self._channel, settings.timeout).open)
        self._closed = False
        self._calls: list[None] = []  # One for each under way, apart from those on `_streams`.
        self._watchdog = Watchdog(runtime, settings.timeout, self.delete_unwanted)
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
        self._unwanted.extend(self.workspaces | self.prefixes)
        self._delete_unwanted()  # Without the lock, since the garbage collector may be calling.
        self._channel.close()

    def _before_fork(self) -> None:
        if not self._channel.has_thread():
            self._streams.finish_idle(_CLEANUP_SECONDS)

    def _is_busy(self) -> bool:
        return bool(self._calls) or not self._streams.is_empty() or self._channel.has_thread()

    def _after_fork(self) -> None:
        self.inherited = True
        _fork.never_free(self)

    def check_process(self) -> None:
        if self.inherited:
            message = "a workspace, or a call under way, stays with the parent of a forked process"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message, "forked")

    def let_go(self, name: str) -> None:
        """Has a workspace or a prefix deleted soon. The garbage collector may call this."""
        if name in self.workspaces or name in self.prefixes:
            self._unwanted.append(name)

    def delete_unwanted(self) -> None:
        """It also waits for those that another thread is deleting."""
        with self._deleting:
            self._delete_unwanted()

    def _delete_unwanted(self) -> None:
        """If the server cannot be reached, they are left there. Workspaces expire."""
        with suppress(IndexError, Error):
            while True:
                name = self._unwanted.popleft()
                (self._delete_prefix if name.endswith("/") else self._delete_workspace)(name)

    def _delete_workspace(self, name: str) -> None:
        request = compute_pb2.DeleteWorkspaceRequest(id=name)
        with suppress(_errors.WorkspaceLostError):
            self.call(request, compute_pb2.DeleteWorkspaceResponse, _CLEANUP_SECONDS)
        self.workspaces.discard(name)

    def _delete_prefix(self, prefix: str) -> None:
        request = weights_pb2.DeleteWeightsRequest(selector={"prefix": prefix})
        self.call(request, weights_pb2.DeleteWeightsResponse, _CLEANUP_SECONDS)
        self.prefixes.discard(prefix)

    def call(
        self, request: Message, response: type[_Response], timeout: float | None = None
    ) -> _Response:
        """The unary method that takes `request`. A `timeout` can only shorten the client's."""
        path = _PATHS[type(request).__name__]
        timeout = min(timeout or self._timeout, self._timeout)
        with self._translating():
            serialized = request.SerializeToString()
            result: _Response = self._channel.unary(path, serialized, response.FromString, timeout)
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
            call = self._channel.download(path, request.SerializeToString(), response.FromString)
        with self._watching(call):
            for message in call:
                yield message
                self._watchdog.extend(call)

    def upload(self, messages: Iterable[bytes]) -> weights_pb2.UploadWeightResponse:
        """UploadWeight. `messages` is iterated by the caller, as fast as the server takes them."""
        with self._translating():
            parse = weights_pb2.UploadWeightResponse.FromString
            call = self._channel.upload(_PATHS["UploadWeightRequest"], parse)
        with self._watching(call):
            for message in messages:
                if not call.write(message):
                    break
                self._watchdog.extend(call)
            result: weights_pb2.UploadWeightResponse = call.finish()
        return result

    def exchange(self, kind: str, request: Outgoing) -> Answer:
        """Sends one request on the compute stream that takes messages of the type `kind`."""
        stream, answer = self._begin(kind, request)
        self._streams.give_back(stream)
        return _checked(answer)

    def replies(self, kind: str, request: Outgoing) -> Generator[Answer, None, None]:
        """As `exchange`, for a request with a loop. Closing this early cancels the loop."""
        stream, answer = self._begin(kind, request)
        while answer[0].continues:
            try:
                yield answer
            except BaseException:
                if not self.inherited:
                    self._streams.discard(stream)
                raise
            answer = self._next_answer(stream)
        self._streams.give_back(stream)
        yield _checked(answer)

    def pipeline(self, kind: str, requests: Iterable[Outgoing]) -> Generator[Answer, None, None]:
        """As `exchange` for each of `requests`, but sends one ahead, so the device never waits.

        A server reads a stream's next request only after it has answered the last. So while answers
        are quick, that one has a stream of its own. Slow ones stay in line on one stream, where
        neither can be left waiting for the client to turn to it.
        """
        unanswered: deque[tuple[Stream, float]] = deque()
        are_quick = False

        def oldest() -> Answer:
            nonlocal are_quick
            stream, sent = unanswered.popleft()
            answer = self._next_answer(stream)
            are_quick = time.monotonic() - sent < _QUICK_SECONDS
            if all(other is not stream for other, _ in unanswered):
                self._streams.give_back(stream)
            return answer

        try:
            for request in requests:
                answer = oldest() if len(unanswered) == _IN_FLIGHT else None
                is_apart = are_quick or not unanswered
                stream = self._take_stream(kind) if is_apart else unanswered[-1][0]
                unanswered.append((stream, time.monotonic()))
                self._watchdog.extend(stream)
                try:
                    stream.send(request)
                finally:
                    self._watchdog.release(stream)
                if answer:
                    yield _checked(answer)
                    self.check_process()
            while unanswered:
                yield _checked(oldest())
        except GeneratorExit:
            # Waiting for the requests that are out keeps their streams fit for use.
            with suppress(Error):
                while unanswered:
                    oldest()
            raise
        finally:
            while unanswered and not self.inherited:
                self._streams.discard(unanswered.pop()[0])

    def _begin(self, kind: str, request: Outgoing) -> tuple[Stream, Answer]:
        """If the server has just retired the pooled stream, the request goes on another."""
        while True:
            stream = self._take_stream(kind)
            try:
                return stream, self._next_answer(stream, request)
            except Error as error:
                if not (stream.reused and _is_retirement(error)):
                    raise

    def _next_answer(self, stream: Stream, request: Outgoing | None = None) -> Answer:
        """Sends `request` first, if there is one. Discards the stream if it fails."""
        self.check_process()
        self._watchdog.extend(stream)
        try:
            if request:
                stream.send(request)
            answer = stream.receive()
        except (grpc.RpcError, StopIteration) as ending:
            self._streams.discard(stream)
            raise self._failure(ending, stream) from None
        except BaseException:
            self._streams.discard(stream)  # Or the next request would get this one's reply.
            self._watchdog.release(stream)
            raise
        self._watchdog.release(stream)
        self.answered = True
        return answer

    def _take_stream(self, kind: str) -> Stream:
        self.check_process()
        if self._closed:
            raise self._closed_error()
        try:
            return self._streams.take(_PATHS[kind])
        except (grpc.RpcError, ValueError):
            with self._translating():
                raise

    @contextmanager
    def _translating(self) -> Iterator[None]:
        self.check_process()
        self._calls.append(None)
        try:
            yield
        except grpc.RpcError as ending:
            raise self._failure(ending) from None
        except ValueError:
            if self._closed:
                raise self._closed_error() from None
            raise
        finally:
            self._calls.pop()

    @contextmanager
    def _watching(self, call: Call) -> Iterator[None]:
        self._watchdog.extend(call)
        self._calls.append(None)
        try:
            yield
            self.answered = True
        except grpc.RpcError as ending:
            raise self._failure(ending, call) from None
        finally:
            call.cancel()
            self._calls.pop()
            self._watchdog.release(call)

    def _failure(self, ending: Any, call: Call | None = None) -> Error:
        if call is not None and self._watchdog.release(call):
            message = f"{self.address}: no answer within {self._timeout:g} s"
            return UnansweredError(grpc.StatusCode.DEADLINE_EXCEEDED, message)
        if isinstance(ending, StopIteration) or ending.code() is grpc.StatusCode.OK:
            return UnansweredError(grpc.StatusCode.UNAVAILABLE, f"{self.address}: the stream ended")
        if self._closed and ending.code() is grpc.StatusCode.CANCELLED:
            return self._closed_error()
        error = _errors.from_call(ending, self.address)
        if error.reason == "overloaded":
            self._streams.discard_idle()  # They count against the server's limit.
        return error

    def _closed_error(self) -> Error:
        return UnansweredError(grpc.StatusCode.CANCELLED, f"{self.address}: connection closed")
