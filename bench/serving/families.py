"""Other ways to the same kernels: Qwen3, and a Llama that PyTorch traces."""

from __future__ import annotations

import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import random_llama
from figures import Figures
from served import Served
from sizes import Sizes

import ballast
from ballast.models import CausalLM

_ROUNDS = 3


def qwen3(served: Served, sizes: Sizes, figures: Figures) -> None:
    file = served.program.with_name("qwen3.gguf")
    random_llama.write(file, sizes.qwen3)
    model = CausalLM(served.client, file.name, prefix="qwen3/")
    _compare(served, sizes, figures, "qwen3", model, served.model)
    served.discard(file, "qwen3/")


def traced(served: Served, sizes: Sizes, figures: Figures) -> None:
    import random_folder  # It needs the `torch` extra.

    folder = served.program.with_name("llama")
    random_folder.write(folder, sizes.shape)
    start = time.perf_counter()
    built_in = _open(served.client, folder.name, traced=False)
    figures.add("quantized_load_s", time.perf_counter() - start)

    os.environ["BALLAST_CACHE_DIR"] = str(folder.with_name("cache"))
    for name in ("trace", "trace_again"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, mib = fresh.submit(_trace, served.address, folder.name).result()
        figures.add(f"{name}_s", seconds)
        figures.add(f"{name}_mib", mib)
    model = _open(served.client, folder.name, traced=True)
    _compare(served, sizes, figures, "traced", model, built_in)
    served.discard(folder, "llama/")


def _open(client: ballast.Client, folder: str, *, traced: bool) -> CausalLM:
    return CausalLM(client, folder, prefix="llama/", quantize="q4_0", traced=traced)


def _trace(address: str, folder: str) -> tuple[float, float]:
    """The seconds to open the model, importing PyTorch included, and this process's peak MiB."""
    start = time.perf_counter()
    with ballast.Client(address) as client:
        _open(client, folder, traced=True)
    seconds = time.perf_counter() - start
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak_kib) / 2**10


def _compare(
    served: Served, sizes: Sizes, figures: Figures, name: str, model: CausalLM, base: CausalLM
) -> None:
    """One client's decoding. The two take turns, so that the host's moods touch both."""
    file = served.program.with_name("compared")
    times: dict[CausalLM, list[float]] = {model: [], base: []}
    for each in [model, base] * _ROUNDS:
        file.write_bytes(each.program.serialize())
        times[each] += list(served.times("decode", file, 1, sizes.keys, sizes.steps)[:-1])
    figures.add(f"{name}_decode_tok_s", 1 / float(np.mean(times[model])), times[model])
    figures.add(f"{name}_decode_ratio", float(np.mean(times[base]) / np.mean(times[model])))
