"""No client, live or dead, takes the streams or the memory from the others."""

import itertools

import grpc
import numpy as np
import pytest

import ballast
import stock
from ballast.v1 import compute_pb2 as compute
from ballast.v1.compute_pb2_grpc import ComputeServiceStub
from checks import eventually, fails
from stock import MIB_ROWS, Stream, ends, gauge_is, half_sent, linear

MIB = 1 << 20


def create(channel: grpc.Channel, **call) -> str:
    request = compute.CreateWorkspaceRequest()
    return ComputeServiceStub(channel).CreateWorkspace(request, **call).workspace.id


def exists(channel: grpc.Channel, workspace: str, **call) -> bool:
    try:
        ComputeServiceStub(channel).GetWorkspace(compute.GetWorkspaceRequest(id=workspace), **call)
    except grpc.RpcError as error:
        assert error.code() is grpc.StatusCode.NOT_FOUND
        return False
    return True


def listed(channel: grpc.Channel) -> dict[str, compute.ListedWorkspace]:
    response = ComputeServiceStub(channel).ListWorkspaces(compute.ListWorkspacesRequest())
    return {workspace.id: workspace for workspace in response.workspaces}


def fill(channel: grpc.Channel, workspace: str, **call) -> int:
    """Keeps tensors of 1 MiB until it is refused, and returns how many."""
    stream = Stream(channel, **call)
    for count in itertools.count():
        request = linear(MIB_ROWS, workspace=workspace)
        request.header.keep = f"t{count}"
        stream.send(request)
        if error := stream.reply()[0].error.message:
            assert "no room" in error
            return count
    raise AssertionError


def test_idle_streams_make_way(serve, connect):
    server, channel = serve(max_streams=32, client_share="100%")
    oldest, *others = (Stream(channel).works() for _ in range(32))
    Stream(connect(server)).works()
    with ends("UNAVAILABLE", "idle", "not run"):
        oldest.reply()
    for stream in others:
        stream.works()


def test_a_clients_busy_streams_leave_some_for_others(serve, connect):
    server, channel = serve(max_streams=32)
    _busy = [half_sent(channel, MIB_ROWS) for _ in range(24)]
    gauge_is(server, "inflight_bytes", 24 * MIB)
    with ends("RESOURCE_EXHAUSTED", "--client_share of --max_streams"):
        Stream(channel).works()
    Stream(connect(server)).works()


def test_call_without_a_token_ends_no_idle_stream(start_server, connect, tmp_path):
    (tmp_path / "tokens").write_text("manage t")
    channel = connect(start_server(max_streams=1, token_file=tmp_path / "tokens"))
    stock.upload_ones(channel, metadata=stock.bearer("t"))
    stream = Stream(channel, metadata=stock.bearer("t")).works()
    with ends("UNAUTHENTICATED"):
        Stream(channel).works()
    stream.works()


def test_live_client_leaves_room_on_the_device(serve, connect):
    server, hog = serve(memory_budget="64MiB")
    assert fill(hog, create(hog)) == 52  # Seven eighths of what scratch and the weight leave.
    assert fill(hog, create(hog)) == 0
    with ballast.Client(server.address) as other:
        other.upload("w", np.ones((1024, 1024), np.float32))
        assert other.linear(np.ones(1024, np.float32), "w").tolist() == [1024] * 1024
    third = connect(server)
    assert fill(third, create(third)) == 2


@pytest.mark.parametrize("end", ["deleted", "disconnected"])
def test_workspaces_leave_room_for_the_weights_that_others_use(serve, tmp_path, end):
    server, hog = serve(memory_budget="64MiB", store_dir=tmp_path / "store")
    x = np.ones(1024, np.float32)
    with ballast.Client(server.address) as other:
        other.upload("w", np.ones((10240, 1024), np.float32))
        other.linear(x, "w")
        other.evict("w")
        assert fill(hog, create(hog)) == 17  # Seven eighths of the 20 MiB that are left.
        assert other.linear(x, "w").tolist() == [1024] * 10240
        if end == "deleted":
            other.delete("w")
            assert fill(hog, create(hog)) > 20
    if end == "disconnected":
        eventually(lambda: fill(hog, create(hog)) > 0)


