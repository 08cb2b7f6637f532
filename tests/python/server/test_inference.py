"""The Open Inference Protocol, through Triton's own client."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import ballast
from ballast import TOKENS, Program
from checks import LINEAR, assert_within, fails, normal
from stock import ends


@pytest.fixture
def oip(server, client) -> Iterator[triton.InferenceServerClient]:
    with triton.InferenceServerClient(server.address) as connected:
        yield connected
    for model in client.published():
        client.unpublish(model.name)


@pytest.fixture
def w(client, rng) -> np.ndarray:
    weight = normal(rng, 96, 64)
    client.upload("m/w", weight)
    return weight.astype(np.float64)


def inputs(**arrays: np.ndarray) -> list[triton.InferInput]:
    made = (triton.InferInput(k, a.shape, np_to_triton_dtype(a.dtype)) for k, a in arrays.items())
    return [tensor.set_data_from_numpy(arrays[tensor.name()]) for tensor in made]


def described(tensors) -> list[tuple]:
    return [(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in tensors]


@contextmanager
def refused(code: str, says: str) -> Iterator[None]:
    with pytest.raises(InferenceServerException, match=says) as caught:
        yield
    assert caught.value.status() == f"StatusCode.{code}"


def test_server_describes_itself(oip):
    assert oip.is_server_live() and oip.is_server_ready()
    metadata = oip.get_server_metadata()
    assert (metadata.name, metadata.version) == ("ballast", ballast.__version__)


def test_every_matrix_is_a_model(oip, client, w):
    client.upload("vector", np.ones(4, np.float32))
    assert oip.is_model_ready("m/w") and oip.is_model_ready("m/w", "1")
    assert not any(oip.is_model_ready(*model) for model in [["vector"], ["no"], ["m/w", "2"]])
    metadata = oip.get_model_metadata("m/w")
    assert described(metadata.inputs) == [("x", "FP32", [-1, 64])]
    assert described(metadata.outputs) == [("y", "FP32", [-1, 96])]
    config = oip.get_model_config("m/w", as_json=True)["config"]
    assert config["max_batch_size"] > 1
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": ["64"]}]
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": ["96"]}]


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("leading", [(1,), (2, 3), (20_000,)])
def test_infer_multiplies_by_the_weight(oip, w, rng, leading, dtype):
    x = normal(rng, *leading, 64, dtype=dtype)
    result = oip.infer("m/w", inputs(x=x), request_id="r1")
    assert result.get_response().id == "r1"
    assert_within(result.as_numpy("y"), x.astype(np.float64) @ w.T, LINEAR)


def test_typed_contents_work_too(server, connect, w, rng):
    x = normal(rng, 1, 64)
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    tensor["contents"] = {"fp32_contents": x.ravel().tolist()}
    request = service_pb2.ModelInferRequest(model_name="m/w", inputs=[tensor])
    infer = service_pb2_grpc.GRPCInferenceServiceStub(connect(server)).ModelInfer
    assert_within(triton.InferResult(infer(request)).as_numpy("y"), x @ w.T, LINEAR)
    request.raw_input_contents.append(x.tobytes())
    with ends("INVALID_ARGUMENT", "both raw and typed"):
        infer(request)
    request.inputs[0].ClearField("contents")
    request.raw_input_contents[0] = b"few"
    with ends("INVALID_ARGUMENT", "takes 256 bytes, but has 3"):
        infer(request)


def test_bad_inference_says_why(oip, w, rng):
    x = normal(rng, 1, 64)
    with refused("NOT_FOUND", "'no'"):
        oip.infer("no", inputs(x=x))
    with refused("INVALID_ARGUMENT", "63"):
        oip.infer("m/w", inputs(x=x[:, :63]))
    with refused("INVALID_ARGUMENT", "one input, 'x'"):
        oip.infer("m/w", inputs(z=x))
    with refused("INVALID_ARGUMENT", "FP64"):
        oip.infer("m/w", inputs(x=x.astype(np.float64)))
    with refused("INVALID_ARGUMENT", "no output 'z'"):
        oip.infer("m/w", inputs(x=x), outputs=[triton.InferRequestedOutput("z")])
    with refused("UNIMPLEMENTED", "classification"):
        oip.infer("m/w", inputs(x=x), outputs=[triton.InferRequestedOutput("y", class_count=2)])


def scorer() -> Program:
    p = Program()
    rows = p.gather(p.input("ids", "i64", (TOKENS,)), "m/w") * p.input("scale", "f32", (64,))
    scores = p.linear(rows, "m/w")
    p.output(scores=scores, best=p.argmax(scores))
    return p


def test_published_program_is_a_model_until_unpublished(oip, client, w, rng):
    assert client.publish("scorer", scorer()).outputs["scores"].shape == (TOKENS, 96)
    assert [model.name for model in client.published()] == ["scorer"]
    metadata = oip.get_model_metadata("scorer")
    assert described(metadata.inputs) == [("ids", "INT64", [-1]), ("scale", "FP32", [64])]
    assert described(metadata.outputs) == [("scores", "FP32", [-1, 96]), ("best", "INT32", [-1])]

    ids, scale = np.array([5, 0, 95]), normal(rng, 64)
    want = (w[ids] * scale) @ w.T
    result = oip.infer("scorer", inputs(scale=scale, ids=ids))
    assert_within(result.as_numpy("scores"), want, LINEAR)
    only = [triton.InferRequestedOutput("best")]
    result = oip.infer("scorer", inputs(ids=ids, scale=scale), outputs=only)
    assert result.as_numpy("scores") is None
    assert list(result.as_numpy("best")) == list(want.argmax(-1))

    client.delete("m/w")
    assert not oip.is_model_ready("scorer")
    client.unpublish("scorer")
    with fails("NOT_FOUND", "scorer"):
        client.unpublish("scorer")


def test_program_with_state_cannot_be_published(client):
    p = Program()
    x = p.input("x", "f32", (TOKENS, 1, 8))
    p.output(y=p.attention(x, x, x, causal=True, cache="layer"))
    with fails("INVALID_ARGUMENT", "KV cache"):
        client.publish("stateful", p)


def test_models_are_bounded_paged_and_outlast_stored_programs(start_server):
    server = start_server(max_models=1001, max_programs=1)
    with ballast.Client(server.address, retry_for=0) as client:
        for i in range(1001):
            p = Program()
            p.output(y=p.input("x", "f32", (1,)) + i)
            client.publish(f"plus{i:04}", p)
        with fails("RESOURCE_EXHAUSTED", "--max_models"):
            client.publish("another", p)
        client.publish("plus0000", p)
        assert [m.name for m in client.published()] == [f"plus{i:04}" for i in range(1001)]
    with triton.InferenceServerClient(server.address) as oip:
        assert oip.infer("plus0007", inputs(x=np.ones(1, np.float32))).as_numpy("y") == [8]


def test_published_programs_are_bounded_in_bytes(start_server):
    def chain(number: int) -> Program:
        p = Program()
        x = p.input("x", "f32", (1,))
        for _ in range(200):
            x = x + number
        p.output(y=x)
        return p

    with ballast.Client(start_server(program_cache_bytes="1MiB").address, retry_for=0) as client:
        with fails("RESOURCE_EXHAUSTED", "--program_cache_bytes"):
            for i in range(200):
                client.publish(f"m{i}", chain(i))
        client.publish("m0", chain(1000))
        client.unpublish("m0")
        client.publish("another", chain(0))
