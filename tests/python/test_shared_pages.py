"""Forks, shared prefixes and swapping, as a client sees them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM
from checks import EXACT, assert_within, fails, normal
from tiny_adapters import Lora
from tiny_models import VOCABULARY, Decoder

WIDTH = 64
PAGE = 2 * 64 * WIDTH * 4


@pytest.fixture(scope="module")
def mean() -> ballast.Program:
    """The mean of all the rows so far, from a cache that is attended to evenly."""
    p = ballast.Program()
    v = p.input("v", "f32", (ballast.TOKENS, 1, WIDTH))
    o = p.attention(v * 0, v, v, causal=True, cache="c", cache_dtype="f32")
    p.output(mean=p.pool("last", o))
    return p


def check(workspace, mean, text):
    """Appends the part of `text` that the workspace does not have."""
    got = workspace.run(mean, {"v": text[workspace.length :]})["mean"]
    assert_within(got[0], text.mean(0, np.float64), EXACT)


def test_a_fork_has_the_caches_and_tensors_and_goes_its_own_way(client, mean, rng):
    text = normal(rng, 100, 1, WIDTH)
    with client.workspace() as parent:
        check(parent, mean, text[:90])
        kept, ids = parent.keep("x", text), parent.keep("ids", np.int32([3, 4]))
        before = client.info().devices[0].workspace_bytes
        with parent.fork() as branch:
            assert client.info().devices[0].workspace_bytes == before
            assert (branch.length, branch.info()) == (90, parent.info())
            check(branch, mean, np.concatenate([text[:90], -text[90:]]))
            parent.keep("x", -text)
            check(parent, mean, text)
            parent.close()
            assert np.array_equal(branch.read(kept), text) and branch.read(ids).tolist() == [3, 4]
    with pytest.raises(ballast.WorkspaceLostError):
        parent.fork()


@pytest.mark.parametrize("sharing", [True, False])
def test_a_prefix_is_shared_within_an_access_token(start_server, mean, rng, tmp_path, sharing):
    (tmp_path / "tokens").write_text("compute ann\ncompute bob")
    server = start_server(token_file=tmp_path / "tokens", prefix_sharing=str(sharing).lower())
    text, hits = normal(rng, 200, 1, WIDTH), []
    for token in ("ann", "bob", "ann"):
        with ballast.Client(server.address, token=token) as client:
            check(client.workspace(), mean, text)
        hits.append(server.metrics().total("ballast_prefix_hit_tokens_total"))
    assert hits == [0, 0, 192 * sharing]
    assert server.metrics().total("ballast_prefix_hits_total") == sharing
    assert server.metrics().total("ballast_appended_tokens_total") == 600


def test_caches_of_another_dtype_are_not_shared(client, rng):
    text = rng.integers(-8, 8, (200, 1, WIDTH)).astype(np.float32)  # Exact in each.
    for dtype in ("f16", "bf16", "f32"):
        p = ballast.Program()
        v = p.input("v", "f32", (ballast.TOKENS, 1, WIDTH))
        o = p.attention(v * 0, v, v, causal=True, cache="c", cache_dtype=dtype)
        p.output(mean=p.pool("last", o))
        with client.workspace() as workspace:
            got = workspace.run(p, {"v": text})["mean"]
        assert_within(got[0], text.mean(0, np.float64), 2e-5)


def test_a_models_variants_share_only_what_they_compute_alike(client, server, rng, tmp_path):
    tiny, prompt = Decoder(), rng.integers(VOCABULARY, size=70).tolist()
    lm = CausalLM(client, tiny.write(tmp_path / "m.gguf"), cache_dtype="f32")

    def hits(model, **choosing):
        before = server.metrics().total("ballast_prefix_hit_tokens_total")
        list(model.generate(prompt, 2, **choosing))
        return server.metrics().total("ballast_prefix_hit_tokens_total") - before

    assert [hits(lm), hits(lm, temperature=1, repetition_penalty=1.2)] == [0, 64]
    assert list(lm.generate(prompt, 3, stop=())) == tiny.greedy(prompt, 3)
    first, second = (
        lm.with_adapter(a.tensors(), a.config) for a in (Lora(tiny), Lora(tiny, seed=5))
    )
    halved = lm.with_adapter(Lora(tiny).tensors(), Lora(tiny).config, scale=0.5)
    steered = [lm.with_hooks({0: lambda p, h, by=by: h * by}) for by in (2.0, 3.0)]
    variants = [first, second, halved, *steered]
    assert [hits(model) for model in variants * 2] == [0] * 5 + [64] * 5
    reader = lm.with_hooks({0: lambda p, h: p.output(residual=h) or h})
    assert hits(reader) == 0


def test_a_split_models_workspace_forks_in_every_stage(start_server, tmp_path):
    tiny, text = Decoder(), [5, 17, 3, 90, 41]
    with ballast.Client(start_server(devices="cpu:0,cpu:1").address) as client:
        path = tiny.write(tmp_path / "m.gguf")
        lm = CausalLM(client, path, device=["cpu:0", "cpu:1"], dtype="f32")
        trunk = lm.workspace()
        lm.logits(text, workspace=trunk)
        for token, context in enumerate([trunk.fork(), trunk]):
            want = tiny.logits([*text, token])[-1:]
            assert_within(lm.logits([token], workspace=context), want, EXACT)
            context.close()
        assert client.workspaces() == []


@pytest.mark.parametrize("clients", [1, 8])
def test_texts_that_need_twice_the_memory_all_finish(start_server, device, mean, rng, clients):
    server = start_server(devices=device, memory_budget=64 * PAGE, max_batch_tokens=16)
    connected = [ballast.Client(server.address, retry_for=0) for _ in range(clients)]
    workspaces = [connected[i % clients].workspace() for i in range(8)]

    def write(workspace, text):
        for length in (950, *range(955, 965)):
            check(workspace, mean, text[:length])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, workspaces, normal(rng, 8, 965, 1, WIDTH)))
    swapped = sum(workspace.info().swapped_bytes for workspace in workspaces)
    assert swapped == server.metrics().total("ballast_swapped_bytes") >= 68 * PAGE
    for client in connected:
        client.close()
    assert server.metrics().total("ballast_swapped_bytes") == 0


def test_a_text_that_never_ends_lets_another_have_its_turn(start_server, mean, rng):
    server = start_server(memory_budget=32 * PAGE, max_batch_tokens=8)
    text = normal(rng, 18 * 64, 1, WIDTH)
    with ballast.Client(server.address) as one, ballast.Client(server.address) as other:
        endless = one.workspace()
        check(endless, mean, text[:-1])
        with ThreadPoolExecutor(1) as pool:
            late = pool.submit(check, other.workspace(), mean, -text)
            while not late.done():
                endless.run(mean, {"v": text[-1:]})
                endless.truncate(len(text) - 1)
            late.result()
        check(endless, mean, text)


def test_without_host_memory_a_step_that_has_no_room_is_refused(start_server, mean, rng):
    server = start_server(memory_budget=32 * PAGE, max_swap_bytes=0, max_batch_tokens=8)
    text = normal(rng, 15 * 64, 1, WIDTH)
    with ballast.Client(server.address) as client:
        first, second = client.workspace(), client.workspace()
        check(first, mean, text)
        with fails("RESOURCE_EXHAUSTED", "--max_swap_bytes"):
            check(second, mean, -text)
        first.close()
        check(second, mean, -text)
