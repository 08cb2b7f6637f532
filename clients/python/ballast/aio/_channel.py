"""A `Channel` on grpc.aio."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from ballast._channel import Answer, Download, Ending, Parse, Stream, Upload, gather, parse_reply
from ballast._framing import Outgoing, frame
from ballast._route import Route
from ballast.aio._tasks import wait

# When a write finds that the server has ended the call, grpc.aio puts this in place of the server's
# own status, which arrives just before or just after it.
_STAND_IN_STATUS = "Internal error from Core"
_STATUS_PAUSE_SECONDS = 0.001


def _known(answer: Coroutine[Any, Any, Any]) -> Any:
    """The result of a coroutine that has nothing to wait for."""
    try:
        answer.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("a call that is done has its status")


def _ending_of(call: Any) -> Ending:
    trailers = tuple(_known(call.trailing_metadata()))
    return Ending(_known(call.code()), _known(call.details()), trailers)


class _Call:
    """A call of any kind. It tells its own cancellation from that of the task that waits for it."""

    def __init__(self, call: Any, path: str) -> None:
        self.path = path
        self.reused = False
        self._call = call
        self._cancelled = False
        self._writing: asyncio.Task[None] | None = None
        self._endings = endings = list[Ending]()
        call.add_done_callback(lambda done: endings.append(_ending_of(done)))

    def is_active(self) -> bool:
        return not self._call.done()

    def cancel(self) -> None:
        self._cancelled = True
        self._call.cancel()
        if self._writing:
            self._writing.cancel()

    def _start_writing(self, messages: Iterable[bytes], last: bool = False) -> asyncio.Task[None]:
        """A task does it, since a write to a stalled server outlasts the call's cancellation."""

        async def write(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            with suppress(grpc.RpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
                for message in messages:
                    await self._call.write(message)
                if last:
                    await self._call.done_writing()

        self._writing = asyncio.create_task(write(self._writing))
        return self._writing

    def response(self) -> Any:
        return wait(self._outcome(self._call))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        message = wait(self._outcome(anext(aiter(self._call), None)))
        if message is None:
            raise StopIteration
        return message

    async def _outcome(self, operation: Any) -> Any:
        try:
            return await operation
        except asyncio.CancelledError:
            if not self._cancelled:
                raise
        except grpc.RpcError:
            ending = self._endings[0]
            while ending.details() == _STAND_IN_STATUS and not self._cancelled:
                await asyncio.sleep(_STATUS_PAUSE_SECONDS)
                ending = _ending_of(self._call)
            if not self._cancelled:
                raise Ending(*ending.status) from None
        raise Ending(grpc.StatusCode.CANCELLED)


class _Upload(_Call):
    def write(self, message: bytes) -> bool:
        wait(self._outcome(self._start_writing([message])))
        return self.is_active()

    def finish(self) -> Any:
        self._start_writing([], last=True)
        return self.response()


class _Stream(_Call):
    def send(self, request: Outgoing) -> None:
        self._start_writing(frame(*request))

    def receive(self) -> Answer:
        return gather(self)

    def finish(self, seconds: float) -> None:
        """There is no such thread."""


class TaskChannel:
    """It connects on its first call, which chooses its event loop."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._opened: Any = None
        self._closed = False
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()

    def unary(self, path: str, request: bytes, parse: Parse, timeout: float) -> Any:
        method = self._grpc().unary_unary(path, None, parse)
        call = _Call(method(request, timeout=timeout, metadata=self._route.metadata), path)
        self._calls.add(call)
        return call.response()

    def download(self, path: str, request: bytes, parse: Parse) -> Download:
        method = self._grpc().unary_stream(path, None, parse)
        self._calls.add(call := _Call(method(request, metadata=self._route.metadata), path))
        return call

    def upload(self, path: str, parse: Parse) -> Upload:
        method = self._grpc().stream_unary(path, None, parse)
        self._calls.add(call := _Upload(method(metadata=self._route.metadata), path))
        return call

    def stream(self, path: str) -> Stream:
        method = self._grpc().stream_stream(path, None, parse_reply)
        self._calls.add(call := _Stream(method(metadata=self._route.metadata), path))
        return call

    def has_thread(self) -> bool:
        return self._opened is not None

    def close(self) -> None:
        self._closed = True
        for call in list(self._calls):
            call.cancel()
        if self._opened is not None:
            wait(self._opened.close())

    def _grpc(self) -> Any:
        if self._closed:
            raise ValueError("the channel is closed")
        if self._opened is None:
            route = self._route
            self._opened = (
                grpc.aio.secure_channel(route.address, route.credentials, route.options)
                if route.credentials
                else grpc.aio.insecure_channel(route.address, route.options)
            )
        return self._opened
