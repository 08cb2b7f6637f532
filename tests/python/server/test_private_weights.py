"""Weights that only one token can see, use and replace."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

import ballast
from ballast import TOKENS, Program, _gguf
from ballast.v1 import compute_pb2, compute_pb2_grpc, weights_pb2, weights_pb2_grpc
from checks import eventually, fails
from stock import bearer
from tiny_models import write_safetensors

ROLES = {"ann": "compute", "bob": "compute", "admin": "manage"}
X = np.ones((1, 4), np.float32)
MIB = 1 << 20


def matrix(value: float) -> np.ndarray:
    return np.full((2, 4), value / 4, np.float32)


def mebibytes(count: int) -> np.ndarray:
    return np.ones((count, MIB // 4), np.float32)


def times(weight: str) -> Program:
    p = Program()
    p.output(y=p.linear(p.input("x", "f32", (TOKENS, 4)), weight))
    return p


def write_tokens(folder, *names: str) -> None:
    (folder / "new").write_text("".join(f"{ROLES[name]} {name}\n" for name in names))
    (folder / "new").replace(folder / "tokens")


@pytest.fixture
def start(start_server, tmp_path):
    """Starts a server, and returns it with Ann's, Bob's and the administrator's clients."""
    write_tokens(tmp_path, *ROLES)
    with ExitStack() as stack:

        def started(**flags):
            server = start_server(token_file=tmp_path / "tokens", **flags)
            clients = [ballast.Client(server.address, token=name, retry_for=0) for name in ROLES]
            return server, *map(stack.enter_context, clients)

        yield started


def test_one_name_under_two_tokens_is_two_weights(start):
    _, ann, bob, admin = start()
    assert ann.upload("w", matrix(1)).private
    bob.upload("w", matrix(2))
    admin.upload("w", matrix(3), private=True)
    program = times("w")
    for _ in range(2):
        for client, value in ((ann, 1), (bob, 2), (admin, 3)):
            assert client.linear(X, "w").tolist() == [[value] * 2]
            assert client.run(program, {"x": X})["y"].tolist() == [[value] * 2]
            assert client.read("w") == matrix(value).tobytes()
    ann.upload("w", matrix(5))
    assert bob.delete(prefix="") == 1
    assert ann.run(program, {"x": X})["y"].tolist() == [[5, 5]]
    with fails("NOT_FOUND", reason="weight_not_found"):
        bob.run(program, {"x": X})


def test_to_other_tokens_it_does_not_exist(start, connect, tmp_path):
    server, ann, bob, admin = start(store_dir=tmp_path / "store")
    secret = ann.upload("secret", matrix(1), reuse=True)
    ann.upload("gone", matrix(2))
    channel = connect(server)
    weights = weights_pb2_grpc.WeightServiceStub(channel)
    compute = compute_pb2_grpc.ComputeServiceStub(channel)
    gone = weights_pb2.DeleteWeightsRequest(selector={"names": ["gone"]}, remember=True)
    weights.DeleteWeights(gone, metadata=bearer("ann"))
    created = compute_pb2.CreateProgramRequest()
    created.program.ParseFromString(times("secret").serialize())
    stored = compute.CreateProgram(created, metadata=bearer("ann")).program_id
    workspace = compute_pb2.CreateWorkspaceRequest(program_id=stored)
    compute.CreateWorkspace(workspace, metadata=bearer("ann"))
    header = {"name": "copy", "sha256": secret.sha256, "reuse": True}
    reuse = weights_pb2.UploadWeightRequest(header=header | {"type": {"dtype": 1, "shape": [2, 4]}})
    weights.UploadWeight(iter([reuse]), metadata=bearer("ann"))

    for name, client in (("bob", bob), ("admin", admin)):
        listing = weights_pb2.ListWeightsRequest(with_deleted=True)
        assert weights.ListWeights(listing, metadata=bearer(name)).ByteSize() == 0
        for call in (client.weight, client.read, client.delete):
            with fails("NOT_FOUND", "there is no weight"):
                call("secret")
        with fails("NOT_FOUND"):
            client.linear(X, "secret")
        with pytest.raises(grpc.RpcError, match="is not stored"):
            compute.CreateWorkspace(workspace, metadata=bearer(name))
        with pytest.raises(grpc.RpcError, match="has SHA-256"):
            weights.UploadWeight(iter([reuse]), metadata=bearer(name))
        assert client.delete(prefix="") == 0
    assert [weight.name for weight in ann.weights()] == ["copy", "secret"]
    assert not any((tmp_path / "store/v1/weights").iterdir())
    assert b"secret" not in (tmp_path / "store/v1/journal").read_bytes()


def test_shared_weights_are_out_of_a_compute_tokens_reach(start):
    _, ann, bob, admin = start()
    ann.upload("m/late", matrix(1))
    admin.upload("m/w", matrix(2))
    for call in (lambda: ann.upload("m/w", matrix(1)), lambda: ann.delete("m/late", "m/w")):
        with fails("PERMISSION_DENIED", "manage"):
            call()
    admin.upload("m/late", matrix(3))
    assert [(w.name, w.private) for w in ann.weights()] == [("m/late", True), ("m/w", False)]
    assert [client.linear(X, "m/late")[0, 0] for client in (ann, bob)] == [1, 3]
    assert ann.delete(prefix="m/") == 1
    with fails("PERMISSION_DENIED", "manage"):
        ann.delete(prefix="m/")
    assert ann.linear(X, "m/late")[0, 0] == 3


