"""Every weight format, against decoders that are not ours."""

import numpy as np
import pytest

from ballast import _quantize
from checks import EXACT, LINEAR, assert_within, fails, normal
from reference import f64

IN_GGUF_PACKAGE = """f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs
    iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s tq1_0 tq2_0""".split()  # noqa: SIM905
IN_SAMPLE_FILE = 29


def assert_computes_as(client, rng, name: str, values: np.ndarray, row_counts) -> None:
    bound = EXACT if client.weight(name).dtype == "f32" else LINEAR
    np.testing.assert_array_max_ulp(client.dequantize(name), values, 1)
    rows = rng.integers(len(values), size=7)
    np.testing.assert_array_max_ulp(client.gather(rows, name), values[rows], 1)
    for m in row_counts:
        x = normal(rng, m, values.shape[1])
        assert_within(client.linear(x, name), f64(x) @ f64(values).T, bound)


@pytest.mark.parametrize("dtype", IN_GGUF_PACKAGE)
def test_random_blocks_decode_as_the_gguf_package_does(client, rng, dtype):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    n, k = 67, 768
    count = n * k // block_values
    blocks = rng.integers(256, size=(64 * count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks.ravel(), kind)).reshape(-1, block_values).max(axis=1)
    # Random scales are of any size, or not numbers. Those of a model are much alike.
    blocks = blocks[(peaks > 0.05) & (peaks < 8)][:count].reshape(n, -1)
    client.upload("w", blocks, dtype, (n, k))
    assert client.read("w") == blocks.tobytes()
    assert_computes_as(client, rng, "w", gguf.dequantize(blocks, kind), [1, 4, 17, 130])


def test_sample_matrix_in_every_format(client, files, rng):
    path = files / "block-formats.gguf"
    names = [weight.name for weight in client.load(path) if not weight.name.endswith(".expected")]
    assert len(names) == IN_SAMPLE_FILE
    content = path.read_bytes()
    for name in names:
        original, expected = client.read(name), client.read(f"{name}.expected")
        assert len(original) == client.weight(name).size_bytes
        assert original in content, name
        assert expected in content, name
        values = np.frombuffer(expected, np.float32).reshape(5, 512)
        assert_computes_as(client, rng, name, values, [1, 2, 8, 16, 65, 512])


@pytest.mark.parametrize("file", ["stories260K.gguf", "ferrox_real_test.gguf"])
def test_matrices_of_real_files(client, files, rng, file):
    matrices = [weight for weight in client.load(files / file) if len(weight.shape) == 2]
    assert len(matrices) >= 14
    content = (files / file).read_bytes()
    for weight in matrices:
        raw = client.read(weight.name)
        assert raw in content
        if weight.dtype == "f32":
            values = np.frombuffer(raw, np.float32).reshape(weight.shape)
        else:
            values = _quantize.dequantize(_quantize.Blocks(raw, "q8_0", weight.shape))
        assert_computes_as(client, rng, weight.name, values.astype(np.float32), [1, 9])


@pytest.mark.parametrize(("dtype", "steps"), [("q8_0", 127), ("q4_0", 7)])
def test_quantizer_rounds_to_the_nearest_step(client, rng, dtype, steps):
    matrix = normal(rng, 9, 32)
    matrix[3] = 0
    client.upload("w", *_quantize.quantize(matrix, dtype))
    error = np.abs(client.dequantize("w") - matrix)
    assert np.all(error <= np.abs(matrix).max(axis=1, keepdims=True) / steps)


@pytest.mark.parametrize("dtype", _quantize.FORMATS)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e7])
def test_quantizer_refuses_what_a_block_cannot_hold(dtype, value):
    with fails("INVALID_ARGUMENT", dtype, "cannot hold"):
        _quantize.quantize(np.full((1, 32), value, np.float32), dtype)
