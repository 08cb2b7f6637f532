"""How the client takes arrays, and shares itself between threads."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import ballast
from ballast._framing import CHUNK_BYTES, frame
from ballast.v1 import compute_pb2
from checks import EXACT, assert_within, fails, normal
from reference import f64

LAYOUTS = {
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::2, ::-3],
    "broadcast": lambda x: np.broadcast_to(x[0], (3, 6)),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1),
    "scalar": lambda x: x[0, 0, ...],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout(client, rng, layout):
    x = LAYOUTS[layout](normal(rng, 4, 6))
    y = client.elementwise("neg", x)
    np.testing.assert_array_equal(y, np.asarray(-x, np.float32), strict=True)
    assert y.flags.writeable
    client.upload("w", x)
    np.testing.assert_array_equal(client.dequantize("w"), x)


def test_float64_is_refused_rather_than_rounded(client):
    with fails("INVALID_ARGUMENT", "float64", "astype"):
        client.elementwise("neg", np.ones(3))


@pytest.mark.parametrize(
    "sizes", [[], [0], [127, 1], [CHUNK_BYTES], [CHUNK_BYTES, 1], [5, 2 * CHUNK_BYTES, 0, 9]]
)
def test_frames_are_messages_that_join_to_the_data(rng, sizes):
    parts = [rng.bytes(size) for size in sizes]
    head = compute_pb2.RunRequest(header={"program_id": "p"}).SerializeToString()
    messages = [*map(compute_pb2.RunRequest.FromString, frame(head, [*map(memoryview, parts)]))]
    later = len(messages) - 1
    assert [m.header.program_id for m in messages] == ["p"] + [""] * later
    assert [m.more for m in messages] == [True] * later + [False]
    assert b"".join(m.data for m in messages) == b"".join(parts)
    assert max(len(m.data) for m in messages) <= CHUNK_BYTES


def test_threads_get_their_own_answers_and_errors(client, rng):
    client.upload("w", w := normal(rng, 64, 64))

    def work(seed: int) -> None:
        x = normal(np.random.default_rng(seed), seed % 5 + 1, 64)
        if seed % 7 == 0:
            with fails("NOT_FOUND", f"absent{seed}"):
                client.linear(x, f"absent{seed}")
            assert np.isnan(client.linear(x * np.float32("nan"), "w")).all()
        assert_within(client.linear(x, "w"), f64(x) @ w.T, EXACT)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(300)))


def test_last_reply_is_the_calling_threads(client, server, device, rng):
    assert client.last_reply is None
    client.elementwise("exp", normal(rng, 1000))
    reply = client.last_reply
    assert (reply.address, reply.device, reply.profile) == (server.address, device, ())
    assert reply.compute_seconds > 0
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: client.last_reply).result() is None


def test_closed_client_says_so(server):
    with ballast.Client(server.address) as client:
        client.elementwise("neg", np.float32([1]))
    with fails("CANCELLED", "closed"):
        client.elementwise("neg", np.float32([1]))
    with fails("CANCELLED", "closed"):
        client.weights()


def test_error_survives_pickling():
    error = ballast.WorkspaceLostError(grpc.StatusCode.NOT_FOUND, "gone", "workspace_lost", "id")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), vars(copy)) == (type(error), vars(error))


def test_unclosed_client_exits_cleanly_and_imports_no_extras(server):
    program = f"""if True:
        import sys, ballast, numpy
        client = ballast.Client({server.address!r})
        client.elementwise("neg", numpy.float32([1]))
        assert not {{"torch", "tokenizers", "rich", "typer"}} & set(sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
