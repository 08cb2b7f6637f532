"""The program builder, and running what it builds."""

import numpy as np
import pytest

import reference
from ballast import SEQUENCES, TOKENS, Program, TensorType
from ballast.v1 import program_pb2
from checks import EXACT, assert_within, fails, normal
from reference import f64


def program_of(function, width: int = 8) -> Program:
    p = Program()
    p.output(y=function(p, p.input("x", "f32", (TOKENS, width))))
    return p


def test_mlp_runs_at_any_length(client, rng):
    up, bias, down = normal(rng, 96, 64) / 8, normal(rng, 96), normal(rng, 64, 96) / 8
    for name, weight in {"up": up, "bias": bias, "down": down}.items():
        client.upload(name, weight)
    p = program_of(lambda p, x: x + p.linear(p.linear(x, "up", "bias").gelu(), "down"), 64)
    assert client.register(p) == {"y": TensorType("f32", (TOKENS, 64))}
    for tokens in (1, 1, 1, 0, 3, 1500, 1):
        x = normal(rng, tokens, 64)
        want = x + reference.gelu(f64(x) @ up.T + bias) @ down.T
        assert_within(client.run(p, {"x": x})["y"], want, EXACT)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: (2 - x) * 3 / (1 + abs(x)) - (-x) ** 2,
        lambda x: 1 / (x * x + 1) + 2**x + np.float32(3) * x,
        lambda x: x[:, 2:5] - x[..., -3:],
        lambda x: x.reshape(TOKENS, 2, 4)[:, 1:, :-1],
    ],
)
def test_operators_mean_what_numpys_do(client, rng, expression):
    x = normal(rng, 5, 8)
    y = client.run(program_of(lambda _, x: expression(x)), {"x": x})["y"]
    assert_within(y, expression(f64(x)), EXACT)


def test_outputs_of_mixed_types_keep_their_names(client):
    p = Program()
    x = p.input("x", "f32", (TOKENS, 3))
    half = x.astype("f16")
    values, indices = p.top_k(half, 1)
    p.output(half=half, values=values, indices=indices, x=x, at=p.positions())
    outputs = client.run(p, {"x": [[1, 5, 2]]}, position=9)
    assert {name: (array.dtype.name, array.tolist()) for name, array in outputs.items()} == {
        "half": ("float16", [[1, 5, 2]]),
        "values": ("float16", [[5]]),
        "indices": ("int32", [[1]]),
        "x": ("float32", [[1, 5, 2]]),
        "at": ("int32", [9]),
    }
    assert all(array.flags.aligned for array in outputs.values())


def test_program_that_grew_after_a_run_is_registered_anew(client):
    p = Program()
    x = p.input("x", "f32", (2,))
    p.output(double=x * 2)
    assert list(client.run(p, {"x": [1, 2]})) == ["double"]
    p.output(negative=-x)
    assert client.run(p, {"x": [1, 2]})["negative"].tolist() == [-1, -2]


def test_program_follows_its_weights(client):
    p = program_of(lambda p, x: p.linear(x, "w"))
    x = {"x": np.ones((1, 8), np.float32)}
    for rows in (2, 3):
        client.upload("w", np.full((rows, 8), rows, np.float32))
        for _ in range(4):
            assert client.run(p, x)["y"].tolist() == [[8 * rows] * rows]
    client.delete("w")
    with fails("NOT_FOUND", "w", reason="weight_not_found"):
        client.run(p, x)


def test_profile_times_the_ops(client, rng):
    client.upload("w", normal(rng, 8, 8, dtype="f16"))
    p = program_of(lambda p, x: p.softmax(p.linear(x, "w")))
    client.run(p, {"x": normal(rng, 2, 8)}, profile=True)
    profile = client.last_reply.profile
    assert [(t.index, t.op, t.dtype) for t in profile] == [
        (0, "linear", "f16"),
        (1, "softmax", "f32"),
    ]
    assert all(t.seconds > 0 for t in profile)


