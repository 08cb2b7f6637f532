"""Fixtures for the server's own promises. They do not depend on the device, and run on the CPU."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from ballast._launch import Server
from checks import eventually

# A machine that runs a bundle may lack the stock clients that these tests drive.
for package in ("grpc_health", "grpc_reflection", "tritonclient"):
    pytest.importorskip(package)

import stock  # noqa: E402


@pytest.fixture
def connect() -> Iterator[Callable[..., grpc.Channel]]:
    """`stock.connect`, with the channels closed afterwards."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(stock.connect(*args, **options))


@pytest.fixture
def serve(start_server, connect) -> Callable[..., tuple[Server, grpc.Channel]]:
    """Starts a server with these flags and the weight "ones", and connects to it."""

    def start(**flags: object) -> tuple[Server, grpc.Channel]:
        server = start_server(**flags)
        channel = connect(server)
        stock.upload_ones(channel)
        return server, channel

    return start


class Faults:
    """Switches the faults that tests/server/ballastd_with_faults.cc lists."""

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary = binary
        self._folder = folder

    def begin(self, fault: str) -> None:
        (self._folder / fault).touch()

    def end(self, fault: str) -> None:
        (self._folder / fault).unlink()

    def await_holding(self) -> None:
        eventually((self._folder / "holding").exists)


@pytest.fixture
def faults(ballastd, tmp_path, monkeypatch) -> Faults:
    monkeypatch.setenv("BALLAST_FAULTS", str(tmp_path))
    return Faults(ballastd.with_name("ballastd_with_faults"), tmp_path)


@pytest.fixture
def serve_faulty(faults, connect) -> Iterator[Callable[..., tuple[Server, grpc.Channel]]]:
    """As `serve`, on a device that `faults` controls."""
    with ExitStack() as stack:

        def start(**flags: object) -> tuple[Server, grpc.Channel]:
            server = Server(faults.binary, devices="cpu", **flags)
            stack.callback(server.stop, signal.SIGKILL)
            channel = connect(server)
            stock.upload_ones(channel)
            return server, channel

        yield start
