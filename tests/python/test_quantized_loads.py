"""Quantizing on the server as a file loads."""

import gguf
import numpy as np
import pytest

import ballast
from checkpoints import write_folder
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


@pytest.mark.parametrize(("source", "dtype"), [("f32", "f16"), ("f32", "bf16"), ("bf16", "f16")])
def test_every_float_but_a_scalar_is_rounded_to_16_bits(client, tmp_path, rng, source, dtype):
    values = normal(rng, 301, 259) * 10.0 ** rng.uniform(-9, 3, (301, 1))
    values[0, :2] = np.inf, -np.inf
    floats = {"w": values, "bias": values[1], "masked": np.array(-1e9)}
    tensors = {name: each.astype(FLOATS[source]) for name, each in floats.items()}
    loaded = client.load(write_folder(tmp_path, tensors, {}), quantize=dtype)
    assert {w.name: w.dtype for w in loaded} == {"w": dtype, "bias": dtype, "masked": source}
    for name in ("w", "bias"):
        want = tensors[name].astype(np.float32).astype(FLOATS[dtype])
        assert client.read(name) == want.tobytes()


def test_value_beyond_f16_refuses_the_load(client, tmp_path):
    write_safetensors(path := tmp_path / "m", {"w": np.float32([1, 65520])})
    with fails("INVALID_ARGUMENT", "'w'", "f16"):
        client.load(path, quantize="f16")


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
