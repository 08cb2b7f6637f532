"""The framing of the streams and the checks of wire form, as any gRPC client meets them."""

import hashlib
import itertools

import grpc
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import stock
from ballast.v1 import compute_pb2, compute_pb2_grpc, error_pb2, program_pb2
from ballast.v1 import weights_pb2 as weights
from ballast.v1.compute_pb2 import LinearRequest, RunRequest
from ballast.v1.weights_pb2_grpc import WeightServiceStub
from checks import LINEAR, assert_within, normal
from stock import K, Stream, ends, f32, linear, linear_header


@pytest.fixture
def channel(server, client, connect):
    channel = connect(server)
    stock.upload_ones(channel)
    return channel


def test_pipelined_requests_are_answered_in_order_and_one_failure_ends_nothing(channel):
    stream = Stream(channel)
    stream.send(linear(3, id=7), linear(weight="absent", id=8), linear(2, id=2**64 - 1), None)
    assert stream.expect_sums(3).id == 7
    header, _ = stream.reply()
    assert (header.id, header.error.subject) == (8, "absent")
    assert header.error.reason == error_pb2.ERROR_REASON_WEIGHT_NOT_FOUND
    assert stream.expect_sums(2).id == 2**64 - 1
    assert list(stream.call) == []


@hypothesis.given(cuts=st.lists(st.integers(0, 7 * K * 4), max_size=6))
def test_data_may_be_split_anywhere(channel, cuts):
    rng = np.random.default_rng(0)
    x, bias = normal(rng, 2, 3, K), normal(rng, K)
    data = x.tobytes() + bias.tobytes()
    edges = itertools.pairwise([0, *sorted(cuts), len(data)])
    messages = [LinearRequest(data=data[start:stop], more=True) for start, stop in edges]
    op = {"x": {"sent": f32(2, 3, K)}, "weight": "ones", "bias": {"sent": f32(K)}}
    messages[0].header.CopyFrom(LinearRequest.Header(op=op))
    messages[-1].more = False
    stream = Stream(channel)
    stream.send(*messages, None)
    header, y = stream.reply()
    want = x.astype(np.float64).sum(-1, keepdims=True) + bias
    assert_within(np.frombuffer(y, np.float32).reshape(header.outputs[0].type.shape), want, LINEAR)


def test_stock_limits_carry_large_tensors_both_ways(channel):
    rows = 8 << 20 >> 7
    stream = Stream(channel)
    stream.send(linear(rows))
    stream.expect_sums(rows)
    stock.upload_ones(channel, rows)
    parts = WeightServiceStub(channel).ReadWeight(weights.ReadWeightRequest(name="ones"))
    assert b"".join(part.data for part in parts) == np.ones(rows * K, np.float32).tobytes()


@pytest.mark.parametrize("sent", [0, 64, 129, 3 << 20])
def test_data_of_the_wrong_size_fails_only_its_request(channel, sent):
    stream = Stream(channel)
    stream.send(LinearRequest(header=linear_header(), more=True), LinearRequest(data=bytes(sent)))
    stream.error("INVALID_ARGUMENT", "take 128 bytes", f"has {sent}")
    stream.works()


SENT = {"sent": f32(1, K)}


@pytest.mark.parametrize(
    ("header", "says"),
    [
        ({"op": {"x": {"sent": {"dtype": 200}}, "weight": "ones"}}, "dtype 200 is unknown"),
        ({"op": {"x": {"sent": {"dtype": 257}}, "weight": "ones"}}, "dtype 257 is unknown"),
        ({"op": {"x": {"sent": {}}, "weight": "ones"}}, "dtype is missing"),
        ({"op": {"x": {"sent": f32(-1, K)}, "weight": "ones"}}, "negative"),
        ({"op": {"x": {"sent": f32(2**40, 2**40)}, "weight": "ones"}}, "overflows"),
        ({"op": {"x": {"sent": f32(*[1] * 9)}, "weight": "ones"}}, "9 dimensions"),
        ({"op": {"x": {"value": "x"}, "weight": "ones"}}, "only a program"),
        ({"op": {"x": {"kept": "x"}, "weight": "ones"}}, "no workspace"),
        ({"op": {"x": SENT}}, "the name of its weight is empty"),
        ({"op": {"x": SENT, "weight": "w" * 1025}}, "1025 bytes"),
        ({"op": {"x": SENT, "weight": "ones"}, "output_dtype": 99}, "dtype 99"),
        (linear_header(timeout={"seconds": -1}), "negative"),
    ],
)
def test_refused_header_has_its_data_skipped(channel, header, says):
    stream = Stream(channel)
    part = LinearRequest(data=bytes(64), more=True)
    stream.send(LinearRequest(header=header, more=True), part, part, LinearRequest())
    stream.error("INVALID_ARGUMENT", says)
    stream.works()


def one_op(**op) -> dict:
    ops = [{"outputs": ["y"], **op}]
    return {"inputs": [{"name": "x", "type": f32(2)}], "ops": ops, "outputs": ["y"]}


