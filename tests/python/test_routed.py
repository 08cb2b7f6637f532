"""Routed Linear, alone and as a mixture's block, against float64."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
from ballast import TOKENS, Program, _quantize
from checks import EXACT, FLOATS, LINEAR, assert_within, fails, normal
from reference import f64, sigmoid, softmax

EXPERTS, USED, WIDTH, HIDDEN = 6, 2, 64, 96


def upload(client, rng, name, dtype, *shape):
    values = normal(rng, *shape) / np.float32(8)
    if dtype in FLOATS:
        client.upload(name, values := values.astype(FLOATS[dtype]))
        return f64(values)
    client.upload(name, *(blocks := _quantize.quantize(values, dtype)))
    return _quantize.dequantize(blocks)


def upload_experts(client, rng, name, dtype, n, k, separate):
    """What names them in the op, and their values."""
    if not separate:
        return name, upload(client, rng, name, dtype, EXPERTS, n, k)
    names = [f"{name}.{i}" for i in range(EXPERTS)]
    return names, np.stack([upload(client, rng, each, dtype, n, k) for each in names])


def routed(x, matrices, indices):
    rows = f64(x) if x.ndim > indices.ndim else f64(x)[..., None, :]
    return (matrices[indices] @ rows[..., None])[..., 0]


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("dtype", ["f32", "bf16", "q4_0"])
@pytest.mark.parametrize("leading", [(), (0,), (5,), (3, 11)])
def test_each_token_gets_the_matrices_that_it_chose(client, rng, dtype, separate, leading):
    weights, w = upload_experts(client, rng, "w", dtype, 70, WIDTH, separate)
    indices = rng.integers(EXPERTS, size=(*leading, 3))
    bias, scales = normal(rng, EXPERTS, 70), normal(rng, *leading, 3)
    bound = EXACT if dtype == "f32" else LINEAR
    for x in (normal(rng, *leading, WIDTH), normal(rng, *leading, 3, WIDTH, dtype="f16")):
        want = routed(x, w, indices)
        got = client.routed_linear(x, weights, indices)
        assert got.dtype == x.dtype
        assert_within(got, want, bound)
        got = client.routed_linear(x, weights, np.int32(indices), bias, scales=scales, dtype="f32")
        assert_within(got, np.sum((want + bias[indices]) * scales[..., None], -2), bound)


def test_adapters_of_different_ranks(client, rng):
    ranks = [4, 256, 12]
    a = [upload(client, rng, f"a{rank}", "f16", rank, WIDTH) for rank in ranks]
    b = [upload(client, rng, f"b{rank}", "f16", HIDDEN, rank) for rank in ranks]
    p = Program(client)
    chosen = p.input("chosen", "i64", (TOKENS, 1))
    low = p.routed_linear(p.input("x", "f32", (TOKENS, WIDTH)), [f"a{r}" for r in ranks], chosen)
    y = p.routed_linear(low, [f"b{r}" for r in ranks], chosen)
    p.output(y=y)
    assert (low.shape, y.shape) == ((TOKENS, 1, 256), (TOKENS, 1, HIDDEN))
    x, indices = normal(rng, 9, WIDTH), np.arange(9) % 3
    got = client.run(p, {"x": x, "chosen": indices[:, None]})["y"]
    want = [b[i] @ a[i] @ row for i, row in zip(indices, f64(x), strict=True)]
    assert_within(got[:, 0], want, LINEAR)


class Block:
    def __init__(self, client, rng, separate=False):
        self.router = upload(client, rng, "router", "f32", EXPERTS, WIDTH)
        shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
        self.names, self.values = {}, {}
        for name, shape in shapes.items():
            uploaded = upload_experts(client, rng, name, "q8_0", *shape, separate)
            self.names[name], self.values[name] = uploaded

    def program(self, also_output=None, shifted=False):
        p = Program()
        x = p.input("x", "f32", (TOKENS, WIDTH))
        top, chosen = p.top_k(p.linear(x, "router"), USED)
        if shifted:
            chosen = chosen + p.input("shift", "i32", (TOKENS, 1)) - 1
        gate, up = (p.routed_linear(x, self.names[name], chosen) for name in ("gate", "up"))
        hidden = p.elementwise("swiglu", gate, up)
        p.output(y=p.routed_linear(hidden, self.names["down"], chosen, scales=p.softmax(top)))
        if also_output:
            p.output(also={"top": top, "gate": gate, "hidden": hidden}[also_output])
        return p

    def expected(self, x):
        logits = f64(x) @ self.router.T
        chosen = np.argsort(-logits)[:, :USED]
        top = np.take_along_axis(logits, chosen, -1)
        gate, up = (routed(x, self.values[name], chosen) for name in ("gate", "up"))
        hidden = gate * sigmoid(gate) * up
        y = np.sum(routed(hidden, self.values["down"], chosen) * softmax(top)[..., None], 1)
        return {"y": y, "top": top, "gate": gate, "hidden": hidden}


@pytest.mark.parametrize("separate", [False, True])
def test_a_block_is_two_kernels_and_repeats_its_bits(client, rng, separate):
    block = Block(client, rng, separate)
    program = block.program()
    for tokens in (1, 7, 150):
        x = normal(rng, tokens, WIDTH)
        got = client.run(program, {"x": x}, profile=True)["y"]
        assert [each.op for each in client.last_reply.profile] == ["linear", "routed_linear"]
        assert_within(got, block.expected(x)["y"], LINEAR)
        client.linear(x, "router")  # Another program, whose values overwrite this one's tables.
        for _ in range(3):
            np.testing.assert_array_equal(client.run(program, {"x": x})["y"], got)


ACTIVATIONS = {
    "halves": (lambda y: y[..., :WIDTH] * y[..., WIDTH:], 2),
    "interleaved": (lambda y: y[..., ::2] * (y[..., 1::2] + 1.0), 2),
    "across_choices": (lambda y: y[:, :1, :WIDTH] * y[..., WIDTH:], 5),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_layer_takes_in_its_norm_its_residual_and_any_activation_of_a_slot(client, rng, name):
    activate, kernels = ACTIVATIONS[name]
    router = upload(client, rng, "router", "f32", EXPERTS, WIDTH)
    gains = upload(client, rng, "gains", "f32", WIDTH)
    both = upload(client, rng, "both", "q8_0", EXPERTS, 2 * WIDTH, WIDTH)
    down = upload(client, rng, "down", "q8_0", EXPERTS, WIDTH, WIDTH)
    p = Program(client)
    residual = p.input("x", "f32", (TOKENS, WIDTH))
    x = p.normalize("rms", residual, 1e-5, "gains")
    scales, chosen = p.top_k(p.softmax(p.linear(x, "router")), USED)
    hidden = activate(p.routed_linear(x, "both", chosen))
    p.output(y=p.routed_linear(hidden, "down", chosen, scales=scales) + residual)
    for tokens in (1, 3, 40):
        residual = normal(rng, tokens, WIDTH) / np.float32(256)
        got = client.run(p, {"x": residual}, profile=True)["y"]
        assert len(client.last_reply.profile) == kernels
        x = gains * residual / np.sqrt(np.mean(f64(residual) ** 2, -1, keepdims=True) + 1e-5)
        shares = softmax(x @ router.T)
        chosen = np.argsort(-shares)[:, :USED]
        rows = routed(activate(routed(x, both, chosen)), down, chosen)
        want = np.sum(rows * np.take_along_axis(shares, chosen, -1)[..., None], 1)
        assert_within(got, want + residual, LINEAR)


@pytest.mark.parametrize("value", ["top", "gate", "hidden"])
def test_a_value_inside_a_block_can_be_read(client, rng, value):
    block, x = Block(client, rng), normal(rng, 9, WIDTH)
    got, want = client.run(block.program(also_output=value), {"x": x}), block.expected(x)
    assert_within(got["also"], want[value], LINEAR)
    assert_within(got["y"], want["y"], LINEAR)


def test_a_block_follows_an_expert_that_is_replaced(client, rng):
    block, x = Block(client, rng, separate=True), normal(rng, 40, WIDTH)
    program = block.program()
    client.run(program, {"x": x})
    block.values["down"][3] = upload(client, rng, "down.3", "q8_0", WIDTH, HIDDEN)
    assert_within(client.run(program, {"x": x})["y"], block.expected(x)["y"], LINEAR)


def test_a_bad_index_fails_its_own_request_alone(client, rng):
    """The zeros that pad a batch make bad indices here too, and must fail nobody."""
    block = Block(client, rng)
    program = block.program(shifted=True)
    xs = [normal(rng, 3, WIDTH) for _ in range(6)]
    together = threading.Barrier(len(xs), timeout=120)

    def run(i):
        inputs = {"x": xs[i], "shift": np.full((3, 1), 1 if i else 100, np.int32)}
        for _ in range(8):
            together.wait()
            if i == 0:
                with fails("INVALID_ARGUMENT", "routed_linear", f"the {EXPERTS} matrices", "gate"):
                    client.run(program, inputs)
            else:
                assert_within(client.run(program, inputs)["y"], block.expected(xs[i])["y"], LINEAR)

    with ThreadPoolExecutor(len(xs)) as pool:
        list(pool.map(run, range(len(xs))))


def test_operands_that_disagree_are_refused(client, rng):
    upload(client, rng, "w", "f32", 3, 8, 32)
    upload(client, rng, "many", "f16", 1025, 1, 32)
    for name, dtype, rows in (("f", "f32", 8), ("q", "q4_0", 8), ("tall", "q4_0", 9)):
        upload(client, rng, name, dtype, rows, 32)
    x, indices = normal(rng, 4, 32), np.zeros((4, 2), np.int32)
    for quoted, changes in [
        ("[4,32] or [4,2,32]", {"x": normal(rng, 4, 3, 32)}),
        ("[4,32] or [4,2,32]", {"x": normal(rng, 4, 31)}),
        ("i32 or i64", {"indices": normal(rng, 4, 2)}),
        ("1 to 256 choices", {"indices": np.zeros((4, 0), np.int32)}),
        ("1 to 256 choices", {"indices": np.zeros((4, 257), np.int32)}),
        ("index -1 is outside", {"indices": indices - 1}),
        ("index 3 is outside", {"indices": indices + 3}),
        ("[3,8]", {"bias": normal(rng, 8)}),
        ("[4,2]", {"scales": normal(rng, 4, 1)}),
        ("weights are missing", {"weights": []}),
        ("one 3-D weight, or 2-D ones", {"weights": ["w", "w"]}),
        ("one dtype", {"weights": ["f", "q"]}),
        ("one shape", {"weights": ["q", "tall"]}),
        ("1 to 1024", {"weights": "many"}),
    ]:
        with fails("INVALID_ARGUMENT", quoted):
            client.routed_linear(**{"x": x, "weights": "w", "indices": indices} | changes)
    with pytest.raises(ballast.Error, match="upload it first"):
        client.routed_linear(x, normal(rng, 3, 8, 32), indices)
