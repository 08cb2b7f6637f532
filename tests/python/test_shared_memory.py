"""Clients on a Unix socket compute through shared memory, under all the rules of gRPC's streams."""

import asyncio
import mmap
import os
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest

import ballast
from ballast._framing import frame
from ballast.v1 import compute_pb2, error_pb2
from checks import EXACT, assert_within, eventually, fails, normal
from tiny_models import Decoder

MIB = 1 << 20
ONE = np.float32([1])
LARGE = np.arange(MIB, dtype=np.float32)


@pytest.fixture
def start_local(start_server, tmp_path):
    return lambda **flags: start_server(listen=f"unix:{tmp_path}/s", **flags)


def negates(client, x=LARGE) -> bool:
    return np.array_equal(client.elementwise("neg", x), -x)


def gauge(server, name: str) -> float:
    return server.metrics().total(f"ballast_{name}")


class BareStream:
    """An Elementwise stream, written from docs/api.md alone, which can also break its rules."""

    RING = 256 << 10

    def __init__(self, server, method="Elementwise"):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(30)
        self.socket.connect(server.address.removeprefix("unix:"))
        self.socket.sendall(f"BALLAST-SHARED/1\n/ballast.v1.ComputeService/{method}\n\n".encode())
        self.descriptors = []
        self.written = 0

    def memory(self):
        while not (found := socket.recv_fds(self.socket, 1, 1)[1]):
            pass
        self.descriptors += found
        return mmap.mmap(found[0], 0)

    def open(self):
        self.mailbox = self.memory()
        return self

    def send(self, message, flags=0, offset=0, in_area=0, size=None):
        envelope = struct.pack("=IIQQ", size or len(message), flags, offset, in_area)
        start = 4096 + self.written
        self.mailbox[start : start + 24 + len(message)] = envelope + message
        self.written += 24 + len(message)
        self.mailbox[:8] = struct.pack("=Q", self.written)
        self.socket.send(b".")

    def get_area(self):
        self.send(next(frame(negation(1 << 15), [memoryview(bytes(1 << 17))])), flags=1)
        return self.memory()

    def ending(self) -> tuple[str, str]:
        notices = b""
        with suppress(ConnectionResetError):
            while part := self.socket.recv(4096):
                notices += part
        error = error_pb2.Error.FromString(notices.partition(b"E")[2])
        return next(c.name for c in grpc.StatusCode if c.value[0] == error.code), error.message

    def close(self):
        self.socket.close()
        for descriptor in self.descriptors:
            os.close(descriptor)


def negation(count: int) -> bytes:
    op = {"function": "ELEMENTWISE_FUNCTION_NEG"}
    op["a"] = {"sent": {"dtype": "DATA_TYPE_F32", "shape": [count]}}
    return compute_pb2.ElementwiseRequest(header={"op": op}).SerializeToString()


@pytest.mark.parametrize("limit", ["2GiB", "1MiB"])
def test_answers_are_right_at_every_size_with_an_area_or_none(start_local, device, rng, limit):
    server = start_local(devices=device, max_shared_bytes=limit)
    w = normal(rng, 48, 64)
    p = ballast.Program()
    x = p.input("x", "f32", (ballast.TOKENS, 64))
    flags = p.input("flags", "bool", (3,))
    p.output(odd=p.elementwise("not", flags), y=p.linear(x, "w"), twice=x + x)
    with ballast.Client(server.address) as client, client.workspace() as workspace:
        client.upload("w", w)
        results = []
        for rows in (0, 1, 255, 256, 1000, 1000, 3, 4097, 4097, 999, 9000, 9000, 1):
            given = normal(rng, rows, 64)
            inputs = {"x": given, "flags": np.array([True, False, True])}
            results.append((given, client.linear(given, "w"), client.run(p, inputs)))
            assert np.array_equal(workspace.read(workspace.keep("x", given)), given)
        for given, y, outputs in results:  # No later call has touched them.
            assert_within(y, given.astype(np.float64) @ w.T, EXACT)
            assert_within(outputs["y"], given.astype(np.float64) @ w.T, EXACT)
            assert np.array_equal(outputs["twice"], 2 * given)
            assert outputs["odd"].tolist() == [False, True, False]
        assert (gauge(server, "shared_bytes") > 0) == (limit == "2GiB")
        assert not any("WARN" in line for line in server.log)
    eventually(lambda: gauge(server, "shared_bytes") == gauge(server, "inflight_bytes") == 0)


