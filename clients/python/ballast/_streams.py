"""A connection's open compute streams, and the watchdog of its streaming calls."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from ballast._channel import Call, Stream
from ballast._runtime import Runtime

# Of each kind. An idle stream holds a thread here and one on the server, and a burst of calls
# should not leave hundreds behind. Opening one again takes less than a millisecond.
MOST_IDLE_STREAMS = 16


class Watchdog:
    """Cancels streaming calls that make no progress. gRPC's deadlines cover only a whole call.

    It also calls `chore`, once a second or more often.
    """

    def __init__(self, runtime: Runtime, timeout: float, chore: Callable[[], None]) -> None:
        self._timeout = timeout
        self._chore = chore
        self._deadlines: dict[Call, float] = {}
        self.stop = runtime.repeat(min(timeout / 8, 1.0), self._patrol)

    def extend(self, call: Call) -> None:
        self._deadlines[call] = time.monotonic() + self._timeout

    def release(self, call: Call) -> bool:
        """Stops watching `call`, and says whether its time was up."""
        return self._deadlines.pop(call, math.inf) <= time.monotonic()

    def _patrol(self) -> None:
        now = time.monotonic()
        for call, deadline in self._deadlines.copy().items():
            if deadline <= now:
                call.cancel()
        self._chore()


class StreamPool:
    """Lends streams. Each that is taken must be given back or discarded.

    Attributes:
        gaps: How often a stream was opened while none was. As long as this stays the same, all
            answers have come from one run of the server, over one unbroken connection.
    """

    def __init__(self, open_stream: Callable[[str], Stream]) -> None:
        self.gaps = 0
        self._open_stream = open_stream
        self._open: set[Stream] = set()
        self._opening: list[None] = []  # One for each that is not yet among those.
        self._idle: defaultdict[str, deque[Stream]] = defaultdict(deque)

    def take(self, path: str) -> Stream:
        idle = self._idle[path]
        with suppress(IndexError):
            while not (stream := idle.pop()).is_active():
                self.discard(stream)
            return stream
        if not any(other.is_active() for other in self._open.copy()):
            self.gaps += 1
        self._opening.append(None)
        try:
            self._open.add(stream := self._open_stream(path))
        finally:
            self._opening.pop()
        return stream

    def give_back(self, stream: Stream) -> None:
        stream.reused = True
        idle = self._idle[stream.path]
        idle.append(stream)
        if len(idle) > MOST_IDLE_STREAMS:
            with suppress(IndexError):
                self.discard(idle.popleft())

    def discard(self, stream: Stream) -> None:
        stream.cancel()
        self._open.discard(stream)

    def discard_idle(self) -> None:
        for stream in self._take_idle():
            self.discard(stream)

    def finish_idle(self, seconds: float) -> None:
        """As `discard_idle`, but waits for them to end, which leaves gRPC with nothing to do."""
        give_up = time.monotonic() + seconds
        streams = self._take_idle()
        try:
            for stream in streams:
                stream.finish(max(give_up - time.monotonic(), 0))
        finally:
            for stream in streams:
                self.discard(stream)

    def is_empty(self) -> bool:
        return not (self._open or self._opening)

    def discard_all(self) -> None:
        for stream in self._open.copy():
            self.discard(stream)

    def _take_idle(self) -> list[Stream]:
        taken = []
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    taken.append(idle.pop())
        return taken
