"""A large request starts to run while it is still being received."""

import numpy as np
import pytest

import stock
from ballast.v1.compute_pb2 import LinearRequest
from checks import LINEAR, assert_within, eventually, normal
from stock import K, Stream, linear_header

CHUNK_BYTES = 1 << 20
ROWS = 20 * CHUNK_BYTES // (4 * K)


@pytest.fixture
def channel(server, client, connect):
    channel = connect(server)
    stock.upload_ones(channel)
    return channel


def messages(x, **header):
    data = x.tobytes()
    starts = range(0, len(data), CHUNK_BYTES)
    parts = [LinearRequest(data=data[start : start + CHUNK_BYTES], more=True) for start in starts]
    parts[0].header.CopyFrom(LinearRequest.Header(**{**linear_header(len(x)), **header}))
    return [*parts, LinearRequest()]


def expect_product(stream, x, factor=1):
    header, y = stream.reply()
    assert not header.HasField("error"), header
    want = factor * x.astype(np.float64).sum(-1, keepdims=True).repeat(K, 1)
    assert_within(np.frombuffer(y, np.float32), want.ravel(), LINEAR)


def test_a_large_request_gets_its_product(channel, rng):
    x = normal(rng, ROWS, K)
    stream = Stream(channel)
    stream.send(*messages(x), None)
    expect_product(stream, x)


def test_slices_run_before_the_end_and_a_pause_frees_the_weight(server, client, channel, rng):
    def batches():
        return server.metrics().total("ballast_batch_tokens_count")

    def weight_bytes():
        return server.metrics().total("ballast_resident_bytes", kind="weights")

    x, before, one_weight = normal(rng, ROWS, K), batches(), weight_bytes()
    parts = messages(x)
    stream = Stream(channel)
    stream.send(*parts[:10])
    eventually(lambda: batches() > before)

    client.upload("ones", np.full((K, K), 2, np.float32))
    eventually(lambda: weight_bytes() == one_weight)
    stream.send(*parts[10:], None)
    expect_product(stream, x, factor=2)


def test_a_request_with_too_much_data_keeps_nothing(client, channel, rng):
    with client.workspace() as workspace:
        options = {"workspace": workspace.id}
        parts = messages(normal(rng, ROWS, K), options=options, keep="y")
        stream = Stream(channel)
        stream.send(*parts[:-1], LinearRequest(data=b"more"), None)
        stream.error("INVALID_ARGUMENT", ROWS * K * 4 + 4)
        assert not workspace.info().tensors