def test_memory_is_made_once_and_requests_are_counted(start_local):
    def mapped():
        maps = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
        return [line for line in maps if "memfd:ballast" in line]

    server = start_local()
    with ballast.Client(server.address) as client:
        assert negates(client)
        first = mapped()
        assert negates(client) and negates(client, LARGE[:100_000]) and negates(client, ONE)
        assert mapped() == first and len(first) == 2
        metrics = server.metrics()
        assert metrics.total("ballast_requests_total", rpc="Elementwise", code="OK") == 4
        for direction in ("received", "sent"):
            moved = metrics.total("ballast_message_bytes_total", direction=direction)
            assert 0 < moved - (2 * LARGE.nbytes + 400_004) < 1000


def test_idle_stream_uses_no_core(start_local):
    def states():
        threads = Path(f"/proc/{server.process.pid}/task").iterdir()
        return {(thread / "stat").read_text().rpartition(")")[2].split()[0] for thread in threads}

    server = start_local()
    with ballast.Client(server.address) as client:
        assert all(negates(client, ONE) for _ in range(100))
        eventually(lambda: states() == {"S"})
        assert negates(client, ONE)


def test_threads_and_tasks_get_their_own_answers(start_local):
    async def with_tasks():
        async with ballast.aio.Client(server.address) as aio:
            for _ in range(2):
                results = await asyncio.gather(*(aio.elementwise("neg", x) for x in inputs))
                assert all(np.array_equal(y, -x) for x, y in zip(inputs, results, strict=True))
            assert gauge(server, "shared_bytes") > 0
            server.process.send_signal(signal.SIGSTOP)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(aio.elementwise("neg", 7 * ONE), 0.05)
            server.process.send_signal(signal.SIGCONT)
            assert await aio.elementwise("neg", ONE) == -1

    server = start_local()
    inputs = [LARGE[i : 40_000 * i + 1] for i in range(8)]
    asyncio.run(with_tasks())
    with ballast.Client(server.address) as client, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda x: negates(client, x), inputs * 4))


def test_requests_sent_ahead_are_answered_in_order(start_local):
    with ballast.Client(start_local().address) as client:
        assert negates(client)
        inputs = [LARGE + i for i in range(4)]
        requests = ((negation(MIB), [x.view(np.uint8).data]) for x in inputs)
        answers = client._replicas.on_any(lambda c: [*c.pipeline("ElementwiseRequest", requests)])
        assert [data for _, data in answers] == [(-x).tobytes() for x in inputs]


@pytest.mark.parametrize(("quick_seconds", "streams"), [(0, 1), (1000, 2)])
def test_a_large_request_sent_ahead_is_not_left_half_sent(
    start_local, monkeypatch, quick_seconds, streams
):
    monkeypatch.setattr(ballast._connection, "_QUICK_SECONDS", quick_seconds)
    send, used = ballast._shared_stream.SharedStream.send, set()

    def checked_send(stream, request):
        send(stream, request)
        used.add(stream)
        assert stream._unanswered > 1 or not stream._unsent

    monkeypatch.setattr(ballast._shared_stream.SharedStream, "send", checked_send)
    with ballast.Client(start_local().address) as client:
        inputs = [LARGE + i for i in range(5)]
        requests = ((negation(MIB), [x.view(np.uint8).data]) for x in inputs)
        answers = client._replicas.on_any(lambda c: [*c.pipeline("ElementwiseRequest", requests)])
    assert [data for _, data in answers] == [(-x).tobytes() for x in inputs]
    assert len(used) == streams


def test_loop_on_the_server_is_read_or_cut_short(start_local, tmp_path):
    tiny, prompt = Decoder(), [5, 17, 3]
    server = start_local()
    with ballast.Client(server.address) as client:
        model = ballast.models.CausalLM(client, tiny.write(tmp_path / "m.gguf"), cache_dtype="f32")
        want = tiny.greedy(prompt, 8)
        with closing(model.generate(prompt, 50)) as text:
            assert [next(text), next(text)] == want[:2]
        eventually(lambda: not client.workspaces())
        assert [text.tokens for text in model.generate([prompt] * 3, 8)] == [want] * 3
        assert "memfd:ballast" in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_tokens_apply(start_local, tmp_path):
    (tokens := tmp_path / "tokens").write_text("compute first\n")
    server = start_local(token_file=tokens, reload_interval="50ms")
    with closing(BareStream(server)) as stream:
        notice, descriptors, _, _ = socket.recv_fds(stream.socket, 1, 1, socket.MSG_PEEK)
        assert (notice, descriptors) == (b"E", [])
    with ballast.Client(server.address, token="wrong") as client, fails("UNAUTHENTICATED"):
        negates(client)
    with ballast.Client(server.address, token="first") as client:
        assert negates(client)
        (tmp_path / "next").write_text("compute second\n")
        (tmp_path / "next").replace(tokens)
        eventually(lambda: gauge(server, "shared_bytes") == 0)
        with fails("UNAUTHENTICATED"):
            negates(client)


