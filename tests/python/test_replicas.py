"""One client over three servers."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
from ballast import _replicas
from checks import eventually, fails

ONE = np.float32([1])


@pytest.fixture
def servers(start_server):
    return [start_server() for _ in range(3)]


@pytest.fixture
def fleet(servers):
    with ballast.Client([server.address for server in servers], retry_for=0.3) as client:
        client.upload("w", np.float32([[2]]))
        yield client


def answering(client, calls: int = 6) -> set[str]:
    """The replicas that answer some calls."""
    addresses = set()
    for _ in range(calls):
        assert client.linear(ONE, "w") == 2
        addresses.add(client.last_reply.address)
    return addresses


def test_weight_changes_reach_all_and_calls_are_spread(fleet, servers):
    assert answering(fleet) == {server.address for server in servers}
    fleet.delete("w")
    for server in servers:
        with ballast.Client(server.address) as client:
            assert client.weights() == []
    with fails("NOT_FOUND", reason="weight_not_found"):
        fleet.linear(ONE, "w")


def test_no_call_is_lost_when_a_replica_is_killed(fleet, servers):
    p = ballast.Program()
    p.output(y=p.linear(p.input("x", "f32", (1,)), "w"))
    answered, done = [], threading.Event()

    def work(value: int) -> None:
        while not done.is_set():
            assert fleet.linear(value * ONE, "w") == fleet.run(p, {"x": [value]})["y"] == 2 * value
            answered.append(fleet.last_reply.address)

    with ThreadPoolExecutor(8) as pool:
        workers = pool.map(work, range(8))
        try:
            eventually(lambda: answered.count(servers[0].address) > 20)
            servers[0].stop(signal.SIGKILL)
            so_far = len(answered)
            eventually(lambda: len(answered) > so_far + 200)
        finally:
            done.set()
        list(workers)


def test_change_that_missed_a_replica_says_which(fleet, servers):
    servers[1].stop(signal.SIGKILL)
    with fails("UNAVAILABLE", "2 of 3", servers[1].address):
        fleet.upload("v", ONE)
    assert fleet.read("v") == ONE.tobytes()


def test_replica_without_a_weight_passes_the_call_on(fleet, servers):
    servers[2].stop()
    servers[2].start()
    assert answering(fleet) == {servers[0].address, servers[1].address}


def test_workspace_stays_on_its_replica(fleet):
    homes = set()
    for value in range(3):
        with fleet.workspace() as workspace:
            kept = workspace.keep("x", value * ONE)
            assert [workspace.linear(kept, "w") for _ in range(3)] == [2 * value] * 3
            homes.add(fleet.last_reply.address)
    assert len(homes) == 3


def test_dns_target_follows_its_records(start_server, monkeypatch):
    first = start_server()
    port = int(first.address.rpartition(":")[2])
    second = start_server(listen=f"127.0.0.2:{port}")
    records = ["127.0.0.1", "127.0.0.2"]

    def resolve(host, *_, **__):
        assert host == "replicas.test"
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, port)) for ip in records]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(_replicas, "_RESOLVE_EVERY_SECONDS", 0)
    with ballast.Client(f"dns:///replicas.test:{port}") as client:
        client.upload("w", np.float32([[2]]))
        assert answering(client) == {first.address, second.address}
        records.remove("127.0.0.1")
        assert answering(client) == {second.address}
        records.append("127.0.0.1")
        assert answering(client) == {first.address, second.address}


def test_retired_stream_is_not_taken_for_a_missing_weight(start_server):
    holder, empty = start_server(stream_idle_timeout="50ms"), start_server()
    with ballast.Client(holder.address) as client:
        client.upload("w", np.float32([[2]]))
    with ballast.Client([holder.address, empty.address]) as fleet:
        for _ in range(4):
            assert fleet.linear(ONE, "w") == 2
            eventually(lambda: holder.metrics().total("ballast_streams") == 0)
