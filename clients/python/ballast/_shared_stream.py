"""Compute streams through memory that is shared with a server on a Unix socket."""

from __future__ import annotations

import struct
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import grpc

from ballast._channel import Answer, Channel, Ending, Stream, parse_reply
from ballast._errors import TRAILER, from_proto
from ballast._framing import Outgoing, frame
from ballast._mailbox import DATA, ROOM, Line, Mailbox
from ballast._route import Route
from ballast._runtime import Runtime
from ballast.v1 import error_pb2

_GREETING = "BALLAST-SHARED/1"
# Before each message: its size, the flags, and the offset and size of its data in the area.
_ENVELOPE = struct.Struct("=IIQQ")
_OFFERS_AREA, _NEW_AREA = 1, 2
_LEAST_AREA_BYTES = 64 << 10
_PAUSE_SECONDS = 10.0  # Before asking again for memory where there was none, as behind a proxy.


class Opener:
    """Opens a server's compute streams: through shared memory where it offers that."""

    def __init__(self, runtime: Runtime, route: Route, channel: Channel, timeout: float) -> None:
        self._runtime = runtime
        self._route = route
        self._channel = channel
        self._timeout = timeout
        can_share = sys.platform == "linux" and route.address.startswith("unix:")
        self._next_try = 0.0 if can_share and route.credentials is None else float("inf")

    def open(self, path: str) -> Stream:
        if time.monotonic() < self._next_try:
            return self._channel.stream(path)
        line = Line()
        headers = (f"{name}: {value}" for name, value in self._route.metadata)
        try:
            line.socket.connect(self._route.address.removeprefix("unix:").removeprefix("//"))
            line.socket.sendall("\n".join([_GREETING, path, *headers, "\n"]).encode())
        except OSError:
            return self._channel.stream(path)  # Which says what is wrong.
        while not (line.memories or line.is_over):
            if not self._runtime.wait_for(line.socket, self._timeout):
                details = f"no answer within {self._timeout:g} s"
                raise Ending(grpc.StatusCode.DEADLINE_EXCEEDED, details)
            line.hear()
        if line.memories and len(memory := line.memories.popleft()) == Mailbox.BYTES:
            return SharedStream(self._runtime, path, line, Mailbox(memory, line))
        if line.ending is not None:
            raise _ending_of(line)
        self._next_try = time.monotonic() + _PAUSE_SECONDS
        return self._channel.stream(path)


def _ending_of(line: Line) -> Ending:
    if line.ending is None:
        return Ending(grpc.StatusCode.UNAVAILABLE, "the server closed the connection")
    error = from_proto(error_pb2.Error.FromString(line.ending))
    # Without the trailer, the error says that the request may have run.
    stalled = error.code is grpc.StatusCode.DEADLINE_EXCEEDED
    return Ending(error.code, error.message, () if stalled else ((TRAILER, line.ending),))


def _enveloped(messages: Iterator[bytes], flags: int) -> Iterator[bytes]:
    for message in messages:
        yield _ENVELOPE.pack(len(message), flags, 0, 0) + message
        flags = 0


class SharedStream:
    """A request is sent whole, but for one behind another, whose rest goes during `receive`."""

    def __init__(self, runtime: Runtime, path: str, line: Line, mailbox: Mailbox) -> None:
        self.path = path
        self.reused = False
        self._runtime = runtime
        self._line = line
        self._mailbox = mailbox
        self._area = memoryview(b"")
        self._unanswered = 0
        self._requests: deque[Iterator[bytes]] = deque()
        self._unsent = memoryview(b"")
        self._arrived = bytearray()
        self._spins = True  # Whether the last wait was a short one.
        self._cancelled = False

    def is_active(self) -> bool:
        return not (self._cancelled or self._line.has_hung_up())

    def cancel(self) -> None:
        self._cancelled = True
        self._line.hang_up()

    def finish(self, seconds: float) -> None:
        self.cancel()

    def send(self, request: Outgoing) -> None:
        head, parts = request
        flags = 0 if self._unanswered else _OFFERS_AREA
        self._unanswered += 1
        if flags and _LEAST_AREA_BYTES <= sum(map(len, parts)) <= len(self._area):
            size = 0
            for part in parts:
                self._area[size : size + len(part)] = part
                size += len(part)
            self._requests.append(iter([_ENVELOPE.pack(len(head), flags, 0, size) + head]))
        else:
            self._requests.append(_enveloped(frame(head, parts), flags))
        self._pump()
        with suppress(Ending):  # As `receive` will say.
            while flags and self._unsent and not self._mailbox.has(DATA):
                self._wait(DATA | ROOM)
                self._pump()

    def receive(self) -> Answer:
        header, data, more = None, bytearray(), True
        while more:
            size, flags, offset, in_area = _ENVELOPE.unpack(self._read(_ENVELOPE.size))
            message = parse_reply(self._read(size))
            if flags & _NEW_AREA:
                self._area = self._next_area()
            data += self._area[offset : offset + in_area] if in_area else message.data
            header, more = message.header if header is None else header, message.more
        assert header is not None
        self._unanswered -= not header.continues
        return header, data

    def _next_area(self) -> memoryview:
        while not (self._line.memories or self._line.is_over):
            self._line.hear()  # It was sent before the reply.
        if not (self._line.memories and self._line.memories[0]):
            raise Ending(grpc.StatusCode.RESOURCE_EXHAUSTED, "cannot map the memory of the reply")
        return self._line.memories.popleft()

    def _pump(self) -> None:
        while self._unsent or self._requests:
            if not self._unsent:
                self._unsent = memoryview(next(self._requests[0], b""))
                if not self._unsent:
                    self._requests.popleft()
            elif size := self._mailbox.put(self._unsent):
                self._unsent = self._unsent[size:]
            else:
                return

    def _read(self, size: int) -> bytes:
        while len(self._arrived) < size:
            if self._unsent:
                self._pump()
            if not self._mailbox.take(self._arrived):
                self._wait(DATA | ROOM if self._unsent else DATA)
        taken = bytes(self._arrived[:size])
        del self._arrived[:size]
        return taken

    def _wait(self, wanted: int) -> None:
        mailbox, line, runtime = self._mailbox, self._line, self._runtime
        start = time.monotonic()
        while self._spins and time.monotonic() - start < runtime.spin_seconds:
            if mailbox.has(wanted):
                return
            line.give_way()
        mailbox.sleep_for(wanted)
        while not mailbox.has(wanted):
            if line.is_over:
                raise Ending(grpc.StatusCode.CANCELLED) if self._cancelled else _ending_of(line)
            runtime.wait_for(line.socket, None)
            line.hear()
            mailbox.sleep_for(wanted)
        mailbox.sleep_for(0)
        self._spins = time.monotonic() - start < runtime.spin_seconds
