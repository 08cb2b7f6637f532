"""A new server with the model loaded, and the C++ clients that drive it."""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import ballast
from ballast._launch import Server

_PREFIX = "m/"


class Memory(NamedTuple):
    """The server's, in MiB."""

    device: float
    host: float


class Served:
    def __init__(self, server: Server, client: ballast.Client, file: Path) -> None:
        self._server = server
        self._file = file
        self.address = server.address
        self.client = client
        # A partial, so that it can be sent to another process.
        self.open_model = functools.partial(ballast.models.CausalLM, path=file.name, prefix=_PREFIX)
        self.first_load_seconds = self._load()
        self.model = self.open_model(client)
        self.program = self.save("program", self.model.program)
        self.square_weight = client.weight(f"{_PREFIX}blk.0.attn_q.weight")

    def prefix_hit_tokens(self) -> float:
        return self._server.metrics().total("ballast_prefix_hit_tokens_total")

    def save(
        self, name: str, program: ballast.Program, inputs: Mapping[str, NDArray[Any]] | None = None
    ) -> Path:
        """Writes a program for ballast_load, with what it takes at each step besides tokens."""
        path = self._file.with_name(name)
        path.write_bytes(program.serialize())
        for input_name, values in (inputs or {}).items():
            path.with_name(f"{name}.{input_name}").write_bytes(values.tobytes())
        return path

    def discard(self, path: Path, prefix: str) -> None:
        """Deletes another model's weights and files. Neither the GPU nor the disk holds all."""
        self.client.delete(prefix=prefix)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()

    def reload(self) -> float:
        """Seconds to load the model again, after deleting it."""
        self.client.delete(prefix=_PREFIX)
        return self._load()

    def times(self, *scenario: object, address: str | None = None) -> NDArray[np.float64]:
        """The samples of one of ballast_load's scenarios, on this server or another."""
        command = self._command(*scenario, address=address)
        return np.array(subprocess.check_output(command).split(), np.float64)

    @contextmanager
    def on_a_socket(self) -> Iterator[str]:
        """The address of a second server, on a Unix socket, which has only the square weight."""
        flags = {**self._server.flags, "listen": f"unix:{self._file.with_name('socket')}"}
        with Server(self._server.binary, **flags) as server:
            with ballast.Client(server.address) as client:
                tensor = self.square_weight.name.removeprefix(_PREFIX)
                client.load(self._file.name, prefix=_PREFIX, tensors=tensor)
            yield server.address

    def hold(self, clients: int, keys: int, steps: int) -> tuple[NDArray[np.float64], Memory]:
        """The samples of decoding, and the memory in use before its clients leave."""
        command = self._command("hold", self.program, clients, keys, steps)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.readline()
            memory = self.memory()
            printed, _ = process.communicate()
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, command)
        return np.array(printed.split(), np.float64), memory

    def memory(self) -> Memory:
        status = Path(f"/proc/{self._server.process.pid}/status").read_text()
        (resident_kib,) = re.findall(r"VmRSS:\s*(\d+)", status)
        allocated = self._server.metrics().total("ballast_pool_used_bytes")
        return Memory(device=allocated / 2**20, host=int(resident_kib) / 2**10)

    def timed_batches(self) -> int:
        """How many of the model's batches have had each kernel timed, for the metrics."""
        metrics = self._server.metrics()
        return int(metrics.total("ballast_kernel_duration_seconds_count", op="gather"))

    def _load(self) -> float:
        start = time.perf_counter()
        self.client.load(self._file.name, prefix=_PREFIX)
        return time.perf_counter() - start

    def _command(self, *scenario: object, address: str | None = None) -> list[str]:
        program = Path(self._server.binary).with_name("ballast_load")
        return [str(word) for word in (program, address or self.address, *scenario)]


Serve: TypeAlias = Callable[..., AbstractContextManager[Served]]


@contextmanager
def serve(binary: Path, devices: str, file: Path, **flags: object) -> Iterator[Served]:
    with (
        Server(binary, devices=devices, weights_root=file.parent, **flags) as server,
        ballast.Client(server.address) as client,
    ):
        yield Served(server, client, file)
