"""Replicas that hold different versions of a weight never answer in turn."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import ballast
from checks import eventually, fails

ONE = np.float32([1])
OLD, NEW = np.float32([[2]]), np.float32([[3]])

PROGRAM = ballast.Program()
PROGRAM.output(y=PROGRAM.linear(PROGRAM.input("x", "f32", (1,)), "w"))


def in_workspace(client) -> float:
    with client.workspace(PROGRAM) as workspace:
        return workspace.run(PROGRAM, {"x": ONE})["y"].item()


# Each gives the one value of the weight "w", or something that stands for it.
USES = {
    "linear": lambda client: client.linear(ONE, "w").item(),
    "elementwise": lambda client: client.elementwise("mul", ONE, "w").item(),
    "gather": lambda client: client.gather(np.int32([0]), "w").item(),
    "program": lambda client: client.run(PROGRAM, {"x": ONE})["y"].item(),
    "workspace": in_workspace,
    "read": lambda client: np.frombuffer(client.read("w"), np.float32).item(),
    "dequantize": lambda client: client.dequantize("w").item(),
    "weight": lambda client: client.weight("w").version,
    "weights": lambda client: client.weights()[0].version,
}


@pytest.fixture
def servers(start_server, tmp_path):
    return [start_server(store_dir=tmp_path / name) for name in "ab"]


def connect(*servers, retry_for: float = 0) -> ballast.Client:
    return ballast.Client([server.address for server in servers], retry_for=retry_for)


@pytest.fixture
def fleet(servers):
    """A client that has used "w" on both replicas in every way."""
    with connect(*servers) as client:
        client.upload("w", OLD)
        for use in USES.values():
            assert use(client) == use(client) == use(client) == use(client)
        yield client


def return_to_service(server, client) -> None:
    def is_reached() -> bool:
        return server.address in {client.info().address for _ in range(2)}

    server.start()
    eventually(is_reached)


def assert_refused(client, replica) -> None:
    """Until the outdated `replica` has had its turn, the other may answer with the new weight."""
    with suppress(ballast.Error):
        assert USES["linear"](client) == USES["linear"](client) == 3
    for use in 2 * [*USES.values()]:
        with fails("FAILED_PRECONDITION", replica.address, "'w'", reason="replicas_disagree"):
            use(client)


def test_replica_that_missed_a_replacement_is_named_until_it_has_it(servers, fleet):
    servers[1].stop(signal.SIGKILL)
    with connect(*servers) as writer:
        with fails("UNAVAILABLE", "1 of 2"):
            writer.upload("w", NEW)
        assert USES["linear"](writer) == 3
        return_to_service(servers[1], writer)
        assert_refused(writer, servers[1])
        with connect(*servers) as newcomer:
            assert_refused(newcomer, servers[1])
        eventually(lambda: len({fleet.info().address for _ in range(2)}) == 2)
        assert_refused(fleet, servers[1])
        writer.upload("w", NEW)
    assert [USES[use](fleet) for use in 2 * ["linear", "program", "read"]] == [3] * 6


def test_outdated_replica_does_not_answer_for_one_that_is_down(servers, fleet):
    servers[1].stop(signal.SIGKILL)
    with fails("UNAVAILABLE", "1 of 2"):
        fleet.upload("w", NEW)
    servers[0].stop(signal.SIGKILL)
    servers[1].start()

    def is_refused() -> bool:
        with pytest.raises(ballast.Error) as caught:
            fleet.linear(ONE, "w")
        return caught.value.reason == "replicas_disagree"

    eventually(is_refused)


def test_replica_that_missed_a_delete_is_named_until_it_is_repeated(servers, fleet):
    servers[1].stop(signal.SIGKILL)
    with fails("UNAVAILABLE", "1 of 2"):
        fleet.delete("w")
    return_to_service(servers[1], fleet)
    assert_refused(fleet, servers[1])
    with connect(*servers) as newcomer:
        assert_refused(newcomer, servers[1])
    assert fleet.delete("w") == 1
    assert fleet.weights() == []
    with fails("NOT_FOUND", reason="weight_not_found"):
        fleet.linear(ONE, "w")
    with fails("NOT_FOUND", reason="weight_not_found"):
        fleet.delete("w")


@pytest.mark.parametrize("use", ["linear", "gather", "program", "workspace", "read"])
@pytest.mark.parametrize("changed", [NEW, np.float32([[3, 3]])], ids=["values", "shape"])
def test_replica_that_changes_later_never_answers(servers, fleet, use, changed):
    with connect(servers[0]) as direct:
        direct.upload("w", changed)
    with fails("FAILED_PRECONDITION", servers[0].address, reason="replicas_disagree"):
        assert USES[use](fleet) == 2  # The other one may have its turn first.
        USES[use](fleet)
    assert_refused(fleet, servers[0])


def test_other_weights_go_on_answering(servers, fleet):
    fleet.upload("w2", OLD)
    with connect(servers[0]) as direct:
        direct.upload("w", NEW)
    assert [fleet.linear(ONE, "w2") for _ in range(4)] == [2] * 4


def test_refused_step_is_taken_back(servers, fleet):
    p = ballast.Program()
    x = p.linear(p.input("x", "f32", (ballast.TOKENS, 1)), "w") * p.input("ones", "f32", (8,))
    heads = x.reshape(-1, 1, 8)
    p.output(y=p.attention(heads, heads, heads, causal=True, cache="kv"))
    inputs = {"x": ONE[None], "ones": np.ones(8, np.float32)}
    with fleet.workspace() as workspace:
        workspace.run(p, inputs)
        workspace.truncate(0)
        home = next(server for server in servers if server.address == fleet.last_reply.address)
        with connect(home) as direct:
            direct.upload("w", NEW)
        with fails("FAILED_PRECONDITION", home.address, reason="replicas_disagree"):
            workspace.run(p, inputs)
        fleet.upload("w", NEW)
        assert workspace.run(p, inputs)["y"].tolist() == [[[3] * 8]]
        assert workspace.length == workspace.info().length == 1


def test_replacement_on_its_way_round_fails_no_call_and_never_goes_back(servers, fleet):
    done = threading.Event()

    def watch(client) -> list[float]:
        seen = [2.0]
        while not (done.is_set() and seen[-1] == 22):
            seen.append(USES["linear"](client))
        return seen

    with connect(*servers, retry_for=30) as reader, ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch, reader) for _ in range(3)]
        for value in range(3, 23):
            fleet.upload("w", np.float32([[value]]))
        done.set()
        assert all(seen == sorted(seen) for seen in (watcher.result() for watcher in watchers))


def test_weight_on_one_replica_is_always_listed_and_used(servers, fleet):
    with connect(servers[0]) as direct:
        direct.upload("v", NEW)
    for _ in range(4):
        assert [weight.name for weight in fleet.weights()] == ["v", "w"]
        assert fleet.linear(ONE, "v") == fleet.dequantize("v") == 3
    assert fleet.delete("v", "w") == 2
    assert fleet.weights() == []


@pytest.mark.parametrize("count", [1, 2])
def test_steady_call_is_one_request(servers, fleet, count):
    def requests() -> float:
        return sum(server.metrics().total("ballast_requests_total") for server in servers)

    with connect(*servers[:count]) as client:
        uses = [USES[name] for name in ("linear", "elementwise", "gather", "program")]
        for use in uses:
            assert [use(client) for _ in range(4)] == [2] * 4
        before = requests()
        for use in uses:
            assert [use(client) for _ in range(5)] == [2] * 5
        eventually(lambda: requests() >= before + 20)
        assert requests() == before + 20
