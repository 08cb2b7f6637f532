"""Quantizing on the server as a file loads."""

import gguf
import numpy as np
import pytest

import ballast
from checks import FLOATS, fails, normal
from tiny_models import write_safetensors


def reference(values: np.ndarray, dtype: str) -> bytes:
    return gguf.quantize(
        values.astype(np.float32), gguf.GGMLQuantizationType[dtype.upper()]
    ).tobytes()


def write_gguf(path, values: np.ndarray, byte_order=gguf.GGUFEndian.LITTLE):
    writer = gguf.GGUFWriter(path, "test", endianess=byte_order)
    if values.dtype == FLOATS["bf16"]:
        writer.add_tensor("w", values.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor("w", values.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_bits_are_those_of_the_gguf_package(client, tmp_path, rng, source, dtype):
    values = normal(rng, 300, 256) * 10.0 ** rng.uniform(-9, 3, (300, 1))
    values[0], values[1] = 0, -0.0
    values[2] = np.tile([-3, 3], 128)  # Equal peaks.
    for row, peak in enumerate([127, -127, 8, -8], 3):  # Values halfway between two steps.
        values[row] = rng.integers(-2 * abs(peak), 2 * abs(peak), 256) / 2
        values[row, ::32] = peak
    values = values.astype(FLOATS[source])
    client.load(write_gguf(tmp_path / "m.gguf", values), quantize=dtype)
    assert client.read("w") == reference(values, dtype)


def test_big_endian_file_is_quantized_by_its_values(client, tmp_path, rng):
    values = normal(rng, 4, 64)
    client.load(write_gguf(tmp_path / "m.gguf", values, gguf.GGUFEndian.BIG), quantize="q4_0")
    assert client.read("w") == reference(values, "q4_0")


def test_only_matrices_of_whole_blocks_that_are_not_kept_change(client, tmp_path, rng):
    shapes = {"w": (3, 64), "router.0": (3, 64), "odd": (3, 40), "bias": (64,), "conv": (2, 3, 32)}
    write_safetensors(path := tmp_path / "m", {n: normal(rng, *s) for n, s in shapes.items()})
    loaded = client.load(path, quantize="q8_0", keep="router.*")
    assert {w.name: w.dtype for w in loaded} == dict.fromkeys(shapes, "f32") | {"w": "q8_0"}
    with fails("ALREADY_EXISTS", "'w'", reason="name_taken"):
        client.load(path)
    with fails("NOT_FOUND", "ruoter"):
        client.load(path, quantize="q8_0", keep="ruoter.*")
    with fails("INVALID_ARGUMENT", "q4_k"):
        client.load(path, quantize="q4_k")


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_value_that_cannot_be_held_refuses_the_load(client, tmp_path, value):
    write_safetensors(path := tmp_path / "m", {"mask": np.float32([[0] * 31 + [value]])})
    with fails("INVALID_ARGUMENT", "'mask'", "keep"):
        client.load(path, quantize="q8_0")
    assert client.weights() == []


def test_weight_of_many_pieces_survives_eviction_and_a_restart(start_server, tmp_path, rng):
    values = normal(rng, 3001, 256)
    write_safetensors(path := tmp_path / "m", {"w": values})
    server = start_server(store_dir=tmp_path / "store", max_inflight_bytes="16MiB")
    with ballast.Client(server.address) as client:
        (weight,) = client.load(path, quantize="q8_0")
        client.evict("w")
        assert client.read("w") == reference(values, "q8_0")
        server.stop()
        server.start()
        assert client.weight("w").version == weight.version
        assert client.read("w") == reference(values, "q8_0")
        client.evict("w")
        write_safetensors(path, {"w": -values})
        with fails("FAILED_PRECONDITION", reason="source_changed"):
            client.read("w")
