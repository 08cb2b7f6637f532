"""Attention with a Q8_0 cache, against float64 on the values that such a cache holds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
import reference
from checks import HALF_ATTENTION, assert_within, fails, normal

CACHE = {"cache": "c", "cache_dtype": "q8_0", "causal": True}


def stored(x):
    blocks = x.astype(np.float32).reshape(*x.shape[:-1], -1, 32)
    largest = np.abs(blocks).max(-1, keepdims=True)
    scale = (largest / 127).astype(np.float16)
    scale = np.where(scale.astype(np.float32) * 127 < largest, np.nextafter(scale, np.inf), scale)
    return (np.rint(blocks / scale) * scale.astype(np.float64)).reshape(x.shape)


def operands(rng, tokens, heads, sizes):
    """Each block of the keys and values has a magnitude of its own."""
    q = normal(rng, tokens, heads[0], sizes[0], dtype="f16").astype(np.float32)
    k, v = (
        normal(rng, tokens, heads[1], size)
        * rng.uniform(0.2, 1.5, (tokens, heads[1], size // 32)).repeat(32, -1).astype(np.float32)
        for size in sizes
    )
    return q, k, v


def check_steps(workspace, q, k, v, ends, **settings):
    for end in ends:
        step = slice(workspace.length, end)
        got = workspace.attention(q[step], k[step], v[step], **CACHE, **settings)
        held = stored(k[:end]), stored(v[:end])
        want = reference.packed_attention(q[step], *held, causal=True, **settings)
        assert_within(got, want, HALF_ATTENTION)


@pytest.mark.parametrize(
    "settings", [{}, {"window": 70, "soft_cap": 20.0}], ids=["plain", "capped"]
)
@pytest.mark.parametrize(
    "sizes", [(32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (576, 512)], ids=str
)
def test_prefills_and_decodes(client, rng, sizes, settings):
    with client.workspace() as workspace:
        ends = [1, 2, 17, 63, 64, 65, 200, 201, 209]
        check_steps(workspace, *operands(rng, 209, (6, 2), sizes), ends, **settings)


def test_long_and_short_texts_share_batches(client, rng):
    def write(length, text):
        with client.workspace() as workspace:
            workspace.attention(*(x[:length] for x in text), **CACHE, window=1)
            check_steps(workspace, *text, [length + added for added in (1, 2, 3, 43, 44)])

    lengths = [5, 70, 130, 300, 700, 4500]
    with ThreadPoolExecutor(len(lengths)) as pool:
        list(pool.map(write, lengths, [operands(rng, n + 44, (2, 1), (64, 64)) for n in lengths]))


def test_a_full_gpu_gives_one_block_many_pages(client, device, rng):
    if not device.startswith("cuda"):
        pytest.skip("only a GPU divides its work so")
    text = operands(rng, 2201, (136, 136), (32, 32))
    with client.workspace() as workspace:
        workspace.attention(*(x[:-1] for x in text), **CACHE, window=1)
        check_steps(workspace, *text, [2201])


@pytest.mark.parametrize("magnitude", [1e-6, 1e-3, 1, 1e4])
def test_a_value_is_within_its_bound(client, rng, magnitude):
    v = normal(rng, 70, 1, 64) * np.float32(magnitude)
    v[3, 0, :32] = 0
    with client.workspace() as workspace:
        got = workspace.attention(0 * v, 0 * v, v, **CACHE, window=1)
    largest = np.abs(v).reshape(70, 1, 2, 32).max(-1).repeat(32, -1)
    assert np.all(np.abs(got - v) <= largest / 220 + 2.0**-24)


def test_a_nan_spoils_its_own_text_until_it_is_truncated(client, rng):
    q, k, v = operands(rng, 100, (2, 1), (128, 128))
    with client.workspace() as workspace:
        check_steps(workspace, q, k, v, [3])
        spoiled = v[:60].copy()
        spoiled[:, :, ::32] = np.nan
        assert np.isnan(workspace.attention(q[:60], spoiled, spoiled, **CACHE)).all()
        workspace.truncate(3)
        check_steps(workspace, q, k, v, [4, 5, 45])


def test_rotated_keys_reach_the_cache(client, rng):
    q, k, v = operands(rng, 80, (4, 2), (128, 128))
    p = ballast.Program()
    inputs = {"q": q, "k": k, "v": v}
    x, y, z = (p.input(n, "f32", (ballast.TOKENS, *a.shape[1:])) for n, a in inputs.items())
    p.output(o=p.attention(p.rope(x), p.rope(y), z, **CACHE))
    rotated = client.rope(q), stored(client.rope(k))
    want = reference.packed_attention(*rotated, stored(v), causal=True)
    with client.workspace() as workspace:
        for step in (slice(0, 79), slice(79, 80)):
            got = workspace.run(p, {name: a[step] for name, a in inputs.items()})["o"]
            assert_within(got, want[step], HALF_ATTENTION)
        assert workspace.info().resident_bytes == 2 * (2 * 2 * 64 * 128 * 34 // 32)


def test_a_head_must_be_whole_blocks(client, rng):
    with client.workspace() as workspace, fails("INVALID_ARGUMENT", "multiple of 32"):
        workspace.attention(*[normal(rng, 1, 1, 80)] * 3, **CACHE)