def test_serialized_program_uses_the_callers_names():
    message = program_pb2.Program.FromString(program_of(lambda _, x: x.relu()).serialize())
    assert (message.outputs, message.ops[0].outputs) == (["y"], ["y"])
    assert message.ops[0].elementwise.a.value == "x"


def test_errors_name_the_op_and_the_shapes(client, rng):
    client.upload("w", normal(rng, 4, 9))
    with fails("INVALID_ARGUMENT", "op 1", "linear", 8, 9):
        client.register(program_of(lambda p, x: p.linear(x.relu(), "w")))
    p = program_of(lambda _, x: -x)
    with fails("INVALID_ARGUMENT", "x", 7, 8):
        client.run(p, {"x": normal(rng, 2, 7)})
    with fails("INVALID_ARGUMENT", "['x']", "['z']"):
        client.run(p, {"z": normal(rng, 2, 8)})


def test_builder_refuses_what_a_program_cannot_hold():
    p = Program()
    x = p.input("x", "f32", (4,))
    with fails("INVALID_ARGUMENT", "list", "upload"):
        x + [1, 2, 3, 4]  # noqa: RUF005
    with fails("INVALID_ARGUMENT", "another program"):
        Program().softmax(x)
    with fails("INVALID_ARGUMENT", "indexed by 1.5"):
        x[1.5]
    with fails("INVALID_ARGUMENT", "already"):
        p.input("x", "f32", (4,))
    with fails("INVALID_ARGUMENT", "name of an input"):
        p.output(x=-x)
    with fails("INVALID_ARGUMENT", "another name"):
        p.output(y=x)
    with pytest.raises(TypeError, match="keep"):
        p.softmax(x, keep="y")


@pytest.mark.parametrize("lengths", [[1], [3, 0, 2], [1] * 5, [700, 1, 600]])
def test_a_sequences_row_goes_to_each_of_its_tokens(client, rng, lengths):
    p = Program()
    x = p.input("x", "f32", (TOKENS, 2, 3))
    shift = p.input("shift", "f32", (SEQUENCES, 3, 2))
    scale = p.input("scale", "f32", (SEQUENCES, 1, 1))
    y = (x + shift.transpose(1, 2)).tanh() * scale
    assert y.shape == (TOKENS, 2, 3)
    p.output(y=y, centred=x - p.pool("last", x), last=p.pool("last", y) + scale)

    given = {"x": normal(rng, sum(lengths), 2, 3), "shift": normal(rng, len(lengths), 3, 2)}
    given["scale"] = normal(rng, len(lengths), 1, 1)
    got = client.run(p, given, lengths=lengths)
    x, shift, scale = map(f64, given.values())
    want = np.tanh(x + shift.swapaxes(1, 2).repeat(lengths, 0)) * scale.repeat(lengths, 0)
    ends = np.cumsum(lengths) - 1
    assert_within(got["y"], want, EXACT)
    assert_within(got["centred"], x - x[ends].repeat(lengths, 0), EXACT)
    assert_within(got["last"], want[ends] * (np.array(lengths) > 0)[:, None, None] + scale, EXACT)


def test_a_sequences_input_needs_a_row_for_each_sequence(client, rng):
    p = Program()
    p.output(y=p.input("x", "f32", (TOKENS, 4)) + p.input("by", "f32", (SEQUENCES, 4)))
    with fails("INVALID_ARGUMENT", "3 rows on the sequences axis", "2 sequence(s)"):
        client.run(p, {"x": normal(rng, 3, 4), "by": normal(rng, 3, 4)}, lengths=[2, 1])


def test_sequences_need_no_tokens(client, rng):
    p = Program()
    p.output(y=p.input("x", "f32", (SEQUENCES, 4)) * 2)
    x = normal(rng, 1500, 4)
    assert_within(client.run(p, {"x": x})["y"], f64(x) * 2, EXACT)
