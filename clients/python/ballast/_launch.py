"""Runs a `ballastd` on free loopback ports, for the demo, the tests and the benchmarks."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import threading
from collections.abc import Mapping

from ballast._metrics import Metrics, scrape

_START_SECONDS = 120
_STOP_SECONDS = 60


class LaunchError(RuntimeError):
    """The server did not become ready. The message has its log."""


class Server:
    """A running server. `flags` are its own: `Server(binary, memory_budget="64MiB")`.

    Attributes:
        address, metrics_address: Where it listens. A restart keeps the first.
        log: The lines of its standard error so far.
    """

    def __init__(self, binary: str | os.PathLike[str], **flags: object) -> None:
        self.binary = os.fspath(binary)
        self.flags = {"listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0", **flags}
        self.address = self.metrics_address = ""
        self.start()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Starts it, again if it was stopped, and waits until it is ready."""
        flags = {**self.flags, "listen": self.address or self.flags["listen"]}
        self.log: list[str] = []
        self._ready = False
        self.process = subprocess.Popen(
            [self.binary, *_arguments(flags)], stderr=subprocess.PIPE, text=True, errors="replace"
        )
        settled = threading.Event()
        self._reader = threading.Thread(target=self._read_log, args=(settled,), daemon=True)
        self._reader.start()
        try:
            settled.wait(_START_SECONDS)
        finally:
            if not self._ready:
                self.stop(signal.SIGKILL)
        if not self._ready:
            raise LaunchError(f"{self.binary} did not start:\n" + "\n".join(self.log))

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Signals it, if it still runs, and returns its exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(_STOP_SECONDS)
        finally:
            self.process.kill()
            self._reader.join()

    def metrics(self) -> Metrics:
        return scrape(self.metrics_address)

    def _read_log(self, settled: threading.Event) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as lines:
            for line in lines:
                self.log.append(line.rstrip("\n"))
                if self._ready:
                    continue
                if found := re.search(r"listening on (\S+)", line):
                    self.address = found[1]
                elif found := re.search(r"metrics on (\S+)", line):
                    self.metrics_address = found[1]
                elif re.search(r"(^|\s)ready$", line):
                    self._ready = True
                    settled.set()
        self.process.wait()
        settled.set()


def _arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}={str(v).lower() if isinstance(v, bool) else v}" for name, v in flags.items()]
