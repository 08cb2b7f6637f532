"""Uploading, listing and managing weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
from ballast import _gguf, _tensors
from checks import EXACT, assert_within, fails, normal
from reference import f64
from tiny_models import write_safetensors


def test_server_describes_itself(client, device):
    client.upload("w", np.ones((64, 64), np.float32))
    info = client.info()
    assert info.version == ballast.__version__
    assert [(d.name, d.weights) for d in info.devices] == [(device, 1)]
    assert 64 * 64 * 4 <= info.devices[0].weight_bytes < info.devices[0].budget_bytes
    assert "q4_k" in info.formats
    assert "u8" in set(info.dtypes) - set(info.formats)
    assert "linear" in info.ops


@pytest.mark.parametrize("dtype", _tensors.NUMPY_DTYPES)
def test_array_of_any_dtype_is_held_as_it_is(client, device, dtype):
    array = np.arange(6).reshape(2, 3).astype(_tensors.NUMPY_DTYPES[dtype])
    weight = client.upload("w", array)
    assert (weight.name, weight.dtype, weight.shape, weight.device) == ("w", dtype, (2, 3), device)
    assert client.read("w") == array.tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 1, 2, 1, 3), (1 << 18,), (1 << 18, 2)])
def test_any_shape_round_trips(client, rng, shape):
    array = normal(rng, *shape)
    client.upload("w", array)
    np.testing.assert_array_equal(client.dequantize("w"), array, strict=True)


def test_list_crosses_pages_and_delete_selects(client, tmp_path):
    names = [f"t{i:04}" for i in range(1100)]
    write_safetensors(tmp_path / "m.safetensors", dict.fromkeys(names, np.ones(1)))
    client.load(tmp_path / "m.safetensors")
    assert [weight.name for weight in client.weights()] == names
    with fails("NOT_FOUND", "absent", reason="weight_not_found"):
        client.delete("t0000", "absent")
    assert client.delete("t0000", prefix="t10") == 101
    assert [weight.name for weight in client.weights("t000")] == names[1:10]


def test_evicted_weight_returns_on_use_and_pinned_one_stays(client, tmp_path, rng):
    w, x = normal(rng, 8, 16), normal(rng, 16)
    _gguf.write(tmp_path / "m.gguf", {"w": w})
    client.load(tmp_path / "m.gguf")
    assert client.evict("w") == 1
    assert not client.weight("w").resident
    assert_within(client.linear(x, "w"), f64(w) @ x, EXACT)
    client.evict("w")
    client.prefetch("w")
    assert client.weight("w").resident
    client.pin("w")
    with fails("FAILED_PRECONDITION", "pinned"):
        client.evict("w")
    client.unpin("w")
    assert client.evict(prefix="") == 1


def test_reuse_sends_only_what_the_server_lacks(client, rng):
    def bytes_sent(name: str, array: np.ndarray) -> int:
        sent = [0]
        client.upload(name, array, reuse=True, progress=lambda done, _: sent.append(done))
        assert client.read(name) == array.tobytes()
        return sent[-1]

    array = normal(rng, 600, 600)
    assert bytes_sent("a", array) == array.nbytes
    assert bytes_sent("a", array) == bytes_sent("b", array) == 0
    assert bytes_sent("c", array.reshape(300, 1200)) == array.nbytes


def test_upload_interrupted_by_its_callback_leaves_nothing(client):
    def interrupt(done: int, total: int) -> None:
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.upload("w", np.ones(1 << 20, np.float32), progress=interrupt)
    assert client.weights() == []


def test_calls_see_the_old_weight_or_the_new(client):
    def replace() -> None:
        for value in range(2, 20):
            client.upload("w", np.full((128, 256), value, np.float32))

    client.upload("w", np.ones((128, 256), np.float32))
    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(replace)
        while not replacing.done():
            assert len(set(client.linear(np.ones(256, np.float32), "w"))) == 1
        replacing.result()
    assert client.linear(np.ones(256, np.float32), "w")[0] == 19 * 256


@pytest.mark.parametrize(
    ("arguments", "quoted"),
    [
        ((bytes(40), "q4_0", (2, 32)), [36]),
        ((bytes(8 << 20), "f32", (3,)), [12]),
        ((bytes(18), "q4_0", (1, 31)), [31, 32]),
        ((b"", "f32", (1 << 62, 1 << 62)), [1 << 62]),
        ((b"", "f32", (-2,)), [-2]),
        ((b"1234",), ["dtype", "shape"]),
        ((b"1234", "Q4_K", (4,)), ["'Q4_K'", "q4_k"]),
        ((np.ones(4, np.float32), "f16", (8,)), ["f32", "f16"]),
        ((np.array(["text"]),), ["U4"]),
    ],
)
def test_bad_upload_keeps_the_old_weight(client, arguments, quoted):
    client.upload("w", np.float32([7]))
    with fails("INVALID_ARGUMENT", *quoted):
        client.upload("w", *arguments)
    assert client.dequantize("w").tolist() == [7]
