"""Leaves a server under mixed, hostile load on loopback, and checks every answer.

./dev soak [--devices=cuda] [--seconds=600] [--clients=64] [--kills=100]
"""

import argparse
import collections
import contextlib
import random
import re
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

import ballast
from ballast import _quantize
from ballast._launch import Server
from ballast.v1 import compute_pb2, compute_pb2_grpc, tensor_pb2, weights_pb2, weights_pb2_grpc
from checks import EXACT, LINEAR, assert_within, eventually

ROWS, COLUMNS = 1024, 512
WEIGHTS = 40  # 21 MiB in all.
BUDGET = 16 << 20
LAYERS = 16  # A page of their caches takes 512 KiB.


def _means():
    p = ballast.Program()
    v = p.input("v", "f32", (ballast.TOKENS, 1, 64))
    caches = ({"cache": str(layer), "cache_dtype": "f32"} for layer in range(LAYERS))
    first, *rest = (p.attention(v * 0, v, v, causal=True, **cache) for cache in caches)
    p.output(mean=p.pool("last", sum(rest, first)))
    return p


MEANS = _means()


class Versions:
    """Version v of a weight is one matrix with its rows rotated by v, so a result names its v."""

    def __init__(self):
        blocks = _quantize.quantize(np.random.default_rng(0).normal(size=(ROWS, COLUMNS)), "q8_0")
        self._rows = np.frombuffer(blocks.data, np.uint8).reshape(ROWS, -1)
        self.inputs = np.random.default_rng(1).normal(size=(64, COLUMNS)).astype(np.float32)
        self.outputs = self.inputs @ _quantize.dequantize(blocks).T
        self._writers = [threading.Lock() for _ in range(WEIGHTS)]
        self.acknowledged = [0] * WEIGHTS
        self.attempted = [0] * WEIGHTS

    def data(self, version):
        return np.roll(self._rows, version, axis=0).tobytes()

    def replace(self, client, index):
        with self._writers[index]:
            version = self.attempted[index] = self.attempted[index] + 1
            client.upload(f"w{index}", self.data(version), "q8_0", (ROWS, COLUMNS))
            self.acknowledged[index] = version

    @contextlib.contextmanager
    def expecting(self, index):
        """Yields a function that passes a check if it holds for a version current meanwhile."""
        oldest = self.acknowledged[index]

        def holds_for_one(check):
            newest = self.attempted[index]  # Once: it may move on while the checks run.
            for version in range(oldest, newest):
                with contextlib.suppress(AssertionError):
                    return check(version)
            return check(newest)

        yield holds_for_one


