"""How a call waits: on its thread, or as a task of an event loop.

The client's logic is written once, as plain functions, and it waits only through its `Runtime`.
This file has that of `ballast.Client`. `ballast.aio` has another, which suspends the same functions
in mid-call. So code that calls a server never sleeps, starts a thread or holds a `threading` lock
across a call by itself.
"""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ballast._channel import Channel, ThreadChannel
from ballast._route import Route


class Runtime(Protocol):
    spin_seconds: float  # How long a call may keep its thread busy in watching for a reply.

    def channel(self, route: Route) -> Channel: ...

    def resolve(self, host: str, port: str) -> Sequence[Any]:
        """As `socket.getaddrinfo`."""

    def sleep(self, seconds: float) -> None: ...

    def wait_for(self, readable: socket.socket, seconds: float | None) -> bool:
        """Returns False if the time ran out first."""

    def lock(self) -> AbstractContextManager[object]:
        """A reentrant lock, which may be held across calls."""

    def local(self) -> Any:
        """An object whose attributes are the calling thread's, or task's."""

    def repeat(self, seconds: float, chore: Callable[[], None]) -> Callable[[], None]:
        """Calls `chore` in the background, with such pauses. Returns what stops that."""

    def clean_up(self, chore: Callable[[], object]) -> None:
        """Calls `chore` as soon as it can. This is for the garbage collector."""


class Threads:
    spin_seconds = 500e-6  # Waking a thread can take 200 us on a virtual machine.

    def __init__(self) -> None:
        self._local = threading.local()

    def channel(self, route: Route) -> Channel:
        return ThreadChannel(route)

    def resolve(self, host: str, port: str) -> Sequence[Any]:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait_for(self, readable: socket.socket, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(readable, select.POLLIN)
        return bool(poller.poll(seconds and min(seconds * 1000, 2**31 - 1)))

    def lock(self) -> AbstractContextManager[object]:
        return threading.RLock()

    def local(self) -> Any:
        return self._local

    def repeat(self, seconds: float, chore: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()

        def patrol() -> None:
            while not stopped.wait(seconds):
                chore()

        threading.Thread(target=patrol, name="ballast-watchdog", daemon=True).start()
        return stopped.set

    def clean_up(self, chore: Callable[[], object]) -> None:
        chore()
