"""A client across `fork` and `spawn`."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap

import grpc
import numpy as np
import pytest

import ballast
from checks import fails

RECONNECTS = tuple(map(int, grpc.__version__.split(".")[:2])) >= (1, 81)

# Forks are tried in a process of their own, in which a crash or a hang is a plain failure.
PARENT = """
import gc, os, signal, sys, threading
import ballast, numpy as np

def reason_of(call):
    try:
        call()
    except ballast.Error as error:
        return error.reason

def work():
    while {busy} and not done.is_set():
        assert client.elementwise("neg", one) == -1 and client.weights() == []

one, done = np.float32([1]), threading.Event()
client = ballast.Client(sys.argv[1], timeout=30, retry_for=0)
workspace = client.workspace()
kept = workspace.keep("x", one)
threading.excepthook = lambda _: os._exit(3)
(worker := threading.Thread(target=work, daemon=True)).start()
{before}
for _ in range(3):
    if os.fork() == 0:
        signal.alarm(30)
{child}
        sys.exit()
    assert os.wait()[1] == 0
    assert workspace.read(kept) == 1
done.set()
worker.join()
{after}
"""


def fork(server, child: str, *, busy=False, before="", after="", **environment: str) -> None:
    child = textwrap.indent(textwrap.dedent(child), " " * 8)
    program = PARENT.format(child=child, busy=busy, before=before, after=after)
    result = subprocess.run(
        [sys.executable, "-c", program, server.address],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "child",
    ["pass", "workspace.close(); client.close()", "del workspace, client; gc.collect()"],
    ids=["exits", "closes", "drops"],
)
def test_child_leaves_the_parents_streams_and_workspaces_alone(client, server, child):
    fork(server, child, busy=True)


@pytest.mark.skipif(not RECONNECTS, reason="this grpcio cannot connect in a forked child")
def test_child_reconnects_but_has_no_workspace(client, server):
    child = """
        assert reason_of(lambda: workspace.read(kept)) == "forked"
        assert client.elementwise("neg", one) == -1
        assert client.workspace().keep("x", one).shape == (1,)
        assert ballast.Client(sys.argv[1]).weights() == []
    """
    fork(server, child)


def test_child_of_a_parent_in_mid_call_is_told_at_once(client, server):
    before = """
program = ballast.Program()
program.output(y=-program.input("x", "f32", (1,)))
client.register(program)
steps = ballast.run_steps(program, [client.workspace()], {"x": one}, loop=ballast.Loop(4))
assert next(steps).outputs["y"] == -1
"""
    child = """
        assert reason_of(client.weights) == "forked"
        assert reason_of(lambda: next(steps)) == "forked"
    """
    fork(server, child, before=before, after="assert len(list(steps)) == 3")


def test_child_that_cannot_connect_is_told_at_once(client, server):
    child = """
        assert reason_of(lambda: client.elementwise("neg", one)) == "forked"
        assert reason_of(client.weights) == "forked"
        assert reason_of(lambda: ballast.Client(sys.argv[1])) == "forked"
    """
    fork(server, child, **{"GRPC_ENABLE_FORK_SUPPORT": "0"} if RECONNECTS else {})


def test_client_can_be_sent_to_a_spawned_process(client):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(client.elementwise, ("neg", np.float32([2]))) == -2


def test_pickled_client_keeps_its_token_and_shares_nothing(start_server, tmp_path):
    (tokens := tmp_path / "tokens").write_text("manage a-token-that-is-long-enough\n")
    server = start_server(token_file=tokens)
    with ballast.Client(server.address, token="a-token-that-is-long-enough") as client:
        workspace = client.workspace()
        with pickle.loads(pickle.dumps(client)) as copy:
            assert copy.weights() == []
        with fails("CANCELLED", "closed"):
            copy.weights()
        assert workspace.info().length == 0
