"""Measures a whole model through the public API, on loopback TCP.

Prints `name value`, and beside it the median and 99th percentile of the times behind the value.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import random_llama
from numpy.typing import ArrayLike, NDArray

import ballast
from ballast._launch import Server

KEYS = 1024
SMALL = random_llama.Shape(layers=1, width=256, hidden=512, vocabulary=512)


def report(name: str, value: float, seconds: ArrayLike | None = None) -> None:
    line = f"{name} {value:.5g}"
    if seconds is not None:
        median, tail = np.percentile(np.asarray(seconds), [50, 99]) * 1e3
        line += f" p50={median:.4g}ms p99={tail:.4g}ms"
    print(line, flush=True)


class Bench:
    def __init__(self, server: Server, client: ballast.Client, folder: Path) -> None:
        self._server = server
        self._client = client
        self._program = folder / "program"
        start = time.perf_counter()
        client.load("model.gguf", prefix="m/")
        report("load_s", time.perf_counter() - start)
        self._model = ballast.models.CausalLM(client, "model.gguf", prefix="m/")
        self._program.write_bytes(self._model.program.serialize())

    def _times(self, *scenario: object) -> NDArray[np.float64]:
        command = [Path(self._server.binary).with_name("ballast_load"), self._server.address]
        printed = subprocess.check_output([str(word) for word in (*command, *scenario)])
        return np.array(printed.split(), np.float64)

    def _decode(self, name: str, clients: int, keys: int, steps: int) -> None:
        *times, total = self._times("decode", self._program, clients, keys, steps)
        report(name, len(times) / total, times)

    def _prefill(self, name: str, tokens: int, repeats: int) -> None:
        times = self._times("prefill", self._program, tokens, repeats)
        report(name, tokens / float(np.median(times)), times)

    def model(self) -> None:
        self._decode("decode_tok_s", 1, KEYS, 256)
        tokens = self._model.generate([i % 256 for i in range(KEYS)], 288, stop=())
        times = np.diff([time.perf_counter() for _ in tokens])[32:]
        report("decode_python_tok_s", len(times) / times.sum(), times)
        self._decode("decode_64_tok_s", 64, KEYS, 128)
        self._prefill("prefill_tok_s", 512, 20)
        gaps = self._times("gap", self._program, KEYS, 8192)
        report("longest_gap_ms", gaps.max() * 1e3, gaps)

    def transport(self) -> None:
        weight = self._client.weight("m/blk.0.attn_q.weight")
        for m, repeats in ((1, 5000), (512, 50)):
            times = self._times("linear", weight.name, m, weight.shape[1], repeats)
            report(f"linear_{m}_us", float(np.median(times)) * 1e6, times)
        times = self._times("upload")
        report("upload_s", times.sum(), times)
        self._client.delete(prefix="copy/")

    def scaling(self) -> None:
        """Each pair is a usual size and ten times it."""
        for clients in (64, 640):
            self._decode(f"streams_{clients}_tok_s", clients, 64, 32)
        for keys in (KEYS, 10 * KEYS):
            self._decode(f"context_{keys}_tok_s", 1, keys, 128)
        block = np.ones((16, 16), np.float32)
        for count in (1000, 10000):
            start = time.perf_counter()
            for index in range(count):
                self._client.upload(f"many/{index}", block)
                self._client.linear(block[0], f"many/{index}")
            self._client.weights("many/")
            self._client.delete(prefix="many/")
            report(f"weights_{count}_s", time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="build/bin/ballastd")
    parser.add_argument("--devices", default="cuda:0")
    parser.add_argument("--parts", default="model,transport,scaling")
    parser.add_argument("--small", action="store_true", help="a toy model, to try it on a CPU")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        shape = SMALL if flags.small else random_llama.Shape()
        random_llama.write(Path(folder, "model.gguf"), shape)
        with (
            Server(flags.server, devices=flags.devices, weights_root=folder) as server,
            ballast.Client(server.address) as client,
        ):
            bench = Bench(server, client, Path(folder))
            parts = {"model": bench.model, "transport": bench.transport, "scaling": bench.scaling}
            for part in flags.parts.split(","):
                parts[part]()


if __name__ == "__main__":
    main()
