"""What the client does when a server restarts, stalls or loses a reply."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest

import ballast
from ballast.v1 import compute_pb2, compute_pb2_grpc
from checks import eventually, fails
from relay import Relay

ONE = np.float32([1])


def append(workspace, value: float) -> float:
    """The mean of the values appended so far."""
    v = np.full((1, 1, 8), value, np.float32)
    return pytest.approx(
        workspace.attention(0 * v, 0 * v, v, cache="c", cache_dtype="f32")[0, 0, 0]
    )


def losing_the_reply(relay: Relay, server, workspace, call, has_run):
    """Calls `call`, and breaks the connection once the server's view of `workspace` `has_run`."""
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor() as pool:
        look = compute_pb2_grpc.ComputeServiceStub(channel).GetWorkspace
        relay.loses_replies = True
        result = pool.submit(call)
        eventually(
            lambda: has_run(look(compute_pb2.GetWorkspaceRequest(id=workspace.id)).workspace)
        )
        relay.break_connections()
        return result.result()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_calls_ride_out_a_restart_and_workspaces_are_lost(start_server, tmp_path, how):
    server = start_server(store_dir=tmp_path / "store")
    p = ballast.Program()
    p.output(y=p.linear(p.input("x", "f32", (1,)), "w"))
    with ballast.Client(server.address) as client, ThreadPoolExecutor() as pool:
        client.upload("w", np.float32([[3]]))
        client.run(p, {"x": ONE})
        workspace = client.workspace()
        append(workspace, 1)

        server.stop(how)
        calls = [pool.submit(client.run, p, {"x": ONE}), pool.submit(client.read, "w")]
        server.start()
        assert calls[0].result()["y"] == 3
        assert calls[1].result() == np.float32(3).tobytes()
        with pytest.raises(ballast.WorkspaceLostError):
            append(workspace, 2)


def test_step_whose_reply_was_lost_appends_once(server):
    with (
        closing(Relay(server.address)) as relay,
        ballast.Client(relay.address) as client,
        client.workspace() as workspace,
    ):
        append(workspace, 2)
        mean = losing_the_reply(
            relay, server, workspace, lambda: append(workspace, 4), lambda seen: seen.length == 2
        )
        assert mean == 3
        assert append(workspace, 6) == 4


def test_update_in_place_is_not_repeated(server):
    p = ballast.Program()
    x = p.input("x", "f32", (1,))
    p.output(next=x + 1, marker=-x)
    with (
        closing(Relay(server.address)) as relay,
        ballast.Client(relay.address) as client,
        client.workspace() as workspace,
    ):
        inputs = {"x": workspace.keep("x", ONE)}
        client.register(p)
        with fails("ABORTED", "may have replaced", "x"):
            losing_the_reply(
                relay,
                server,
                workspace,
                lambda: workspace.run(p, inputs, keep={"next": "x", "marker": "marker"}),
                lambda seen: len(seen.tensors) == 2,
            )
        assert workspace.read("x") == 2


def test_stalled_server_meets_the_deadline_and_late_replies_go_unused(start_server):
    server = start_server()
    with ballast.Client(server.address, timeout=1) as client, client.workspace() as workspace:
        client.upload("w", ONE)
        append(workspace, 2)
        server.process.send_signal(signal.SIGSTOP)
        calls = [
            lambda: append(workspace, 100),
            lambda: client.elementwise("neg", ONE),
            lambda: client.upload("big", np.ones(1 << 24, np.float32)),
            lambda: client.read("w"),
            client.weights,
        ]
        with ThreadPoolExecutor(len(calls)) as pool:
            errors = [future.exception() for future in [*map(pool.submit, calls)]]
        assert [error.code for error in errors] == [grpc.StatusCode.DEADLINE_EXCEEDED] * len(calls)
        server.process.send_signal(signal.SIGCONT)
        assert client.elementwise("neg", 5 * ONE) == -5
        assert append(workspace, 4) == 3


def test_retired_streams_are_reopened_silently(start_server):
    server = start_server(stream_idle_timeout="50ms")
    with ballast.Client(server.address, retry_for=0) as client, client.workspace() as workspace:
        count = workspace.keep("count", ONE)
        for pause in (0.3, 0.3, 1.2):
            time.sleep(pause)
            workspace.elementwise("add", count, 1, keep="count")
        assert workspace.read(count) == 4


def test_more_threads_than_the_server_has_streams(start_server):
    def work(value: int) -> None:
        assert client.elementwise("neg", value * ONE) == -value
        assert client.linear(value * ONE, "w") == client.reshape(value * ONE, (1,)) == value
        assert client.weight("w").shape == (1, 1)

    with ballast.Client(start_server(max_streams=2).address) as client:
        client.upload("w", np.float32([[1]]))
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(12)))


def test_absent_server_is_named(start_server):
    server = start_server()
    server.stop()
    with ballast.Client(server.address, retry_for=0.1) as client:
        with fails("UNAVAILABLE", server.address):
            client.elementwise("neg", ONE)
        with fails("UNAVAILABLE", server.address):
            client.upload("w", ONE)
