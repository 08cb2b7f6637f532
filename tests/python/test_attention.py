"""Attention, against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ballast
import reference
from checks import EXACT, FLOATS, HALF_ATTENTION, assert_within, fails, normal

each_dtype = pytest.mark.parametrize("dtype", FLOATS)
head_counts = st.sampled_from([(1, 1), (4, 4), (4, 2), (6, 2), (8, 1)])
head_sizes = st.sampled_from([(64, 64), (128, 128), (256, 256), (8, 8), (81, 33), (576, 512)])
settings = st.fixed_dictionaries(
    {"causal": st.booleans()},
    optional={
        "scale": st.sampled_from([0.01, 0.125]),
        "window": st.integers(1, 40),
        "soft_cap": st.sampled_from([2.0, 30.0]),
    },
)
lengths = st.lists(st.integers(0, 70), min_size=1, max_size=4)


def bound_of(dtype: str) -> float:
    return EXACT if dtype == "f32" else HALF_ATTENTION


def packed_operands(queries: int, keys: int, heads, sizes, dtype: str):
    rng = np.random.default_rng([queries, keys])
    shapes = (queries, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])
    return [normal(rng, *shape, dtype=dtype) for shape in shapes]


@each_dtype
@given(
    batch=st.integers(1, 2),
    queries=st.just(1) | st.integers(1, 80),
    keys=st.integers(1, 150),
    heads=head_counts,
    sizes=head_sizes,
    settings=settings,
    mask_dtype=st.sampled_from([None, "bool", "f32", "f16"]),
    mask_axes=st.lists(st.booleans(), min_size=1, max_size=4),
)
def test_dense(client, dtype, batch, queries, keys, heads, sizes, settings, mask_dtype, mask_axes):
    operands = packed_operands(batch * queries, batch * keys, heads, sizes, dtype)
    q, k, v = (x.reshape(batch, -1, *x.shape[1:]).swapaxes(1, 2) for x in operands)
    mask = None
    if mask_dtype:
        rng = np.random.default_rng(keys)
        full = (batch, heads[0], queries, keys)[-len(mask_axes) :]
        mask = rng.random(np.where(mask_axes, full, 1)) < 0.7
        if mask_dtype != "bool":
            mask = np.where(mask, normal(rng, *mask.shape), -np.inf).astype(FLOATS[mask_dtype])
    o = client.attention(q, k, v, mask=mask, **settings)
    assert o.dtype == FLOATS[dtype]
    assert_within(o, reference.attention(q, k, v, mask=mask, **settings), bound_of(dtype))


@each_dtype
@given(lengths=lengths, cross=st.booleans(), heads=head_counts, sizes=head_sizes, settings=settings)
def test_packed_sequences_see_only_themselves(
    client, dtype, lengths, cross, heads, sizes, settings
):
    key_lengths = [3 * length % 50 for length in reversed(lengths)] if cross else lengths
    q, k, v = packed_operands(sum(lengths), sum(key_lengths), heads, sizes, dtype)
    given_keys = key_lengths if cross else None
    o = client.attention(q, k, v, lengths=lengths, key_lengths=given_keys, dtype="f32", **settings)
    parts = map(reference.sequences, (q, k, v), (lengths, key_lengths, key_lengths))
    want = [reference.packed_attention(*each, **settings) for each in zip(*parts, strict=True)]
    assert_within(o, np.concatenate(want), bound_of(dtype))


@each_dtype
@given(
    steps=st.lists(st.just(1) | st.integers(1, 90), min_size=1, max_size=5),
    heads=head_counts,
    sizes=head_sizes,
    settings=settings,
)
def test_steps_through_a_cache_equal_one_pass(client, dtype, steps, heads, sizes, settings):
    settings["causal"] = True
    operands = packed_operands(sum(steps), sum(steps), heads, sizes, dtype)
    with client.workspace() as workspace:
        got = [
            workspace.attention(*step, cache="c", cache_dtype=dtype, dtype="f32", **settings)
            for step in zip(*(reference.sequences(x, steps) for x in operands), strict=True)
        ]
        assert workspace.length == workspace.info().length == sum(steps)
    want = reference.packed_attention(*operands, **settings)
    assert_within(np.concatenate(got), want, bound_of(dtype))


@each_dtype
@pytest.mark.parametrize("masked", [False, True])
def test_operands_that_are_views_of_tokens_are_not_copied(client, rng, dtype, masked):
    batch, length = 3, 70
    operands = packed_operands(batch * length, batch * length, (4, 2), (64, 32), dtype)
    inputs = {
        n: x.reshape(batch, length, *x.shape[1:]) for n, x in zip("qkv", operands, strict=True)
    }
    mask = rng.random((batch, 1, length, length)) < 0.7 if masked else None
    p = ballast.Program()
    q, k, v = (p.permute(p.input(n, dtype, x.shape), (0, 2, 1, 3)) for n, x in inputs.items())
    y = p.attention(q, k, v, mask=p.constant(mask) if masked else None)
    p.output(y=p.permute(y, (0, 2, 1, 3)))
    got = client.run(p, inputs, profile=True)["y"]
    assert client.last_reply.profile[0].op == "attention"
    want = reference.attention(*(x.swapaxes(1, 2) for x in inputs.values()), mask=mask)
    assert_within(got.swapaxes(1, 2), want, bound_of(dtype))


def test_one_query_over_many_keys(client):
    q, k, v = (x.swapaxes(0, 1)[None] for x in packed_operands(1, 5000, (8, 2), (128, 128), "f16"))
    assert_within(client.attention(q, k, v), reference.attention(q, k, v), HALF_ATTENTION)


def test_mismatched_operands_are_refused(client, rng):
    q, k = normal(rng, 1, 6, 2, 16), normal(rng, 1, 2, 5, 16)
    with fails("INVALID_ARGUMENT", 6, 4):
        client.attention(q, normal(rng, 1, 4, 5, 16), normal(rng, 1, 4, 5, 16))
    with fails("INVALID_ARGUMENT", 16, 12):
        client.attention(q, k[..., :12], k)
    with fails("INVALID_ARGUMENT", 5, 3):
        client.attention(q, k, k[:, :, :3])
    with fails("INVALID_ARGUMENT", 7):
        client.attention(q, k, k, mask=np.ones((2, 7), bool))
    with fails("INVALID_ARGUMENT", 577, 576):
        client.attention(*[normal(rng, 1, 1, 1, 577)] * 3)
    with fails("INVALID_ARGUMENT", 6, 5):
        client.attention(*[normal(rng, 5, 2, 16)] * 3, lengths=[2, 4])
    with fails("INVALID_ARGUMENT", "workspace"):
        client.attention(*[normal(rng, 5, 2, 16)] * 3, cache="c", position=0)


def test_a_mask_must_cover_a_cache_that_has_grown(client, rng):
    p = ballast.Program()
    x = p.input("x", "f32", (ballast.TOKENS, 2, 64))
    mask = p.constant(np.ones((1, 1, 1, 8), bool))
    p.output(y=p.attention(p.rope(x), p.rope(-x), x, mask=mask, cache="kv"))
    with client.workspace() as context:
        context.run(p, {"x": normal(rng, 8, 2, 64)})
        with fails("INVALID_ARGUMENT", "broadcast", 9):
            context.run(p, {"x": normal(rng, 1, 2, 64)})


@pytest.mark.parametrize("kv_heads", [(1, 32768), (32768, 1)])
def test_every_layer_limits_a_sequences_queries(client, kv_heads):
    p = ballast.Program()
    x = p.input("x", "f32", (ballast.TOKENS, 1, 1))
    q = p.expand(x, (ballast.TOKENS, 32768, 1))
    keys = [p.expand(x, (ballast.TOKENS, heads, 1)) for heads in kv_heads]
    first, second = (p.attention(q, k, k, cache=f"layer{i}") for i, k in enumerate(keys))
    p.output(y=p.pool("last", first + second))
    with client.workspace() as context, pytest.raises(ballast.Error, match="heads allow 32768"):
        context.run(p, {"x": np.ones((32769, 1, 1), np.float32)})
