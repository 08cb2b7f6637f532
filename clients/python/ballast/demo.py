"""A tour of a real server: `python -m ballast.demo --server build/bin/ballastd [FILE]`.

It starts the server, loads a GGUF file, makes each kind of call, and checks the answers with NumPy.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ballast
from ballast import _gguf, _quantize
from ballast._errors import invalid
from ballast._launch import LaunchError, Server
from ballast._terminal import counted, printable, progress_bar, seconds, show, size, table

_WIDTH, _HIDDEN, _ROWS = 512, 2048, 4
_MOST_VALUES = 1 << 26  # Of a matrix that NumPy checks.
_REPEATS = 20


class Step(NamedTuple):
    call: str
    what: str
    run: Callable[[], NDArray[Any]]
    expected: NDArray[Any]
    bound: float  # On the normalized mean squared error.


def _write_model(path: Path, rng: np.random.Generator) -> dict[str, NDArray[np.float64]]:
    """Writes a small quantized file, and returns the values of its matrices."""
    tensors = {
        "up": _quantize.quantize(rng.normal(0, _WIDTH**-0.5, (_HIDDEN, _WIDTH)), "q4_0"),
        "down": _quantize.quantize(rng.normal(0, _HIDDEN**-0.5, (_WIDTH, _HIDDEN)), "q8_0"),
    }
    _gguf.write(path, tensors, {"general.name": "demo"})
    return {name: _quantize.dequantize(blocks) for name, blocks in tensors.items()}


def _pick_matrices(client: ballast.Client, loaded: ballast.Loaded) -> dict[str, NDArray[Any]]:
    """One matrix of each format in a user's file, as the server decodes it."""
    formats = client.info().formats
    names = {
        weight.dtype: weight.name
        for weight in loaded
        if weight.dtype in formats
        and len(weight.shape) == 2
        and 0 < weight.shape[0] * weight.shape[1] <= _MOST_VALUES
    }
    if not names:
        raise invalid("the file has no matrix to multiply")
    return {name: client.dequantize(name).astype(np.float64) for name in names.values()}


def _silu(x: NDArray[Any]) -> Any:
    return x * (1 + np.tanh(x.astype(np.float64) / 2)) / 2


def _linear_step(client: ballast.Client, name: str, w: NDArray[Any], x: NDArray[Any]) -> Step:
    what = f"{list(x.shape)} x {name} ({client.weight(name).dtype} {list(w.shape)})"
    return Step("Linear", what, lambda: client.linear(x, name), x @ w.T, 1e-5)


def _steps(
    client: ballast.Client, matrices: dict[str, NDArray[Any]], rng: np.random.Generator
) -> Iterator[Step]:
    def random(*shape: int) -> NDArray[np.float32]:
        return rng.standard_normal(shape, np.float32)

    for name, w in matrices.items():
        yield _linear_step(client, name, w, random(_ROWS, w.shape[1]))

    q, k, v = (random(1, 8, 32, 64) for _ in "qkv")
    chances = np.tril(np.exp(q.astype(np.float64) @ k.swapaxes(2, 3) / np.sqrt(64)))
    mixed = chances / chances.sum(axis=-1, keepdims=True) @ v
    what = "causal, 8 heads of 64, 32 tokens"
    yield Step("Attention", what, lambda: client.attention(q, k, v, causal=True), mixed, 1e-9)

    a, b = random(_ROWS, _HIDDEN), random(_HIDDEN)
    what = f"swiglu of {list(a.shape)} and {list(b.shape)}"
    yield Step("Elementwise", what, lambda: client.elementwise("swiglu", a, b), _silu(a) * b, 1e-9)

    name, w = next(iter(matrices.items()))
    p = ballast.Program()
    normed = p.normalize("rms", p.input("x", "f32", (ballast.TOKENS, w.shape[1])), eps=0)
    p.output(y=p.linear(normed, name).silu() + 1)
    x = random(_ROWS, w.shape[1])
    y = _silu(x / np.sqrt(np.mean(np.square(x, dtype=np.float64), 1, keepdims=True)) @ w.T) + 1
    what = "a program: rms, linear, silu, add"
    yield Step("Run", what, lambda: client.run(p, {"x": x})["y"], y, 1e-5)


def _measure(step: Step) -> tuple[float, float]:
    """The step's error, and the median time of a round trip."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        got = step.run()
        times.append(time.perf_counter() - start)
    scale = np.sum(step.expected**2) or 1.0
    return float(np.sum((got - step.expected) ** 2) / scale), statistics.median(times)


def _tour(binary: Path, file: Path | None, scratch: Path) -> bool:
    rng = np.random.default_rng(0)
    path = file.absolute() if file else scratch / "demo.gguf"
    matrices = {} if file else _write_model(path, rng)
    roots = sorted({str(path.parent), str(path.resolve(strict=True).parent)})
    with (
        Server(binary, weights_root=",".join(roots)) as server,
        ballast.Client(server.address) as client,
    ):
        info = client.info()
        device = info.devices[0]
        show(f"ballastd {info.version} is at {server.address}, on {device.name} ({device.model})")
        with progress_bar(path.name) as progress:
            loaded = client.load(path, progress=progress)
        total = size(sum(weight.size_bytes for weight in loaded))
        show(f"Loaded {path.name}: {counted(len(loaded), 'weight')}, {total}\n")

        rows, passed = [], True
        for step in _steps(client, matrices or _pick_matrices(client, loaded), rng):
            error, latency = _measure(step)
            passed &= error <= step.bound
            verdict = "ok" if error <= step.bound else f"OVER {step.bound:.0e}"
            rows.append((step.call, step.what, seconds(latency), f"{error:.1e}", verdict))
        show(table(["CALL", "WHAT", ">LATENCY", ">ERROR", ""], rows))
        show("\nError is the normalized mean squared error against NumPy in float64.")
        resident = server.metrics().total("ballast_resident_bytes", kind="weights")
        show(f'/metrics has ballast_resident_bytes{{kind="weights"}} {resident:.0f}')
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ballast.demo", description=__doc__)
    parser.add_argument("--server", type=Path, required=True, help="the ballastd to start")
    parser.add_argument("file", type=Path, nargs="?", help="by default, a small one is written")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            passed = _tour(arguments.server, arguments.file, Path(scratch))
    except (ballast.Error, LaunchError, OSError) as error:
        sys.exit("demo: " + printable(str(error), "\n"))
    if not passed:
        sys.exit("demo: an answer was wrong")


if __name__ == "__main__":
    main()