def test_lone_client_leaves_room_beside_its_own_weights(start_server, tmp_path):
    server = start_server(memory_budget="64MiB", store_dir=tmp_path / "store")
    with ballast.Client(server.address) as hog, ballast.Client(server.address) as other:
        hog.upload("w", np.ones((262144, 32), np.float32))  # 32 MiB, and 1 MiB for each result.
        x, workspace = np.ones(32, np.float32), hog.workspace()
        for count in range(24):
            workspace.linear(x, "w", keep=f"t{count}")
        with fails("RESOURCE_EXHAUSTED", "--client_share"):
            workspace.linear(x, "w", keep="more")
        other.workspace().linear(x, "w", keep="mine")


@pytest.mark.parametrize(("share", "mebibytes"), [("25%", 14), ("100%", 59)])
def test_share_that_is_set_binds_a_lone_client(serve, share, mebibytes):
    _, hog = serve(memory_budget="64MiB", client_share=share)
    assert fill(hog, create(hog)) == mebibytes


def test_a_clients_tensors_in_flight_leave_room_but_one_request_may_take_all(serve, connect):
    server, hog = serve(max_inflight_bytes="32MiB")
    busy = [half_sent(hog, 8 * MIB_ROWS) for _ in range(3)]
    gauge_is(server, "inflight_bytes", 24 * MIB)
    refused = Stream(hog)
    refused.send(linear(MIB_ROWS))
    assert "--client_share" in refused.error("RESOURCE_EXHAUSTED").message
    Stream(connect(server)).works()
    for stream in busy:
        stream.call.cancel()
    gauge_is(server, "inflight_bytes", 0)
    _whole = half_sent(hog, 32 * MIB_ROWS)
    gauge_is(server, "inflight_bytes", 32 * MIB)


def test_evicted_weight_returns_in_the_place_of_a_dead_clients_workspace(serve, connect, tmp_path):
    server, operator = serve(memory_budget="64MiB", store_dir=tmp_path)
    with ballast.Client(server.address) as other:
        other.upload("w", np.ones((8192, 1024), np.float32))
        dead = connect(server)
        fill(dead, workspace := create(dead))
        assert not other.weights("w")[0].resident
        dead.close()
        eventually(lambda: listed(operator)[workspace].abandoned)
        assert other.linear(np.ones(1024, np.float32), "w").tolist() == [1024] * 8192


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "unix:{}/socket"])
def test_dead_clients_workspace_goes_when_its_room_is_needed(serve, connect, tmp_path, listen):
    server, other = serve(memory_budget="64MiB", listen=listen.format(tmp_path))
    dead = connect(server)
    workspace = create(dead)
    filled = fill(dead, workspace)
    assert not listed(other)[workspace].abandoned
    dead.close()
    eventually(lambda: listed(other)[workspace].abandoned)
    Stream(other).works()
    assert listed(other)[workspace].resident_bytes == filled * MIB
    assert fill(other, create(other)) == filled
    assert not exists(other, workspace)


def test_workspace_stays_with_a_client_that_reconnects_or_inherits_it(serve, connect):
    server, other = serve(memory_budget="64MiB", max_workspaces=4, client_share="100%")
    named = {"metadata": [("ballast-client-id", "a-random-string")]}
    first, giver, heir = connect(server), connect(server), connect(server)
    own, given, left = create(first, **named), create(giver), create(giver)
    assert exists(heir, given)
    first.close()
    giver.close()
    eventually(lambda: listed(other)[own].abandoned and listed(other)[left].abandoned)
    Stream(again := connect(server), **named).works()
    assert [id for id, found in listed(other).items() if found.abandoned] == [left]

    create(other), create(other)
    with ends("RESOURCE_EXHAUSTED", "--max_workspaces"):
        create(other)
    assert exists(again, own) and exists(heir, given) and not exists(other, left)


def test_a_client_gets_its_share_of_the_workspaces_and_an_operator_closes_them(serve, connect):
    server, operator = serve(max_workspaces=8)
    hog = connect(server)
    ids = sorted(create(hog) for _ in range(6))
    with ends("RESOURCE_EXHAUSTED", "--client_share of --max_workspaces"):
        create(hog)

    stub = ComputeServiceStub(operator)
    page = stub.ListWorkspaces(compute.ListWorkspacesRequest(page_size=4))
    rest = stub.ListWorkspaces(compute.ListWorkspacesRequest(page_token=page.next_page_token))
    assert [found.id for found in (*page.workspaces, *rest.workspaces)] == ids
    assert page.workspaces[0].client.startswith("127.0.0.1:") and not rest.next_page_token
    stub.DeleteWorkspace(compute.DeleteWorkspaceRequest(id=ids[0]))
    assert not exists(hog, ids[0])
    create(hog)
