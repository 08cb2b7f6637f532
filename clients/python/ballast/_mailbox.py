"""The client's end of the two rings that it shares with a server, and of the socket beside them.

proto/ballast/shared_stream.h has the same numbers, and docs/api.md says what they mean.
"""

from __future__ import annotations

import mmap
import os
import select
import socket
import threading
import weakref
from collections import deque
from contextlib import suppress

from ballast import _fork

DATA, ROOM = 1, 2  # What an end may be waiting for.

_CONTROL_BYTES = 4096
_RING_BYTES = 256 << 10
# The control page's 64-bit words. Each end writes its own, but clears the other's last to wake it.
_OUR_WRITTEN, _OUR_READ, _OUR_WANT, _THEIR_WRITTEN, _THEIR_READ, _THEIR_WANT = range(0, 48, 8)
_WAKE, _MEMORY, _END = b".ME"


class Line:
    """The socket, on which the server sends memory, wakes the client, and says why a stream ends.

    Attributes:
        memories: Those that have arrived. One that could not be mapped is empty.
        ending: Once it `is_over`, the server's serialized error, if it sent one.
    """

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.setblocking(False)
        self.memories: deque[memoryview] = deque()
        self.ending: bytes | None = None
        self.is_over = False
        weakref.finalize(self, self.socket.close).atexit = False
        _fork.watch(self)

    def _after_fork(self) -> None:
        self.socket.close()  # Or the server would not see the parent go.

    def hang_up(self) -> None:
        """Any thread may call this. It ends a wait for the socket."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def has_hung_up(self) -> bool:
        """Whether either end has. Any thread may call this."""
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP)
        return self.is_over or bool(poller.poll(0))

    def give_way(self) -> None:
        """To this process's other threads, and to a server that waits for this core."""
        select.poll().poll(0)
        os.sched_yield()

    def wake_server(self) -> None:
        with suppress(OSError):
            self.socket.send(b".", socket.MSG_NOSIGNAL)

    def hear(self) -> None:
        """Takes in what has arrived, without waiting."""
        try:
            notices, descriptors, _, _ = socket.recv_fds(self.socket, 4096, 1)
        except BlockingIOError:
            return
        except OSError:
            notices, descriptors = b"", []
        memory = _mapped(descriptors[0]) if descriptors else memoryview(b"")
        self.is_over |= not notices
        if self.ending is not None:
            self.ending += notices
            return
        for index, notice in enumerate(notices):
            if notice == _MEMORY:
                self.memories.append(memory)
            elif notice == _END:
                self.ending = notices[index + 1 :]
                return
            elif notice != _WAKE:
                self.is_over = True  # It speaks another protocol.
                return


def _mapped(descriptor: int) -> memoryview:
    try:
        return memoryview(mmap.mmap(descriptor, 0))
    except OSError:
        return memoryview(b"")
    finally:
        os.close(descriptor)


class Mailbox:
    """Nothing here waits."""

    BYTES = _CONTROL_BYTES + 2 * _RING_BYTES

    def __init__(self, memory: memoryview, line: Line) -> None:
        self._line = line
        self._marks = memory[:_CONTROL_BYTES].cast("Q")
        self._out = memory[_CONTROL_BYTES : _CONTROL_BYTES + _RING_BYTES]
        self._in = memory[_CONTROL_BYTES + _RING_BYTES :]
        self._written = self._read = 0
        self._barrier = threading.Lock()
        self._barrier.acquire()

    def has(self, wanted: int) -> bool:
        if self._marks[_THEIR_WRITTEN] != self._read:
            return True
        return bool(wanted & ROOM) and self._written - self._marks[_THEIR_READ] < _RING_BYTES

    def sleep_for(self, wanted: int) -> None:
        """Asks to be woken. What came before this is for the caller to look for."""
        self._marks[_OUR_WANT] = wanted
        self._fence()

    def put(self, data: memoryview) -> int:
        """Writes the front of `data`, and returns how many bytes that is."""
        at = self._written % _RING_BYTES
        size = min(len(data), _RING_BYTES - max(at, self._written - self._marks[_THEIR_READ]))
        if size:
            self._out[at : at + size] = data[:size]
            self._written += size
            self._publish(_OUR_WRITTEN, self._written, DATA)
        return size

    def take(self, into: bytearray) -> int:
        """Appends some of what has arrived, and returns how many bytes that is."""
        at = self._read % _RING_BYTES
        size = min(self._marks[_THEIR_WRITTEN] - self._read, _RING_BYTES - at)
        if size:
            self._fence()
            into += self._in[at : at + size]
            self._read += size
            self._publish(_OUR_READ, self._read, ROOM)
        return size

    def _publish(self, mark: int, value: int, moved: int) -> None:
        self._fence()
        self._marks[mark] = value
        self._fence()
        if self._marks[_THEIR_WANT] & moved:
            self._marks[_THEIR_WANT] = 0
            self._line.wake_server()

    def _fence(self) -> None:
        """Python has no atomics, but no access to memory moves across a release and an acquire."""
        self._barrier.release()
        self._barrier.acquire()
