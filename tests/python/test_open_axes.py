"""Programs whose sizes each request chooses, and what a program may insist on."""

import numpy as np
import pytest

import ballast
from ballast import SEQUENCES, TOKENS
from checks import EXACT, assert_within, fails, normal
from reference import f64


def test_a_value_knows_its_shape(client):
    client.upload("w", np.ones((6, 8), np.float32))
    p = ballast.Program(client)
    length = p.axis("length", 5)
    x = p.input("x", "f32", (TOKENS, length, 8))
    assert p.linear(x, "w").shape == (TOKENS, length, 6)
    assert (x @ x.transpose()).shape == (TOKENS, length, length)
    assert x.reshape(-1, length, 2, 4).sum(1)[..., ::2].shape == (TOKENS, 2, 2)
    assert p.pool("mean", x[:, 0]).shape == (SEQUENCES, 8)
    with pytest.raises(TypeError, match="where"):
        bool(x > 0)


def test_one_program_serves_every_size_of_its_axes(client, rng):
    p = ballast.Program()
    length = p.axis("length", 5, least=2, most=40)
    x = p.input("x", "f32", (TOKENS, length, 4))
    steps = p.arange(length - 1)
    p.output(y=(x[:, 1:] - x[:, : length - 1]).sum(-1) * steps / length)
    for batch, size in [(1, 2), (3, 17), (0, 9), (2, 40)]:
        x = normal(rng, batch, size, 4)
        want = np.diff(f64(x), axis=1).sum(-1) * np.arange(size - 1) / size
        assert_within(client.run(p, {"x": x})["y"], want, EXACT)
    with fails("INVALID_ARGUMENT", "axis 'length'", "41", "at most 40"):
        client.run(p, {"x": normal(rng, 1, 41, 4)})


def test_inputs_that_share_an_axis_must_agree(client, rng):
    p = ballast.Program()
    n = p.axis("n", 3)
    p.output(y=p.input("a", "f32", (n,)) + p.input("b", "f32", (n,)))
    with fails("INVALID_ARGUMENT", "'b' is f32[1]", "needs f32[4]"):
        client.run(p, {"a": normal(rng, 4), "b": normal(rng, 1)})


def test_work_along_the_tokens_sees_a_whole_request_however_long(client, rng):
    p = ballast.Program()
    x = p.input("x", "f32", (TOKENS, 3))
    p.output(running=x.cumsum(0), pairs=x @ x.T)
    for tokens in (1, 700):
        x = normal(rng, tokens, 3)
        results = client.run(p, {"x": x})
        assert_within(results["running"], f64(x).cumsum(0), EXACT)
        assert_within(results["pairs"], f64(x) @ f64(x).T, EXACT)


def test_a_program_with_a_cache_cannot_mix_its_tokens(client):
    p = ballast.Program()
    x = p.input("x", "f32", (TOKENS, 1, 8))
    p.output(y=p.attention(x.cumsum(0), x, x, causal=True, cache="0"))
    with fails("INVALID_ARGUMENT", "op 0 (cumsum)", "KV cache"):
        client.register(p)


def test_constants_follow_a_replaced_weight_and_survive_other_programs(client):
    p = ballast.Program()
    p.output(y=p.input("x", "f32", (TOKENS, 3)) * p.elementwise("add", "gain", 1))
    x = np.ones((2, 3), np.float32)
    for gain in (np.float32([1, 2, 3]), np.float32([7, 8, 9])):
        client.upload("gain", gain)
        for _ in range(3):
            np.testing.assert_array_equal(client.run(p, {"x": x})["y"], x * (gain + 1))
            client.elementwise("neg", np.full(4096, np.nan, np.float32))


def test_a_bound_program_refuses_another_version_of_its_weight(client):
    client.upload("w", np.float32([2]))
    p = ballast.Program()
    p.output(y=p.input("x", "f32", (TOKENS,)) * "w")
    p.bind({"w": client.weight("w").version})
    assert client.run(p, {"x": np.float32([3])})["y"] == 6
    client.upload("w", np.float32([5]))
    with fails("FAILED_PRECONDITION", "'w'", reason="weight_replaced"):
        client.run(p, {"x": np.float32([3])})


def test_a_program_limits_the_length_of_a_sequence(client):
    p = ballast.Program()
    p.output(y=-p.input("x", "f32", (TOKENS,)))
    p.limit_length(4)
    x = np.ones(8, np.float32)
    np.testing.assert_array_equal(client.run(p, {"x": x}, lengths=[4, 4])["y"], -x)
    with fails("INVALID_ARGUMENT", "5 tokens", "allows 4"):
        client.run(p, {"x": x}, lengths=[4, 4], position=1)