class User:
    """One client. Each of its actions checks what it gets."""

    def __init__(self, address, versions, seed):
        self.address = address
        self.client = ballast.Client(address, timeout=120, retry_for=0)
        self.versions = versions
        self.random = random.Random(seed)

    def multiply(self):
        index, m = self.random.randrange(WEIGHTS), self.random.choice([1, 1, 1, 3, 17, 40])
        rows = self.random.sample(range(len(self.versions.inputs)), m)
        with self.versions.expecting(index) as expect:
            y = self.client.linear(self.versions.inputs[rows], f"w{index}")
            want = self.versions.outputs[rows]
            expect(lambda version: assert_within(y, np.roll(want, version, axis=1), LINEAR))

    def read(self):
        index = self.random.randrange(WEIGHTS)
        with self.versions.expecting(index) as expect, refused("ABORTED"):
            data = self.client.read(f"w{index}")
            expect(lambda version: np.testing.assert_(data == self.versions.data(version)))

    def replace(self):
        self.versions.replace(self.client, self.random.randrange(WEIGHTS))

    def evict(self):
        with refused("FAILED_PRECONDITION"):  # It is in use.
            self.client.evict(f"w{self.random.randrange(WEIGHTS)}")

    def decode(self):
        """With zero queries, attention is the running mean of the cache's values."""
        values = self.versions.inputs[:, None, self.random.randrange(400) :][..., :32]
        want = values.cumsum(0, np.float64) / np.arange(1, len(values) + 1)[:, None, None]
        cuts = [0, *sorted(self.random.sample(range(1, len(values)), 4)), len(values)]
        with self.client.workspace() as workspace:
            for step in map(slice, cuts, cuts[1:]):
                v = values[step]
                got = workspace.attention(0 * v, v, v, causal=True, cache="c", cache_dtype="f32")
                assert_within(got, want[step], EXACT)

    def branch(self):
        """Likewise, with pages so large that they must take turns, and prompts that recur."""
        text = np.resize(self.versions.inputs[self.random.randrange(4)], (200, 1, 64))
        text = text + np.arange(200, dtype=np.float32)[:, None, None] / 100

        def extend(workspace, rows):
            got = workspace.run(MEANS, {"v": rows[workspace.length :]})["mean"]
            assert_within(got[0], LAYERS * rows.mean(0, np.float64), EXACT)

        with self.client.workspace() as trunk:
            extend(trunk, text[: self.random.randrange(100, 190)])
            with trunk.fork() as branch:
                branch.truncate(cut := self.random.randrange(trunk.length))
                extend(branch, np.concatenate([text[:cut], text[:9] + 5]))
                extend(trunk, text)

    def cancel(self):
        """Sends whole requests, some with no time to run, and leaves without their replies."""
        with grpc.insecure_channel(self.address) as channel:
            requests = [self._linear_request(timeout_nanos) for timeout_nanos in (1000, 10**8) * 2]
            call = compute_pb2_grpc.ComputeServiceStub(channel).Linear(iter(requests))
            time.sleep(self.random.random() * 0.02)
            call.cancel()

    def vanish(self):
        """Drops its connection half-way through a request, and through a replacement."""
        request = self._linear_request(10**8)
        request.more = True
        kind = {"dtype": tensor_pb2.DATA_TYPE_Q8_0, "shape": [ROWS, COLUMNS]}
        header = {"name": f"w{self.random.randrange(WEIGHTS)}", "type": kind}
        upload = weights_pb2.UploadWeightRequest(header=header, data=bytes(100_000))
        gone = threading.Event()

        def stalling(message):
            yield message
            gone.wait()

        with grpc.insecure_channel(
            self.address, [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            _calls = (
                compute_pb2_grpc.ComputeServiceStub(channel).Linear(stalling(request)),
                weights_pb2_grpc.WeightServiceStub(channel).UploadWeight.future(stalling(upload)),
            )
            time.sleep(self.random.random() * 0.05)
        gone.set()

    def _linear_request(self, timeout_nanos):
        x = {"sent": {"dtype": tensor_pb2.DATA_TYPE_F32, "shape": self.versions.inputs.shape}}
        op = {"x": x, "weight": f"w{self.random.randrange(WEIGHTS)}"}
        header = {"options": {"timeout": {"nanos": timeout_nanos}}, "op": op}
        return compute_pb2.LinearRequest(header=header, data=self.versions.inputs.tobytes())

    def run(self, until):
        shares = {self.multiply: 80, self.decode: 5, self.replace: 4, self.evict: 4}
        shares |= {self.read: 2, self.cancel: 3, self.vanish: 2, self.branch: 5}
        counts = collections.Counter()
        with self.client:
            while time.monotonic() < until:
                (action,) = self.random.choices(list(shares), list(shares.values()))
                counts["over budget"] += 1
                with refused("RESOURCE_EXHAUSTED"):
                    action()
                    counts.update({"over budget": -1, action.__name__: 1})
        return counts


@contextlib.contextmanager
def refused(code):
    try:
        yield
    except ballast.Error as error:
        if error.code.name != code:
            raise


def memory(server):
    """The server's bytes on the host, and in its device's pool."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    metrics = server.metrics()
    in_use = metrics.total("ballast_resident_bytes") + metrics.total("ballast_prefix_cache_bytes")
    assert in_use <= BUDGET
    assert metrics.total("ballast_swapped_bytes") <= metrics.total("ballast_max_swap_bytes")
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10, metrics.total(
        "ballast_pool_reserved_bytes"
    )


def upload_all(server):
    versions = Versions()
    with ballast.Client(server.address) as client:
        for index in range(WEIGHTS):
            versions.replace(client, index)
    return versions


def soak(server, seconds, clients):
    """Returns how often each action succeeded, and samples of `memory` over time."""
    versions = upload_all(server)
    until = time.monotonic() + seconds
    samples = []
    with ThreadPoolExecutor(clients) as pool:
        users = [User(server.address, versions, seed) for seed in range(clients)]
        runs = [pool.submit(user.run, until) for user in users]
        while time.monotonic() < until:
            samples.append(memory(server))
            time.sleep(seconds / 100)
        counts = sum((run.result() for run in runs), collections.Counter())

    def holds_nothing():
        now = server.metrics()
        workspaces = now.total("ballast_resident_bytes", kind="workspaces")
        workspaces += now.total("ballast_swapped_bytes")
        return workspaces == now.total("ballast_streams") == now.total("ballast_queue_depth") == 0

    eventually(holds_nothing)
    with ballast.Client(server.address) as client:
        client.delete(prefix="")
    assert server.metrics().total("ballast_resident_bytes", kind="weights") == 0
    return counts, np.array(samples)


def kill_during_uploads(server, rounds):
    """Returns how many uploads were acknowledged. None of them may be lost."""
    versions = upload_all(server)
    chance = random.Random(0)
    acknowledged = []

    def upload_until_killed(first):
        with ballast.Client(server.address, retry_for=0) as client, refused("UNAVAILABLE"):
            while True:
                versions.replace(client, (first + 7 * len(acknowledged)) % WEIGHTS)
                acknowledged.append(first)

    for _ in range(rounds):
        with ThreadPoolExecutor(4) as pool:
            uploaders = [pool.submit(upload_until_killed, first) for first in range(4)]
            time.sleep(0.05 + chance.random() * 0.2)
            server.stop(signal.SIGKILL)
            for uploader in uploaders:
                uploader.result()
        server.start()
        with ballast.Client(server.address) as client:
            for index in range(WEIGHTS):
                possible = range(versions.acknowledged[index], versions.attempted[index] + 1)
                assert client.read(f"w{index}") in map(versions.data, possible), f"w{index}"
    return len(acknowledged)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--server", default="build/bin/ballastd")
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kills", type=int, default=100)
    flags = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as store,
        Server(
            flags.server,
            devices=flags.devices,
            memory_budget=BUDGET,
            max_swap_bytes=BUDGET,
            store_dir=store,
        ) as server,
    ):
        if flags.seconds:
            counts, samples = soak(server, flags.seconds, flags.clients)
            evictions = server.metrics().total("ballast_cache_evictions_total")
            print(f"no wrong result: {dict(counts)}, {evictions:.0f} evictions")
            hits = server.metrics().total("ballast_prefix_hits_total")
            swapped = server.metrics().total("ballast_copied_bytes_total", kind="workspaces")
            print(f"{hits:.0f} prefix hits, {swapped / 2**20:.0f} MiB of pages moved")
            peaks = np.array([part.max(0) for part in np.array_split(samples, 4)]) / 2**20
            print(f"peak MiB by quarter: host {peaks[:, 0].round()}, device {peaks[:, 1].round()}")
            assert np.all(peaks[3] <= 1.1 * peaks[1]), "memory grew after the first half"
        if flags.kills:
            uploads = kill_during_uploads(server, flags.kills)
            print(f"{flags.kills} kills lost none of {uploads} acknowledged uploads")


if __name__ == "__main__":
    main()
