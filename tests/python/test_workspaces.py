"""Kept tensors and KV caches."""

import time

import numpy as np
import pytest

import ballast
from checks import EXACT, assert_within, fails, normal
from reference import f64


def running_mean(workspace, *values: float, **options) -> list[float]:
    """Appends `values` to a cache that is attended to evenly."""
    v = np.repeat(np.float32(values), 8).reshape(-1, 1, 8)
    o = workspace.attention(0 * v, 0 * v, v, causal=True, cache="c", cache_dtype="f32", **options)
    return pytest.approx(o[:, 0, 0].tolist())


def test_kept_tensors_feed_later_calls(client, device, rng):
    x, w = normal(rng, 3, 16), normal(rng, 16, 16)
    client.upload("w", w)
    p = ballast.Program()
    h = p.input("h", "f32", (ballast.TOKENS, 16))
    p.output(stays=h * 2, returns=-h)
    with client.workspace() as workspace:
        kept = workspace.linear(workspace.keep("x", x), "w", keep="h")
        assert kept == ballast.Kept("h", "f32", (3, 16))
        want = f64(x) @ w.T
        outputs = workspace.run(p, {"h": kept}, keep={"stays": "h"})
        assert_within(outputs["returns"], -want, EXACT)
        assert_within(workspace.read(outputs["stays"]), 2 * want, EXACT)
        assert_within(workspace.slice(kept, 0, 4), 2 * want[:, :4], EXACT)
        np.testing.assert_array_equal(workspace.read("x"), x)

        workspace.drop(kept)
        info = workspace.info()
        assert (info.device, info.tensors) == (device, {"x": ballast.TensorType("f32", (3, 16))})
        for missing in (kept, "h"):
            with fails("NOT_FOUND", "h", reason="tensor_not_found"):
                workspace.read(missing)


def test_truncating_forgets_the_last_tokens(client):
    with client.workspace() as workspace:
        assert running_mean(workspace, 2, 4, 60) == [2, 3, 22]
        workspace.truncate(2)
        assert running_mean(workspace, 6) == [4]
        with pytest.raises(ballast.Error, match="9"):
            workspace.truncate(9)
        assert workspace.length == 3


def test_failed_step_changes_nothing(client, rng):
    with client.workspace() as workspace:
        running_mean(workspace, 2, 4)
        with fails("FAILED_PRECONDITION", 1, 2, reason="wrong_position"):
            running_mean(workspace, 100, position=1)
        with pytest.raises(ballast.Error):
            workspace.attention(*[normal(rng, 1, 2, 4)] * 3, cache="c", cache_dtype="f32")
        assert running_mean(workspace, 6) == [4]


def test_memory_grows_with_use_and_returns_on_close(client):
    def used() -> int:
        return client.info().devices[0].workspace_bytes

    baseline = used()
    with client.workspace() as workspace:
        workspace.keep("x", np.ones(1 << 20, np.float32))
        assert used() >= baseline + (4 << 20)
    assert used() == baseline
    with pytest.raises(ballast.WorkspaceLostError):
        workspace.read("x")
    workspace.close()


def test_idle_workspace_expires(client):
    workspace = client.workspace(idle_timeout=0.05)
    time.sleep(0.3)
    with pytest.raises(ballast.WorkspaceLostError):
        running_mean(workspace, 1)


def test_keeping_needs_a_workspace(client):
    with fails("INVALID_ARGUMENT", "workspace"):
        client.elementwise("neg", np.float32([1]), keep="y")
