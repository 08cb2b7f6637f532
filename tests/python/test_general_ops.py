"""Views, integers, reductions, indexing, products and convolution, against NumPy."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices, mutually_broadcastable_shapes

import ballast
from checks import EXACT, FLOATS, LINEAR, assert_within, fails, normal
from reference import f64

floats = st.sampled_from(list(FLOATS))
shapes = array_shapes(min_dims=1, max_dims=4, max_side=7) | st.sampled_from([(3, 5001), (700, 9)])

FUNCTIONS = {
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf),
    "softplus": lambda x: np.logaddexp(0, x),
    "expm1": np.expm1,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.round,
    "sign": np.sign,
}
WHOLE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floor_div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def random(shape, dtype="f32", seed=0):
    return normal(np.random.default_rng([seed, *shape]), *shape, dtype=dtype)


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def run(client, build, **inputs):
    p = ballast.Program()
    names = {np.dtype(kind): name for name, kind in FLOATS.items()} | {np.dtype("i4"): "i32"}
    result = build(*(p.input(name, names[x.dtype], x.shape) for name, x in inputs.items()))
    p.output(result=result + 0)
    got = client.run(p, inputs)["result"]
    assert result.shape == got.shape
    return got


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions(client, function, dtype):
    x = (random((5, 301)) * 2).astype(FLOATS[dtype])
    assert_within(client.elementwise(function, x), FUNCTIONS[function](f64(x)), EXACT)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("function", WHOLE)
def test_integers_are_exact_and_wrap_around(client, function, dtype):
    limits = np.iinfo(dtype)
    a = np.array([0, 1, -1, 7, -7, 2**24 + 1, limits.max, limits.min], dtype)
    with np.errstate(all="ignore"):
        want = WHOLE[function](a[:, None], a)
    assert_same(client.elementwise(function, a[:, None], a), want)


def test_inverting_is_bitwise(client):
    x = np.int32([0, 5, -1])
    assert_same(run(client, lambda value: ~value, x=x), ~x)
    assert_same(run(client, lambda value: ~(value > 0), x=x), np.int64(~(x > 0)))


def test_where_and_clamp_broadcast_and_keep_what_they_do_not_choose_out(client):
    x, low = random((4, 70)), random((70,), seed=1)
    assert_same(
        client.where(x > 0, x, np.float32([np.nan])), np.where(x > 0, x, np.float32(np.nan))
    )
    assert_same(client.elementwise("clamp", x, low, 0.5), np.minimum(np.maximum(x, low), 0.5))


@given(data=st.data(), shape=array_shapes(max_dims=4, max_side=6))
def test_indexing_is_numpys(client, data, shape):
    def is_forward(index):
        items = index if isinstance(index, tuple) else (index,)
        slices = [item for item in items if isinstance(item, slice)]
        return all((item.step or 1) > 0 for item in slices) and x[index].ndim <= 6

    x = random(shape)
    index = data.draw(basic_indices(shape, allow_newaxis=True).filter(is_forward))
    assert_same(run(client, lambda value: value[index], x=x), x[index])


@given(data=st.data(), shape=shapes, dtype=floats, keep=st.booleans())
def test_reductions_over_any_axes(client, data, shape, dtype, keep):
    x = random(shape, dtype)
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    for kind in ("sum", "mean", "max", "min"):
        got = client.reduce(kind, x, axes, keepdims=keep, dtype="f32")
        assert_within(got + 8, getattr(f64(x), kind)(axes, keepdims=keep) + 8, EXACT)
    assert_within(client.cumsum(x, axes[0], dtype="f32"), f64(x).cumsum(axes[0]), EXACT)


def test_integers_and_bools_are_counted_in_64_bits(client):
    x = np.full((3, 5), 2**31 - 1, np.int32)
    assert_same(client.reduce("sum", x, 1), x.sum(1, np.int64))
    assert_same(client.reduce("max", x, 0), x.max(0))
    assert_same(client.cumsum(x > 0, 0), (x > 0).cumsum(0, np.int64))


@given(data=st.data(), shape=shapes, dtype=floats)
def test_indices_pick_along_any_axis(client, data, shape, dtype):
    x, axis = random(shape, dtype), data.draw(st.integers(-len(shape), len(shape) - 1))
    rng = np.random.default_rng(0)
    picks = rng.integers(shape[axis], size=(2, 3))
    assert_same(client.index_select(x, picks, axis=axis), np.take(x, picks, axis))
    each = np.int32(rng.integers(shape[axis], size=np.take(x, [0, 0], axis).shape))
    assert_same(client.take_along(x, each, axis=axis), np.take_along_axis(x, each, axis))


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_range_is_refused(client, index):
    with fails("INVALID_ARGUMENT", f"index {index} is outside axis 1 of f32[2,3]"):
        client.index_select(random((2, 3)), np.int64([0, index]), axis=1)


def test_padding_and_windows(client):
    x = random((2, 5, 9))
    want = np.pad(x, [(0, 0), (1, 0), (2, 3)], constant_values=-np.inf)
    assert_same(client.pad(x, [(1, 0), (2, 3)], -np.inf), want)
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=1)[:, ::2]
    assert_same(client.unfold(x, 3, 2, axis=1), windows)


@given(
    batches=mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3),
    sizes=st.tuples(*[st.sampled_from([1, 7, 64, 130])] * 3),
    dtype=floats,
    transposed=st.booleans(),
)
def test_products_of_two_values(client, batches, sizes, dtype, transposed):
    (m, k, n), (of_a, of_b) = sizes, batches.input_shapes
    a, b = (
        random((*of_a, m, k), dtype),
        random((*of_b, n, k) if transposed else (*of_b, k, n), dtype, 1),
    )
    got = run(client, lambda a, b: a @ (b.transpose() if transposed else b), a=a, b=b)
    want = f64(a) @ (f64(b).swapaxes(-1, -2) if transposed else f64(b))
    assert_within(got, want, EXACT if dtype == "f32" else LINEAR)


@pytest.mark.parametrize(
    ("a", "b", "code"),
    [
        ((1, 2**31), (2**31, 1), "INVALID_ARGUMENT"),
        ((2**20, 1, 2**24), (2**20, 2**24, 1), "RESOURCE_EXHAUSTED"),
    ],
)
def test_an_endless_product_of_a_few_bytes_is_refused(client, a, b, code):
    with fails(code):
        run(client, lambda x: x.expand(a) @ x.expand(b), x=random((1,)))


def convolve(x, weight, stride, padding, dilation, groups):
    x = np.pad(f64(x), [(0, 0), (0, 0), *[(padding, padding)] * (x.ndim - 2)])
    taps = weight.shape[2:]
    sizes = [
        (n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(x.shape[2:], taps, strict=True)
    ]
    y = np.zeros((len(x), groups, len(weight) // groups, *sizes))
    for tap in itertools.product(*map(range, taps)):
        window = (slice(t * dilation, None, stride) for t in tap)
        seen = x[(..., *window)][(..., *map(slice, sizes))].reshape(len(x), groups, -1, *sizes)
        filters = f64(weight[(..., *tap)]).reshape(groups, -1, weight.shape[1])
        y += np.einsum("bgc...,goc->bgo...", seen, filters)
    return y.reshape(len(x), -1, *sizes)


@given(
    size=st.sampled_from([(40,), (15, 18)]),
    taps=st.integers(1, 4),
    settings=st.tuples(
        st.integers(1, 3), st.integers(0, 2), st.integers(1, 2), st.sampled_from([1, 2, 6])
    ),
    dtype=floats,
)
def test_convolution(client, size, taps, settings, dtype):
    stride, padding, dilation, groups = settings
    x, bias = random((2, 6, *size), dtype), random((12,), dtype, 1)
    weight = random((12, 6 // groups, *[taps] * len(size)), dtype, 2)
    got = client.convolution(
        x,
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        dtype="f32",
    )
    want = convolve(x, weight, *settings) + f64(bias).reshape(-1, *[1] * len(size))
    assert_within(got, want, EXACT if dtype == "f32" else LINEAR)


def test_attention_with_sinks_and_a_bias(client):
    q, k, v = (random((2, 4, 9, 32), seed=seed) for seed in range(3))
    sinks, bias = random((4,)), random((4, 9, 9))
    powers = np.exp(f64(q) @ f64(k).swapaxes(-1, -2) / math.sqrt(32) + bias)
    want = powers / (powers.sum(-1, keepdims=True) + np.exp(f64(sinks))[:, None, None]) @ f64(v)
    assert_within(client.attention(q, k, v, mask=bias, sinks=sinks), want, EXACT)


def test_rope_by_a_table_of_frequencies(client):
    x, frequencies = random((5, 3, 16)), np.float32(0.7 ** np.arange(8))
    positions = np.int32([0, 1, 50, 4000, 100_000])
    turned = (f64(x[..., :8]) + 1j * f64(x[..., 8:])) * 1.25
    turned *= np.exp(1j * positions[:, None, None] * f64(frequencies))
    got = client.rope(x, positions, frequencies=frequencies, amplitude=1.25, split_halves=True)
    assert_within(got, np.concatenate([turned.real, turned.imag], -1), EXACT)
