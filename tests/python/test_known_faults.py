"""Small inputs of the kinds that have broken other systems, with their right answers."""

import queue
import shutil

import grpc
import numpy as np
import pytest

import ballast
from ballast import _gguf
from ballast.v1 import tensor_pb2, weights_pb2, weights_pb2_grpc
from checks import EXACT, LINEAR, assert_within, eventually, fails

MIB = 1 << 20


def upload_rows(client, name: str, values: list[int], k: int) -> None:
    """A Q4_0 weight whose row i is all values[i]."""
    blocks = (b"\x00\x3c" + bytes([(8 + value) * 0x11]) * 16 for value in values)
    client.upload(name, b"".join(b * (k // 32) for b in blocks), "q4_0", (len(values), k))


def partial_upload(shape, dtype, data: bytes) -> weights_pb2.UploadWeightRequest:
    header = {"name": "partial", "type": {"dtype": dtype, "shape": shape}}
    return weights_pb2.UploadWeightRequest(header=header, data=data)


def value_rows(*values: float) -> np.ndarray:
    return np.repeat(np.float32(values), 8).reshape(1, 1, len(values), 8)


@pytest.mark.parametrize("after_nan", [False, True])
@pytest.mark.parametrize("k", [32, 96, 192, 3200])
def test_rows_off_the_tile_size(client, k, after_nan):
    if after_nan:
        client.upload("nan", np.full((256, 1024), np.nan, np.float32))
        client.linear(np.full((65, 1024), np.nan, np.float32), "nan")
        client.delete("nan")
    upload_rows(client, "w", [1] * 4, k)
    for m in (1, 9, 65):
        assert_within(client.linear(np.ones((m, k), np.float32), "w"), np.full((m, 4), k), LINEAR)


def test_odd_row_count(client):
    upload_rows(client, "w", [1, 2, 3], 96)
    y = client.linear(np.float32([[1] * 96, [2] * 96]), "w")
    assert_within(y, [[96, 192, 288], [192, 384, 576]], LINEAR)


@pytest.mark.parametrize("m", [1, 63, 64, 512])
def test_no_hidden_f16_overflow(client, m):
    upload_rows(client, "w", [1] * 4, 256)
    x = np.full((m, 256), 4096, np.float32)
    assert_within(client.linear(x, "w"), np.full((m, 4), 1048576), LINEAR)
    x[:] = [100000] + [0] * 255
    assert_within(client.linear(x, "w"), np.full((m, 4), 100000), LINEAR)


def test_f16_weights_do_not_accumulate_in_f16(client):
    client.upload("w", np.ones((4, 4096), np.float16))
    assert_within(client.linear(np.ones(4096, np.float32), "w"), [4096] * 4, LINEAR)


def test_reply_and_upload_over_4_mib(client, rng):
    upload_rows(client, "w", [1] * 1024, 32)
    y = client.linear(np.ones((1025, 32), np.float32), "w")
    assert_within(y, np.full((1025, 1024), 32), LINEAR)
    big = rng.standard_normal((2048, 1024), np.float32)
    client.upload("big", big)
    assert client.read("big") == big.tobytes()


def test_fully_masked_row_is_zero(client):
    mask = np.float32([[0, 0], [-np.inf, -np.inf], [0, -np.inf]])
    o = client.attention(value_rows(0, 0, 0), value_rows(0, 0), value_rows(2, 4), mask=mask)
    assert_within(o, value_rows(3, 0, 2), EXACT)


def test_causal_mask_ends_at_the_last_key(client):
    v = value_rows(1, 2, 3, 4, 5)
    o = client.attention(value_rows(0, 0), np.zeros_like(v), v, causal=True)
    assert_within(o, value_rows(2.5, 3), EXACT)


def test_gelu_does_not_overflow(client):
    y = client.elementwise("gelu_tanh", np.float32([-40, -13.5, 1, 11, 40]))
    np.testing.assert_allclose(y, [0, 0, 0.841192, 11, 40], atol=1e-5)


@pytest.mark.parametrize(
    ("split_halves", "want"),
    [(False, [-1.14264, 1.92208, 2.95985, 4.02980]), (True, [-1.98411, 1.95990, 2.46238, 4.01980])],
)
def test_rope_layouts(client, split_halves, want):
    y = client.rope(np.float32([[1, 2, 3, 4]]), np.int32([1]), split_halves=split_halves)
    assert_within(y, [want], EXACT)


def test_split_gguf_loads_whole_or_not_at_all(client, tmp_path):
    shards = [tmp_path / f"m-0000{i + 1}-of-00002.gguf" for i in range(2)]
    for i, shard in enumerate(shards):
        split = {"no": np.uint16(i), "count": np.uint16(2), "tensors.count": np.int32(2)}
        metadata = {f"split.{key}": value for key, value in split.items()}
        _gguf.write(shard, {f"t{i}": np.full(8, i, np.float32)}, metadata)
    assert sorted(weight.name for weight in client.load(shards[0])) == ["t0", "t1"]
    assert client.dequantize("t1").tolist() == [1] * 8

    client.delete(prefix="")
    shards[1].unlink()
    with pytest.raises(ballast.Error, match=shards[1].name):
        client.load(shards[0])
    assert client.weights() == []


def test_dropped_uploads_leak_nothing_and_a_full_device_goes_on(start_server, device):
    server = start_server(devices=device, memory_budget="64MiB")
    with ballast.Client(server.address) as client, grpc.insecure_channel(server.address) as channel:

        def used() -> int:
            return client.info().devices[0].weight_bytes

        baseline = used()
        stub = weights_pb2_grpc.WeightServiceStub(channel)
        for _ in range(100):
            messages = queue.SimpleQueue()
            messages.put(partial_upload([256, 1024], tensor_pb2.DATA_TYPE_F32, bytes(MIB // 2)))
            call = stub.UploadWeight.future(iter(messages.get, None))
            while not messages.empty():
                client.weights()
            call.cancel()
            messages.put(None)
        eventually(lambda: used() == baseline)
        assert client.weights() == []

        client.upload("pinned", np.ones((12 * 1024, 1024), np.float32), pin=True)
        with fails("RESOURCE_EXHAUSTED", reason="over_budget"):
            client.upload("more", np.ones((8 * 1024, 1024), np.float32))
        y = client.linear(np.ones(1024, np.float32), "pinned")
        assert_within(y, np.full(12 * 1024, 1024), EXACT)


def test_half_an_upload_is_no_weight(client):
    with fails("INVALID_ARGUMENT", 36, 18):
        client.upload("w", bytes(18), "q4_0", (2, 32))
    assert client.weights() == []


def test_file_cut_short_is_an_error_on_reload(client, tmp_path):
    path = tmp_path / "m.gguf"
    _gguf.write(path, {"w": np.ones((64, 64), np.float32)})
    client.load(path)
    client.evict("w")
    with path.open("r+b") as file:
        file.truncate(4096)
    with fails("FAILED_PRECONDITION", "m.gguf", reason="source_changed"):
        client.linear(np.ones(64, np.float32), "w")

    with pytest.raises(ballast.Error, match=r"cut\.gguf"):
        client.load(shutil.copy(path, tmp_path / "cut.gguf"), prefix="cut/")
    assert client.weights("cut/") == []


@pytest.mark.parametrize("index", [2, -1])
def test_gather_outside_the_table_leaves_the_device_healthy(client, index):
    upload_rows(client, "table", [1, 2], 32)
    with fails("INVALID_ARGUMENT", index):
        client.gather(np.int32([index]), "table")
    assert client.gather(np.int32([1]), "table").tolist() == [[2] * 32]
