"""How time and memory grow from a usual size to ten times it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from figures import Figures
from numpy.typing import NDArray
from served import Memory, Serve, Served
from sizes import Sizes

_STREAM_KEYS = 64

# The seconds that all of the work took, those of its parts, and the memory at its end.
_Cost: TypeAlias = tuple[float, NDArray[np.float64], Memory]


def _decode(served: Served, clients: int, keys: int, steps: int) -> _Cost:
    times, memory = served.hold(clients, keys, steps)
    return times[-1], times[:-1], memory


def _weights(served: Served, count: int) -> _Cost:
    """Uploads and uses each of `count` small weights, then lists and deletes them all."""
    client, block = served.client, np.ones((16, 16), np.float32)
    stamps = [time.perf_counter()]
    for index in range(count):
        client.upload(f"many/{index}", block)
        client.linear(block[0], f"many/{index}")
        stamps.append(time.perf_counter())
    memory = served.memory()
    start = time.perf_counter()
    client.weights("many/")
    client.delete(prefix="many/")
    times = np.diff(stamps)
    return times.sum() + time.perf_counter() - start, times, memory


def measure(serve: Serve, sizes: Sizes, figures: Figures) -> None:
    """Each size gets a new server, since a used one has freed memory to grow into."""
    works: dict[str, tuple[int, Callable[[Served, int], _Cost]]] = {
        "weights": (sizes.weights, _weights),
        "streams": (sizes.streams, lambda on, n: _decode(on, n, _STREAM_KEYS, sizes.steps // 8)),
        "context": (sizes.keys, lambda on, n: _decode(on, 1, n, sizes.steps // 2)),
    }
    for name, (usual, work) in works.items():
        for size in (usual, 10 * usual):
            with serve() as served:
                work(served, 1)  # What is paid once would make any growth look small.
                before = served.memory()
                total, times, after = work(served, size)
            figures.add(f"{name}_{size}_s", total, times)
            figures.add(f"{name}_{size}_device_mib", after.device - before.device)
            figures.add(f"{name}_{size}_host_mib", after.host - before.host)
        for cost, unit in (("time", "s"), ("device", "device_mib"), ("host", "host_mib")):
            larger, smaller = f"{name}_{10 * usual}_{unit}", f"{name}_{usual}_{unit}"
            figures.add_ratio(f"{name}_{cost}_growth", larger, smaller)
