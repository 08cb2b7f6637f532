"""Linear, against float64."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import ballast
from ballast import _quantize
from checks import EXACT, FLOATS, LINEAR, assert_within, fails, normal
from reference import f64

floats = st.sampled_from(list(FLOATS))
FORMATS = [*FLOATS, *_quantize.FORMATS]


def upload_random(client, rng, dtype: str, *shape: int) -> np.ndarray:
    """Makes the weight "w", and returns its values."""
    if dtype in FLOATS:
        client.upload("w", values := normal(rng, *shape, dtype=dtype))
        return f64(values)
    client.upload("w", *(blocks := _quantize.quantize(normal(rng, *shape), dtype)))
    return _quantize.dequantize(blocks)


def bound_of(dtype: str) -> float:
    return EXACT if dtype == "f32" else LINEAR


@pytest.mark.parametrize("weight_dtype", FORMATS)
@given(
    leading=st.lists(st.integers(1, 12), max_size=2),
    n=st.integers(1, 200),
    blocks=st.integers(1, 40),
    x_dtype=floats,
    out_dtype=st.none() | floats,
    bias=st.sampled_from([None, "sent", "resident"]),
)
def test_any_shape_and_dtype(client, weight_dtype, leading, n, blocks, x_dtype, out_dtype, bias):
    assume(n * np.prod(leading) >= 8)  # Fewer sums may all cancel, and have no relative precision.
    rng = np.random.default_rng([n, blocks])
    k = blocks * (7 if weight_dtype in FLOATS else 32)
    w = upload_random(client, rng, weight_dtype, n, k)
    x, b = normal(rng, *leading, k, dtype=x_dtype), normal(rng, n)
    client.upload("b", b)
    y = client.linear(x, "w", {None: None, "sent": b, "resident": "b"}[bias], dtype=out_dtype)
    assert y.dtype == FLOATS[out_dtype or x_dtype]
    assert_within(y, f64(x) @ w.T + (b if bias else 0), bound_of(weight_dtype))


@pytest.mark.parametrize("weight_dtype", FORMATS)
@pytest.mark.parametrize("m", [5, 200])
def test_outliers_and_extreme_magnitudes(client, rng, weight_dtype, m):
    w = upload_random(client, rng, weight_dtype, 96, 512)
    x = normal(rng, m, 512)
    x[:, ::97] *= 1000
    x *= np.logspace(-20, 16, m, dtype=np.float32)[:, None]
    assert_within(client.linear(x, "w"), f64(x) @ w.T, bound_of(weight_dtype))


@pytest.mark.parametrize("weight_dtype", ["f16", "q4_0"])
def test_index_picks_an_expert_and_no_index_takes_them_all(client, rng, weight_dtype):
    w = upload_random(client, rng, weight_dtype, 3, 21, 64)
    x = normal(rng, 4, 64)
    for index in range(3):
        assert_within(client.linear(x, "w", index=index), f64(x) @ w[index].T, LINEAR)
    assert_within(client.linear(x, "w"), f64(x) @ w.reshape(63, 64).T, LINEAR)
    with pytest.raises(ballast.Error, match="3"):
        client.linear(x, "w", index=3)


def test_no_rows(client, rng):
    upload_random(client, rng, "q8_0", 5, 32)
    assert client.linear(np.empty((2, 0, 32), np.float32), "w").shape == (2, 0, 5)


def test_input_and_bias_spanning_many_messages(client, rng):
    w = upload_random(client, rng, "q8_0", 320, 1024)
    x, b = normal(rng, 1283, 1024), normal(rng, 320)
    assert_within(client.linear(x, "w", b), f64(x) @ w.T + b, LINEAR)


def test_same_request_gives_the_same_bits(client, rng):
    upload_random(client, rng, "q4_0", 300, 2048)
    x = normal(rng, 7, 2048)
    assert len({client.linear(x, "w").tobytes() for _ in range(6)}) == 1


def test_bad_requests_are_refused_and_the_next_works(client, rng):
    w = upload_random(client, rng, "q4_0", 8, 64)
    x = normal(rng, 2, 64)
    client.upload("doubles", w)
    with fails("NOT_FOUND", "absent", reason="weight_not_found"):
        client.linear(x, "absent")
    with fails("INVALID_ARGUMENT", 63, 64):
        client.linear(x[:, :63], "w")
    with fails("INVALID_ARGUMENT", 7, 8):
        client.linear(x, "w", normal(rng, 7))
    with fails("INVALID_ARGUMENT", "i32"):
        client.linear(x.astype(np.int32), "w")
    with fails("INVALID_ARGUMENT", "f64"):
        client.linear(x, "doubles")
    with fails("INVALID_ARGUMENT", "upload it first"):
        client.linear(x, w)
    with pytest.raises(ballast.Error, match="cuda:99"):
        client.linear(x, "w", device="cuda:99")
    with pytest.raises(TypeError, match="devise"):
        client.linear(x, "w", devise="cpu:0")
    assert_within(client.linear(x, "w"), f64(x) @ w.T, LINEAR)