X = {"value": "x"}
FROM_A_LATER_API = program_pb2.SoftmaxOp.FromString(b"\x78\x01")


@pytest.mark.parametrize(
    ("program", "says"),
    [
        (one_op(), "op 0: its kind is missing"),
        (one_op(elementwise={"a": X}), "function is missing"),
        (one_op(elementwise={"function": 31, "a": X}), "function 31 is unknown"),
        (one_op(normalize={"kind": 9, "x": X}), "kind 9 is unknown"),
        (one_op(pool={"kind": -1, "x": X}), "kind -1 is unknown"),
        (one_op(softmax=FROM_A_LATER_API), "field 15 of ballast.v1.SoftmaxOp is unknown"),
        (one_op(softmax={"x": SENT}), "cannot be `sent` or `kept`"),
        (one_op(reshape={"x": X, "shape": [1] * 9}), "9 dimensions"),
        (one_op(concat={"parts": [X] * 1025}), "1025 parts"),
        ({"outputs": ["x"] * 1025}, "1025 outputs"),
        ({"ops": [{}] * 65537}, "65537 ops"),
    ],
)
def test_malformed_program_is_named(channel, program, says):
    create = compute_pb2_grpc.ComputeServiceStub(channel).CreateProgram
    with ends("INVALID_ARGUMENT", says):
        create(compute_pb2.CreateProgramRequest(program=program))
    stream = Stream(channel, "Run")
    inputs = [{"name": "x", "operand": {"sent": f32(2)}}]
    stream.send(RunRequest(header={"program": program, "inputs": inputs}, data=bytes(8)))
    stream.error("INVALID_ARGUMENT", says)


def test_program_id_is_the_sha256_of_its_serialization(channel):
    program = program_pb2.Program(**one_op(softmax={"x": X}))
    request = compute_pb2.CreateProgramRequest(program=program)
    response = compute_pb2_grpc.ComputeServiceStub(channel).CreateProgram(request)
    assert response.program_id == hashlib.sha256(program.SerializeToString()).hexdigest()


@pytest.mark.parametrize(
    ("messages", "says"),
    [
        ([LinearRequest(data=b"x").SerializeToString()], "no header"),
        ([LinearRequest(header={}, more=True).SerializeToString()] * 2, "second header"),
        ([LinearRequest(header={}, more=True).SerializeToString()], "ended after"),
        ([b"\x12\x7fshort"], "not Protobuf"),
        ([b"\x0a\x05\x12\x03\x12\x01\xff"], "not UTF-8"),
    ],
)
def test_broken_framing_ends_the_stream(channel, messages, says):
    with ends("INVALID_ARGUMENT", says):
        list(channel.stream_stream("/ballast.v1.ComputeService/Linear")(iter(messages)))
    Stream(channel).works()


def test_fields_may_come_in_any_order_beside_unknown_ones(channel):
    request = linear()
    parts = [LinearRequest(data=b"replaced"), LinearRequest(data=request.data)]
    parts += [LinearRequest(header={"options": {"id": 5}}), LinearRequest(header=request.header)]
    message = b"\x7a\x03new".join(part.SerializeToString() for part in parts)
    (reply,) = channel.stream_stream("/ballast.v1.ComputeService/Linear")(iter([message]))
    reply = compute_pb2.LinearResponse.FromString(reply)
    assert reply.header.id == 5
    assert list(np.frombuffer(reply.data, np.float32)) == [K] * K


def test_other_calls_carry_their_reason_in_a_trailer(channel):
    name = "line\nbreak \x1b[2J " + "é" * 400
    with ends("NOT_FOUND") as caught:
        WeightServiceStub(channel).GetWeight(weights.GetWeightRequest(name=name))
    error = error_pb2.Error.FromString(dict(caught.value.trailing_metadata())["ballast-error-bin"])
    assert (error.reason, error.subject) == (error_pb2.ERROR_REASON_WEIGHT_NOT_FOUND, name)
    assert error.message == caught.value.details()
    assert error.message.isprintable()


def test_error_about_a_huge_name_still_arrives(channel):
    with ends("NOT_FOUND", "workspace") as caught:
        request = compute_pb2.GetWorkspaceRequest(id="€" * 300_000)
        compute_pb2_grpc.ComputeServiceStub(channel).GetWorkspace(request)
    error = error_pb2.Error.FromString(dict(caught.value.trailing_metadata())["ballast-error-bin"])
    assert error.reason == error_pb2.ERROR_REASON_WORKSPACE_LOST


@pytest.mark.parametrize("method", ["Linear", "Attention", "Elementwise", "Run"])
@hypothesis.given(noise=st.binary(max_size=24), at=st.integers(0, 40))
def test_damaged_message_gets_an_answer(channel, method, noise, at):
    sound = linear().SerializeToString()
    call = channel.stream_stream(f"/ballast.v1.ComputeService/{method}")(
        iter([sound[:at] + noise + sound[at + len(noise) :]]), timeout=30
    )
    try:
        assert compute_pb2.RunResponse.FromString(next(call)).HasField("header")
    except grpc.RpcError as error:
        assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
