"""Folders in FP8, AWQ, GPTQ, compressed-tensors and MXFP4, as weights."""

import numpy as np
import pytest

import ballast
from checkpoints import SCHEMES, Scheme, draw_mxfp4, write_folder
from checks import FLOATS, LINEAR, assert_within, fails, normal
from reference import f64


def write_linear(folder, scheme: Scheme, shape=(40, 64), shards=1, **changes):
    """A folder with the Linear "w". A change of None leaves a tensor out."""
    parts, values = scheme.draw(shape)
    tensors = {f"w.{end}": part for end, part in (parts | changes).items() if part is not None}
    return write_folder(folder, tensors, scheme.config, shards), values


def values_of(client, scheme: Scheme) -> np.ndarray:
    if not scheme.shuffled:
        return client.dequantize("w.weight")
    order = np.frombuffer(client.read("w.column_order"), np.int32)
    return client.dequantize("w.sorted_weight")[:, np.argsort(order)]


@pytest.mark.parametrize("shape", [(136, 256), (40, 288)])
@pytest.mark.parametrize("name", SCHEMES)
def test_linear_is_one_weight_with_exactly_its_values(client, tmp_path, rng, name, shape):
    scheme = SCHEMES[name]
    folder, values = write_linear(tmp_path, scheme, shape, shards=2)
    matrix, *orders = sorted(client.load(folder), key=lambda weight: -len(weight.shape))
    assert (matrix.shape, len(orders)) == (shape, scheme.shuffled)
    assert matrix.size_bytes * 8 / values.size <= scheme.bits + 1.25
    np.testing.assert_array_equal(values_of(client, scheme), values)
    x = normal(rng, 3, shape[1])
    given = client.index_select(x, orders[0].name, axis=-1) if orders else x
    assert_within(client.linear(given, matrix.name), f64(x) @ values.T, LINEAR)


def test_pieces_may_end_anywhere_and_give_one_version(client, start_server, device, tmp_path):
    with ballast.Client(start_server(devices=device, max_inflight_bytes="64KiB").address) as small:
        for name, scheme in SCHEMES.items():
            folder, values = write_linear(tmp_path / name, scheme, (1096, 160))
            loads = [each.load(folder, replace=True) for each in (client, small)]
            assert [w.version for w in loads[0]] == [w.version for w in loads[1]]
            np.testing.assert_array_equal(values_of(small, scheme), values)


@pytest.mark.parametrize("kind", ["mxfp4", *FLOATS])
def test_gpt_oss_experts_become_rows(client, tmp_path, rng, kind):
    name, config = "mlp.experts.down_proj", {"model_type": "gpt_oss"}
    blocks, scales, values = draw_mxfp4((3, 603, 96), rng)
    if kind == "mxfp4":
        tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["*"]}
    else:
        tensors = {name: values.swapaxes(1, 2).astype(FLOATS[kind])}
    (weight,) = client.load(write_folder(tmp_path, tensors, config))
    assert (weight.name, weight.dtype) == (f"{name}.T", kind)
    np.testing.assert_array_equal(client.dequantize(weight.name), values)


def test_layers_may_differ_and_some_stay_floats(client, tmp_path, rng):
    schemes = {"a": SCHEMES["gptq"], "b": Scheme("gptq", 8, (1, 32))}
    drawn = {stem: scheme.draw((16, 256)) for stem, scheme in schemes.items()}
    tensors = {f"{stem}.{end}": x for stem, (parts, _) in drawn.items() for end, x in parts.items()}
    tensors["lm_head.weight"] = normal(rng, 8, 32)
    config = schemes["a"].config
    config["quantization_config"]["dynamic"] = {"+:b": {"bits": 8, "group_size": 32}, "-:lm": {}}
    loaded = client.load(write_folder(tmp_path, tensors, config))
    assert sorted(weight.dtype for weight in loaded) == ["f32", "int4_g128", "int8_g32"]
    for stem, (_, values) in drawn.items():
        np.testing.assert_array_equal(client.dequantize(f"{stem}.weight"), values)


def test_weight_returns_from_eviction_and_from_the_store(start_server, tmp_path):
    scheme = SCHEMES["gptq8-shuffled"]
    folder, values = write_linear(tmp_path / "m", scheme, (40, 128), shards=3)
    server = start_server(store_dir=tmp_path / "store", preload=f"p/={folder}")
    with ballast.Client(server.address) as client:
        before = client.load(folder)
        assert [w.generation for w in client.load(folder)] == [w.generation for w in before]
        assert client.read("p/w.sorted_weight") == client.read("w.sorted_weight")
        client.upload("copy", client.read("w.sorted_weight"), "int8_g32", values.shape)
        assert client.evict(prefix="") == 5
        np.testing.assert_array_equal(values_of(client, scheme), values)
    server.stop()
    with ballast.Client(start_server(store_dir=tmp_path / "store").address) as client:
        np.testing.assert_array_equal(values_of(client, scheme), values)
        assert client.read("copy") == client.read("w.sorted_weight")