def test_adapter_is_loaded_privately_whole_or_not_at_all(start, tmp_path):
    _, ann, bob, _ = start(max_private_weights=2)
    _gguf.write(tmp_path / "m.gguf", {"a": matrix(1), "b": matrix(2)}, {"general.type": "adapter"})
    assert all(weight.private for weight in ann.load(tmp_path / "m.gguf", private=True))
    bob.upload("c", matrix(3))
    with fails("RESOURCE_EXHAUSTED", "--max_private_weights"):
        bob.load(tmp_path / "m.gguf", private=True)
    assert [weight.name for weight in bob.weights()] == ["c"]
    (tmp_path / "m.gguf").unlink()
    assert ann.linear(X, "b").tolist() == [[2, 2]]


def test_compute_token_can_load_nothing_but_an_adapter(start, tmp_path):
    _, ann, _, admin = start()
    _gguf.write(tmp_path / "m.gguf", {"a": matrix(1)}, {})
    (tmp_path / "adapter_config.json").write_text("{}")
    write_safetensors(tmp_path / "model.safetensors", {"base": matrix(2)})
    write_safetensors(tmp_path / "adapter_model.safetensors", {"lora": matrix(3)})
    for name in ("m.gguf", "model.safetensors", "", "absent.gguf"):
        with fails("PERMISSION_DENIED", "LoRA adapter"):
            ann.load(tmp_path / name, private=True)
    ann.load(tmp_path / "adapter_model.safetensors", private=True)
    admin.load(tmp_path / "m.gguf", private=True)
    assert [weight.name for weight in ann.weights()] == ["lora"]


def test_published_model_uses_only_shared_weights(start):
    triton = pytest.importorskip("tritonclient.grpc")
    server, ann, _, admin = start()
    ann.upload("w", matrix(1))
    admin.upload("own", matrix(2), private=True)
    with fails("NOT_FOUND", "own"):
        admin.publish("model", times("own"))
    admin.upload("w", matrix(3))
    admin.publish("model", times("w"))
    x = triton.InferInput("x", X.shape, "FP32")
    x.set_data_from_numpy(X)
    with triton.InferenceServerClient(server.address) as stock:
        for model, value in (("model", 3), ("w", 1)):
            assert stock.infer(model, [x], headers=dict(bearer("ann"))).as_numpy("y")[0, 0] == value
        assert not stock.is_model_ready("own", headers=dict(bearer("ann")))


def test_a_full_space_refuses_more_and_can_still_be_replaced(start):
    _, ann, bob, admin = start(max_private_bytes="2MiB", max_private_weights=3)
    ann.upload("a", mebibytes(2))
    ann.upload("a", mebibytes(2) * 2)
    with fails("RESOURCE_EXHAUSTED", "--max_private_bytes", reason="over_budget"):
        ann.upload("b", matrix(1))
    for name in "abcc":
        bob.upload(name, matrix(1))
    with fails("RESOURCE_EXHAUSTED", "--max_private_weights"):
        bob.upload("d", matrix(1))
    ann.delete("a")
    ann.upload("b", mebibytes(2))
    admin.upload("large", mebibytes(3), private=True)


def test_tokens_leave_room_for_each_other_and_for_a_model_in_use(start, tmp_path):
    _, ann, bob, admin = start(memory_budget="32MiB")
    with fails("RESOURCE_EXHAUSTED", "--private_share"):
        ann.upload("a", mebibytes(7))
    ann.upload("a", mebibytes(6))
    bob.upload("b", mebibytes(1))
    ann.delete("a")

    _gguf.write(tmp_path / "m.gguf", {"model": mebibytes(26)}, {})
    admin.load(tmp_path / "m.gguf")
    bob.linear(mebibytes(1), "model")
    with fails("RESOURCE_EXHAUSTED", "in use"):
        ann.upload("a", mebibytes(4))
    assert bob.weight("model").resident


def test_replacing_fails_no_call_and_gives_no_torn_answer(start):
    _, ann, bob, _ = start()
    bob.upload("w", matrix(-1))
    ann.upload("w", matrix(0))
    with ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(lambda: [ann.upload("w", matrix(i)) for i in range(100)])
        seen = [0.0]
        while not replacing.done():
            assert bob.linear(X, "w").tolist() == [[-1, -1]]
            [[first, second]] = ann.linear(X, "w").tolist()
            assert first == second >= seen[-1]
            seen.append(first)
        replacing.result()
    assert ann.linear(X, "w").tolist() == [[99, 99]]


def test_they_outlast_a_faulty_token_file_but_not_their_token(start, tmp_path):
    server, ann, bob, admin = start(reload_interval="50ms")
    ann.upload("w", mebibytes(1))
    bob.upload("w", matrix(2))
    (tmp_path / "tokens").write_text("a typo\n")
    eventually(lambda: any("refusing every client" in line for line in server.log))
    write_tokens(tmp_path, "admin", "bob")

    def is_freed() -> bool:
        try:
            return admin.info().devices[0].weight_bytes < MIB
        except ballast.Error:
            return False

    eventually(is_freed)
    assert bob.read("w") == matrix(2).tobytes()


def test_without_tokens_all_clients_have_one_space(start_server):
    address = start_server().address
    with ballast.Client(address) as one, ballast.Client(address) as other:
        one.upload("own", matrix(1), private=True)
        assert not one.upload("shared", matrix(2)).private
        assert other.linear(X, "own").tolist() == [[1, 1]]
        for name, private in (("own", False), ("shared", True)):
            with fails("ALREADY_EXISTS", name, reason="name_taken"):
                other.upload(name, matrix(3), private=private)
        assert other.delete(prefix="") == 2