@pytest.mark.parametrize("flag", ["max_request_bytes", "max_inflight_bytes"])
def test_limits_hold_for_tensors_in_the_area(start_local, flag):
    with ballast.Client(start_local(**{flag: "3MiB"}).address, retry_for=0) as client:
        for _ in range(2):
            with fails("RESOURCE_EXHAUSTED", f"--{flag}"):
                negates(client)
        assert negates(client, LARGE[: MIB // 4])


def test_streams_count_against_their_limit_and_make_way(start_local):
    server = start_local(max_streams=1, client_share="100%")
    with closing(BareStream(server).open()) as idle, ballast.Client(server.address) as client:
        assert negates(client, ONE)
        assert idle.ending()[0] == "UNAVAILABLE"


def test_deadline_drain_and_restart(start_local):
    server = start_local()
    with ballast.Client(server.address, timeout=0.5) as client:
        assert negates(client)
        server.process.send_signal(signal.SIGSTOP)
        for _ in ("on the open stream", "on a new one"):
            with fails("DEADLINE_EXCEEDED"):
                negates(client)
        server.process.send_signal(signal.SIGCONT)
    with ballast.Client(server.address) as client:
        for how, status in ((signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)):
            assert negates(client)
            assert server.stop(how) == status
            assert not any("cancelling" in line for line in server.log)
            server.start()
        assert negates(client)
        assert gauge(server, "shared_bytes") > 0


def test_client_behind_a_proxy_uses_grpc(start_local, tmp_path):
    def forward(source, sink):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                near, far = proxy.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(server.address.removeprefix("unix:"))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=forward, args=ends, daemon=True).start()

    server = start_local()
    with socket.create_server(f"{tmp_path}/proxy", family=socket.AF_UNIX) as proxy:
        threading.Thread(target=accept, daemon=True).start()
        with ballast.Client(f"unix:{tmp_path}/proxy") as client:
            assert negates(client)
            assert gauge(server, "shared_bytes") == 0
        proxy.shutdown(socket.SHUT_RDWR)


def test_client_that_breaks_the_rules_is_told_which(start_local):
    server = start_local(stall_timeout="200ms")
    slips = [
        ({"message": b"", "size": 2**32 - 1}, "RESOURCE_EXHAUSTED", "--max_message_bytes"),
        ({"message": negation(1), "flags": 1, "in_area": 2**64 - 1}, "INVALID_ARGUMENT", "area"),
        (
            {"message": negation(1), "flags": 1, "offset": 8, "in_area": 4},
            "INVALID_ARGUMENT",
            "area",
        ),
        ({"message": b"\xff" * 9}, "INVALID_ARGUMENT", "not Protobuf"),
        ({"message": negation(1) + b"\x18\x01"}, "DEADLINE_EXCEEDED", "--stall_timeout"),
    ]
    for fields, code, words in slips:
        with closing(BareStream(server).open()) as stream:
            stream.get_area()
            stream.send(**fields)
            ended, message = stream.ending()
            assert ended == code and words in message
    with closing(BareStream(server, "CreateProgram")) as stream:
        assert stream.ending()[0] == "INVALID_ARGUMENT"


def test_rewriting_shrinking_or_abandoning_the_memory_harms_nobody_else(start_local, device, rng):
    def bystander():
        with ballast.Client(server.address, retry_for=0) as client:
            while not done.is_set():
                assert negates(client, LARGE[: 1 << 15])

    server = start_local(devices=device)
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        unharmed = pool.submit(bystander)
        try:
            for turn in range(30):
                with closing(BareStream(server).open()) as stream, suppress(BrokenPipeError):
                    area = stream.get_area()
                    for descriptor in stream.descriptors:
                        with pytest.raises(PermissionError):
                            os.ftruncate(descriptor, 0)
                    for _ in range(8):
                        stream.send(negation(1 << 15), flags=1, in_area=1 << 17)
                    for memory in (area, stream.mailbox)[: turn % 3]:
                        if turn % 2:
                            memory.madvise(mmap.MADV_REMOVE)
                        else:
                            memory[:] = rng.bytes(len(memory))
                    stream.socket.send(b".")
        finally:
            done.set()
        unharmed.result()
    gauges = ("streams", "shared_bytes", "inflight_bytes")
    eventually(lambda: not any(gauge(server, name) for name in gauges))
    assert server.stop() == 0
