"""The ops other than Linear and Attention, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import reference
from checks import EXACT, FLOATS, assert_within, fails, normal
from reference import f64

floats = st.sampled_from(list(FLOATS))
columns = st.integers(3, 300) | st.sampled_from([1024, 4096, 5001])
shapes = st.builds(lambda a, b: (*a, b), st.lists(st.integers(1, 5), max_size=2), columns)
fewer_examples = settings(max_examples=12)
SPECIAL = np.float32([0, 1, -1, 2.5, -2, np.inf, -np.inf, np.nan])


def random(shape, dtype: str = "f32", seed: int = 0) -> np.ndarray:
    return normal(np.random.default_rng([seed, *shape]), *shape, dtype=dtype)


def positive(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(f64(x)) + 0.25).astype(x.dtype)


@pytest.mark.parametrize("function", reference.UNARY)
@fewer_examples
@given(shape=shapes, dtype=floats, out_dtype=st.none() | floats)
def test_unary(client, function, shape, dtype, out_dtype):
    x = random(shape, dtype)
    x = positive(x) if function in ("log", "sqrt", "rsqrt") else x
    y = client.elementwise(function, x, dtype=out_dtype)
    assert y.dtype == FLOATS[out_dtype or dtype]
    assert_within(y, reference.UNARY[function](f64(x)), EXACT)


@pytest.mark.parametrize("function", reference.BINARY)
@fewer_examples
@given(
    pair=mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=9).map(lambda s: s[0])
    | shapes.map(lambda shape: (shape, shape[-1:])),
    dtypes=st.tuples(floats, floats),
)
def test_binary_broadcasts(client, function, pair, dtypes):
    a, b = random(pair[0], dtypes[0]), random(pair[1], dtypes[1], seed=1)
    a, b = positive(a) if function == "pow" else a, positive(b) if function == "div" else b
    y = client.elementwise(function, a, b)
    assert y.dtype == (a.dtype if a.dtype == b.dtype else np.float32)
    assert_within(y, reference.BINARY[function](f64(a), f64(b)), EXACT)


def test_operands_may_be_numbers_or_weights(client):
    x, w = random((3, 70), "f16"), random((70,))
    client.upload("w", w)
    assert client.elementwise("sub", 2, x).dtype == np.float16
    assert_within(client.elementwise("sub", 2, x), 2 - f64(x), EXACT)
    assert_within(client.elementwise("mul", x, 0.0), np.zeros(x.shape), EXACT)
    assert_within(client.elementwise("div", "w", np.float32(4)), f64(w) / 4, EXACT)
    assert_within(client.elementwise("add", x, "w"), f64(x) + w, EXACT)


@pytest.mark.parametrize("function", ["add", "sub", "mul", "div", "min", "max", "pow"])
def test_binary_results_are_ieee(client, function):
    with np.errstate(all="ignore"):
        want = reference.BINARY[function](f64(SPECIAL[:, None]), f64(SPECIAL))
    np.testing.assert_allclose(client.elementwise(function, SPECIAL[:, None], SPECIAL), want, 1e-5)


@pytest.mark.parametrize("function", ["exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "relu"])
def test_unary_results_are_ieee(client, function):
    with np.errstate(all="ignore"):
        want = reference.UNARY[function](f64(SPECIAL))
    np.testing.assert_allclose(client.elementwise(function, SPECIAL), want, 1e-5)


def test_cast(client):
    x = random((999,))
    for name, dtype in FLOATS.items():
        assert client.elementwise("cast", x, dtype=name).tobytes() == x.astype(dtype).tobytes()
    odd = np.float32([1.9, -1.9, 1e20, -np.inf, np.nan])
    assert client.elementwise("cast", odd, dtype="i32").tolist() == [1, -1, 2**31 - 1, -(2**31), 0]
    assert client.elementwise("cast", np.int64([0, 3]), dtype="bool").tolist() == [False, True]
    assert client.elementwise("cast", np.array([True, False]), dtype="f16").tolist() == [1, 0]


@pytest.mark.parametrize("kind", ["rms", "layer", "l2"])
@given(shape=shapes, dtype=floats, weighted=st.booleans(), biased=st.booleans())
def test_normalize_rows(client, kind, shape, dtype, weighted, biased):
    x = random(shape, dtype)
    weight = random(shape[-1:], dtype, seed=1) if weighted else None
    bias = random(shape[-1:], seed=2) if biased else None
    y = client.normalize(kind, x, 1e-3, weight, bias)
    assert y.dtype == x.dtype
    assert_within(y, reference.normalize(kind, x, 1e-3, weight, bias), EXACT)


@given(
    shape=st.tuples(st.integers(3, 9), st.integers(1, 70), st.lists(st.integers(1, 9), max_size=2)),
    dtype=floats,
    with_statistics=st.booleans(),
)
def test_normalize_channels(client, shape, dtype, with_statistics):
    batch, channels, rest = shape
    x = random((batch, channels, *rest), dtype)
    weight, bias, mean, variance = (random((channels,), seed=i) for i in range(4))
    statistics = {"mean": mean, "variance": positive(variance)} if with_statistics else {}
    y = client.normalize("batch", x, 1e-3, weight, bias, **statistics)
    assert_within(y, reference.normalize("batch", x, 1e-3, weight, bias, **statistics), EXACT)


@given(shape=shapes, dtype=floats, scale=st.sampled_from([None, 0.3, 8.0]))
def test_softmax(client, shape, dtype, scale):
    x = random(shape, dtype)
    x[..., 1] = -np.inf
    want = reference.softmax(f64(x) * (scale or 1))
    assert_within(client.softmax(x, scale=scale, dtype="f32"), want, EXACT)


def test_softmax_of_huge_and_absent_scores(client):
    y = client.softmax(np.float32([[1e30, 1e30], [-np.inf, -np.inf]]))
    assert y.tolist() == [[0.5, 0.5], [0, 0]]


@given(
    positions=st.lists(st.integers(0, 1_000_000), min_size=1, max_size=9),
    pairs=st.integers(1, 64),
    unrotated=st.sampled_from([0, 6]),
    dtype=floats,
    with_factors=st.booleans(),
    options=st.fixed_dictionaries(
        {"split_halves": st.booleans()},
        optional={"base": st.just(5e5), "frequency_scale": st.just(0.25)},
    ),
)
def test_rope(client, positions, pairs, unrotated, dtype, with_factors, options):
    x = random((len(positions), 3, 2 * pairs + unrotated), dtype)
    options["rotary_size"] = 2 * pairs if unrotated else None
    options["factors"] = positive(random((pairs,))) if with_factors else None
    y = client.rope(x, np.array(positions), **options)
    assert_within(y, reference.rope(x, positions, **options), EXACT)


def test_rope_counts_positions_in_each_sequence(client):
    x = random((5, 2, 16))
    assert_within(client.rope(x), reference.rope(x, range(5)), EXACT)
    y = client.rope(x, lengths=[2, 3], position=10)
    assert_within(y, reference.rope(x, [10, 11, 10, 11, 12]), EXACT)


@given(shape=shapes, dtype=floats, index_dtype=st.sampled_from([np.int32, np.int64]))
def test_gather(client, shape, dtype, index_dtype):
    client.upload("table", table := random((7, *shape), dtype))
    rows = table.reshape(-1, shape[-1])
    indices = np.random.default_rng(0).integers(len(rows), size=(2, 5)).astype(index_dtype)
    np.testing.assert_array_equal(client.gather(indices, "table"), f64(rows[indices]))


@given(shape=shapes, dtype=floats, data=st.data())
def test_slice_concat_and_reshape_move_values_exactly(client, shape, dtype, data):
    x = random(shape, dtype)
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    cut = data.draw(st.integers(-x.shape[axis], x.shape[axis]))
    head, tail = client.slice(x, 0, cut, axis=axis), client.slice(x, cut, axis=axis)
    for got, want in zip((head, tail), np.split(x, [cut], axis), strict=True):
        np.testing.assert_array_equal(f64(got), f64(want))
    joined = client.concat([tail, x, head], axis=axis)
    np.testing.assert_array_equal(f64(joined), f64(np.concatenate([tail, x, head], axis)))
    np.testing.assert_array_equal(f64(client.reshape(x, (-1, 1))), f64(x).reshape(-1, 1))


@pytest.mark.parametrize("kind", ["first", "last", "mean", "max", "sum"])
@fewer_examples
@given(lengths=st.lists(st.integers(0, 40), min_size=1, max_size=5), width=columns, dtype=floats)
def test_pool(client, kind, lengths, width, dtype):
    x = random((sum(lengths), width), dtype)
    pool = {"first": lambda s: s[0], "last": lambda s: s[-1]}.get(
        kind, lambda s: getattr(s, kind)(0)
    )
    want = [pool(s) if len(s) else np.zeros(width) for s in reference.sequences(f64(x), lengths)]
    assert_within(client.pool(kind, x, lengths=lengths), want, EXACT)


@given(shape=shapes | st.just((2, 128256)), dtype=floats, k=st.integers(1, 1024))
def test_argmax_and_top_k_break_ties_by_index(client, shape, dtype, k):
    x = random(shape, dtype)
    order = np.argsort(-f64(x), kind="stable")[..., :k]
    np.testing.assert_array_equal(client.argmax(x), order[..., 0])
    values, indices = client.top_k(x, order.shape[-1])
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(f64(values), np.take_along_axis(f64(x), order, -1))


def test_nan_is_the_largest(client):
    assert client.argmax(np.float32([np.inf, np.nan, 1, np.nan])) == 1


def test_bad_operands_are_refused(client):
    x = random((2, 6))
    with fails("INVALID_ARGUMENT", 6, 5):
        client.elementwise("add", x, random((5,)))
    with fails("INVALID_ARGUMENT", "b is missing"):
        client.elementwise("add", x)
    with fails("INVALID_ARGUMENT", "'plus'", "add, sub"):
        client.elementwise("plus", x, x)
    with fails("INVALID_ARGUMENT", "'float16'", "f16"):
        client.elementwise("cast", x, dtype="float16")
    with fails("INVALID_ARGUMENT", 6, 4):
        client.normalize("rms", x, weight=random((4,)))
    with fails("INVALID_ARGUMENT", 5):
        client.reshape(x, (5, -1))
    with fails("INVALID_ARGUMENT", 7, 6):
        client.top_k(x, 7)
    with fails("INVALID_ARGUMENT", 3):
        client.rope(x, rotary_size=3)
