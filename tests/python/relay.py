"""A TCP relay in front of a test's server, which can lose replies and break connections."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, upstream: str) -> None:
        host, _, port = upstream.rpartition(":")
        self._upstream = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets: list[socket.socket] = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.loses_replies = False
        threading.Thread(target=self._accept, daemon=True).start()

    def break_connections(self) -> None:
        """Later connections work."""
        broken, self._sockets = self._sockets, []
        for each in broken:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.loses_replies = False

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.break_connections()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._upstream)
                self._sockets += [near, far]
                for arguments in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._copy, args=arguments, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket, is_reply: bool) -> None:
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                if not (is_reply and self.loses_replies):
                    sink.sendall(data)
