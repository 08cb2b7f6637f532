"""A short program that keeps coming back is replayed whole, with its copies."""

import numpy as np
import pytest

import ballast
from checks import EXACT, assert_within, fails, normal

RUNS = 14


@pytest.mark.parametrize("rows", [0, 1, 3, 500, 513])
def test_every_run_has_its_own_answer_and_its_time(server, client, device, rng, rows):
    w = normal(rng, 61, 64)
    client.upload("w", w)
    before = server.metrics().total("ballast_graph_replays_total")
    for _ in range(RUNS):
        x = normal(rng, rows, 64)
        assert_within(client.linear(x, "w"), x.astype(np.float64) @ w.T, EXACT)
        assert not rows or 0 < client.last_reply.compute_seconds < 10
    replayed = server.metrics().total("ballast_graph_replays_total") > before
    assert not rows or replayed == device.startswith("cuda")


def test_bad_index_fails_only_its_own_run(client, rng):
    table = normal(rng, 5, 32)
    client.upload("table", table)
    for run in range(RUNS):
        assert np.array_equal(client.gather(np.int32([run % 5]), "table"), table[[run % 5]])
        with fails("INVALID_ARGUMENT"):
            client.gather(np.int32([5]), "table")


def test_kept_tensors_and_constants_are_not_taken_from_an_earlier_run(client, rng):
    p = ballast.Program()
    p.output(y=p.input("x", "f32", (8,)) + np.arange(8, dtype=np.float32))
    with client.workspace() as workspace:
        for run in range(2 * RUNS):
            x = normal(rng, 8)
            given = workspace.keep("x", x) if run % 3 == 2 else x
            assert np.array_equal(workspace.run(p, {"x": given})["y"], x + np.float32(range(8)))
            assert client.elementwise("neg", x[:1]) == -x[:1]
