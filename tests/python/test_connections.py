"""What a client holds on a server, and the way that it gets there."""

import gc
import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import ballast
from ballast._streams import MOST_IDLE_STREAMS
from checks import eventually, fails, run_command

ONE = np.float32([1])


def workspace_count(client) -> int:
    return client.info().devices[0].workspaces


def test_closing_a_client_closes_its_workspaces_and_no_others(start_server):
    address = start_server().address
    with ballast.Client(address) as other:
        theirs = other.workspace()
        with ballast.Client(address) as client:
            ours = [client.workspace() for _ in range(3)]
            other.close_workspace(ours[0].id)
            assert workspace_count(other) == 3
        assert workspace_count(other) == 1
        assert theirs.info().length == 0
        ours[1].close()


def test_exit_closes_workspaces(start_server):
    address = start_server().address
    program = f"import ballast; workspace = ballast.Client({address!r}).workspace()"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    with ballast.Client(address) as client:
        assert workspace_count(client) == 0


def test_collected_workspace_is_let_go(start_server):
    with ballast.Client(start_server(max_workspaces=2).address, timeout=2) as client:
        held = client.workspace()
        for _ in range(5):
            client.workspace().keep("x", ONE)
            gc.collect()
        eventually(lambda: workspace_count(client) == 1)
        assert held.info().length == 0


def test_operator_lists_and_closes_workspaces_on_every_replica(start_server, monkeypatch, capsys):
    addresses = [start_server().address for _ in range(2)]
    monkeypatch.setenv("BALLAST_SERVER", ",".join(addresses))
    with ballast.Client(addresses) as client:
        first, second = client.workspace(), client.workspace()
        first.keep("x", ONE)
        listed = {workspace.id: workspace for workspace in client.workspaces()}
        assert {listed[w.id].address for w in (first, second)} == set(addresses)
        assert listed[first.id].resident_bytes > 0 and not listed[first.id].abandoned

        assert not run_command("workspaces")
        assert first.id in capsys.readouterr().out
        assert not run_command("workspaces", "--close", first.id, "--json")
        assert json.loads(capsys.readouterr().out) == {"count": 1}
        assert [workspace.id for workspace in client.workspaces()] == [second.id]
        with fails("NOT_FOUND", reason="workspace_lost"):
            first.info()
        assert "no workspace" in run_command("workspaces", "--close", first.id)


def test_burst_of_calls_leaves_few_streams_open(start_server):
    server = start_server()
    with ballast.Client(server.address) as client, ExitStack() as calls:
        program = ballast.Program()
        program.output(y=-program.input("x", "f32", (1,)))
        client.register(program)
        # A loop holds its stream until it is read to its end, so all these are in use at once.
        for _ in range(MOST_IDLE_STREAMS + 8):
            steps = ballast.run_steps(
                program, [client.workspace()], {"x": ONE}, loop=ballast.Loop(3)
            )
            assert next(steps).outputs["y"] == -1
            calls.callback(list, steps)
        assert server.metrics().total("ballast_streams") == MOST_IDLE_STREAMS + 8
        calls.close()
        eventually(lambda: server.metrics().total("ballast_streams") == MOST_IDLE_STREAMS)


def test_streams_that_make_way_for_others_are_reopened_unnoticed(start_server):
    address = start_server(max_streams=2).address
    with ExitStack() as stack:
        clients = [stack.enter_context(ballast.Client(address, retry_for=0)) for _ in range(4)]
        workspaces = [client.workspace() for client in clients]
        counters = [workspace.keep("n", 0 * ONE) for workspace in workspaces]
        for _ in range(25):
            for workspace, n in zip(workspaces, counters, strict=True):
                workspace.elementwise("add", n, 1, keep="n")  # Which is never run twice.
        assert [workspace.read("n") for workspace in workspaces] == [25] * 4


@pytest.fixture
def proxy(monkeypatch):
    """The first line of each request to a proxy that the environment names. It refuses them all."""
    requests = []

    def serve() -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    requests.append(connection.recv(4096).partition(b"\r")[0])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in ("grpc_proxy", "no_grpc_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=serve, daemon=True).start()
        yield requests
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("scheme", ["dns:///", ""])
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("no_proxy", "localhost"),
        ("no_proxy", "other.test, .LocalHost"),
        ("no_proxy", "localhost:{port}"),
        ("no_proxy", "*"),
        ("no_proxy", "*.localhost"),
        ("NO_PROXY", "localhost"),
        ("no_grpc_proxy", "localhost"),
    ],
)
def test_name_in_no_proxy_is_reached_directly(server, proxy, monkeypatch, scheme, variable, value):
    port = server.address.rpartition(":")[2]
    monkeypatch.setenv(variable, value.format(port=port))
    with ballast.Client(f"{scheme}localhost:{port}", retry_for=0) as client:
        assert client.elementwise("neg", ONE) == -1
    assert proxy == []


def test_other_names_go_to_the_proxy(server, proxy, monkeypatch):
    port = server.address.rpartition(":")[2]
    monkeypatch.setenv("no_proxy", "other.test")
    with ballast.Client(f"dns:///localhost:{port}", retry_for=0) as client, fails("UNAVAILABLE"):
        client.info()
    assert proxy[0].startswith(b"CONNECT")


def test_top_reads_metrics_directly(server, proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost")
    address = server.metrics_address.replace("127.0.0.1", "localhost")
    arguments = "--server", server.address, "--metrics", address, "--interval=0.05"
    assert not run_command("top", *arguments)
    assert proxy == []
