"""Runs the client's plain functions as tasks of an event loop.

Each call gets a greenlet: a stack of its own, on the loop's thread. Where the function has to wait,
`wait` switches back to the task, which awaits for it and then resumes it. A cancellation comes out
of `wait` as any exception would, so the code that cleans up after Ctrl-C also serves here.
"""

from __future__ import annotations

import asyncio
import socket
import weakref
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from types import SimpleNamespace
from typing import Any, TypeVar

import grpc
from greenlet import getcurrent, greenlet

from ballast._errors import Error, UnansweredError

_T = TypeVar("_T")


class _Stack(greenlet):
    """That of one call."""


def wait(awaited: Coroutine[Any, Any, _T]) -> _T:
    """`await`, for a plain function under `Tasks.run`."""
    stack = getcurrent()
    if not isinstance(stack, _Stack) or stack.parent is None:
        awaited.close()
        raise UnansweredError(grpc.StatusCode.CANCELLED, "a call for asyncio was not awaited")
    result: _T = stack.parent.switch(awaited)
    return result


async def _until_readable(descriptor: int, seconds: float | None) -> bool:
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[bool] = loop.create_future()

    def settle(is_readable: bool) -> None:
        if not outcome.done():
            outcome.set_result(is_readable)

    timer = None if seconds is None else loop.call_later(seconds, settle, False)
    loop.add_reader(descriptor, settle, True)
    try:
        return await outcome
    finally:
        loop.remove_reader(descriptor)
        if timer:
            timer.cancel()


class Tasks:
    """A `Runtime`, but for its channels. It belongs to the event loop of its first call."""

    spin_seconds = 0.0

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._unstarted: list[Callable[[], None]] = []
        self._background: set[asyncio.Task[Any]] = set()  # The loop holds tasks only weakly.
        self._locals: weakref.WeakKeyDictionary[Any, SimpleNamespace] = weakref.WeakKeyDictionary()

    async def run(self, function: Callable[[], _T]) -> _T:
        self.attach()
        stack = _Stack(function)
        stack.gr_context = getcurrent().gr_context
        step = stack.switch()
        while not stack.dead:
            try:
                value = await step
            except BaseException as error:
                step = stack.throw(type(error), error, error.__traceback__)
            else:
                step = stack.switch(value)
        result: _T = step
        return result

    async def finish(self, function: Callable[[], _T]) -> _T:
        """As `run`, but if the caller is cancelled, `function` goes on to its end."""
        self.attach()
        return await asyncio.shield(self._spawn(function))

    def resolve(self, host: str, port: str) -> Sequence[Any]:
        return wait(asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))

    def sleep(self, seconds: float) -> None:
        wait(asyncio.sleep(seconds))

    def wait_for(self, readable: socket.socket, seconds: float | None) -> bool:
        return wait(_until_readable(readable.fileno(), seconds))

    def lock(self) -> AbstractContextManager[object]:
        return _Lock()

    def local(self) -> Any:
        task = asyncio.current_task(self._loop) if self._loop else None
        return self._locals.setdefault(task, SimpleNamespace()) if task else SimpleNamespace()

    def repeat(self, seconds: float, chore: Callable[[], None]) -> Callable[[], None]:
        stopped = False

        def pause(_: object = None) -> None:
            if self._loop is None:
                self._unstarted.append(pause)
            else:
                self._loop.call_later(seconds, resume)

        def resume() -> None:
            if not stopped:
                self._spawn(chore).add_done_callback(pause)

        def stop() -> None:
            nonlocal stopped
            stopped = True

        pause()
        return stop

    def clean_up(self, chore: Callable[[], object]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop is closed. The server frees what was left.
                self._loop.call_soon_threadsafe(self._spawn, chore)

    def attach(self) -> None:
        """Chooses the running loop, unless it has one."""
        loop = asyncio.get_running_loop()
        if self._loop is None:
            self._loop = loop
            while self._unstarted:
                self._unstarted.pop()()
        elif self._loop is not loop:
            message = "a client stays with the event loop of its first call: make another here"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)

    def _spawn(self, function: Callable[[], _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(self.run(function))
        self._background.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._background.discard(task)
        if not task.cancelled():
            task.exception()  # Or asyncio logs an error that nobody is left to hear of.


class _Lock(AbstractContextManager[object]):
    def __init__(self) -> None:
        self._owner: greenlet | None = None
        self._depth = 0
        self._turns = asyncio.Lock()

    def __enter__(self) -> None:
        if self._owner is not getcurrent():
            wait(self._turns.acquire())
            self._owner = getcurrent()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._turns.release()