@pytest.mark.parametrize("name", ["awq", "fp8-block"])
def test_store_that_refers_to_the_stored_tensors_still_has_them(start_server, tmp_path, name):
    """As an earlier server, which converted nothing, left it."""
    folder, values = write_linear(tmp_path / "m", SCHEMES[name])
    server = start_server(store_dir=tmp_path / "store")
    with ballast.Client(server.address) as client:
        client.load(folder, raw=True)
    server.stop()
    assert b"conversion" not in (tmp_path / "store/v1/journal").read_bytes().replace(
        bytes(tmp_path), b""
    )
    with ballast.Client(start_server(store_dir=tmp_path / "store").address) as client:
        for end, tensor in SCHEMES[name].draw(values.shape)[0].items():
            assert client.read(f"w.{end}") == tensor.tobytes()
        client.load(folder)
        np.testing.assert_array_equal(client.dequantize("w.weight"), values)


@pytest.mark.parametrize("shard", range(3))
def test_change_to_any_of_its_tensors_is_noticed(client, tmp_path, shard):
    folder, values = write_linear(tmp_path, SCHEMES["awq"], shards=3)
    (first,) = client.load(folder)
    client.evict(first.name)
    file = folder / f"part{shard}.safetensors"
    original = file.read_bytes()
    file.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    with fails("FAILED_PRECONDITION", reason="source_changed"):
        client.read(first.name)
    file.write_bytes(original)
    np.testing.assert_array_equal(client.dequantize(first.name), values)
    file.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    assert client.load(folder)[0].version != first.version


def _group(**weights) -> dict:
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"quant_method": None}, "quant_method"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"bits": 8}, "bits"),
        ("gptq", {"bits": 3}, "bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"dynamic": {"+:w": {"bits": 2}}}, "dynamic.+:w.bits"),
        ("gptq", {"group_size": "many"}, "group_size"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
        ("fp8-block", {"weight_block_size": [128, 0]}, "weight_block_size"),
        ("pack4", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("pack4", {"format": "dense"}, "dense"),
        ("pack4", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ("pack4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("pack4", _group(num_bits=4, type="float"), "num_bits"),
        ("pack4", _group(strategy="tensor_group"), "tensor_group"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(client, tmp_path, name, settings, named):
    scheme = Scheme(**vars(SCHEMES[name]) | {"settings": settings})
    folder, _ = write_linear(tmp_path, scheme)
    with fails("UNIMPLEMENTED", named):
        client.load(folder)
    assert client.weights() == []
    assert len(client.load(folder, raw=True)) == len(scheme.draw((40, 64))[0])


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"scales": None}, "w.scales"),
        ("awq", {"scales": np.ones((2, 40), np.float16)}, "f16[2,40]"),
        ("awq", {"qzeros": np.ones((2, 5), np.int32)}, "zeros"),
        ("awq", {"qweight": np.ones((0, 5), np.int32)}, "i32[0,5]"),
        ("awq", {"weight": np.ones((40, 64), np.float16)}, "two forms"),
        ("gptq-v2", {"g_idx": np.full(64, 2, np.int32)}, "g_idx"),
        ("gptq-v2", {"g_idx": np.zeros(64, np.int32)}, "g_idx"),
        ("gptq-v2", {"g_idx": np.zeros(63, np.int32)}, "groups"),
        ("fp8-tensor", {"weight_scale": None}, "w.weight_scale"),
        ("fp8-tensor", {"weight": np.ones((40, 64), np.float16)}, "f16[40,64]"),
        ("pack4-zeros", {"weight_zero_point": None}, "zero points"),
        ("pack4", {"weight_shape": np.int64([40, 2**62])}, "words do not hold"),
    ],
)
def test_tensors_that_disagree_are_named(client, tmp_path, name, changes, named):
    with fails("INVALID_ARGUMENT", named):
        client.load(write_linear(tmp_path, SCHEMES[name], **changes)[0])


def test_linear_whose_groups_no_format_has_is_skipped(client, tmp_path):
    loaded = client.load(write_linear(tmp_path, Scheme("pack", 4, (1, 16)))[0])
    assert loaded == [] and "multiples of 32" in loaded.skipped["w.weight"]
