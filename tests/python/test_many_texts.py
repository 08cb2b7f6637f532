"""Many workspaces in one request, loops on the server, and many texts from one thread."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
from ballast import SEQUENCES, TOKENS, Loop, run_steps
from ballast.models import CausalLM, _rounds, _writing
from checks import eventually, fails
from tiny_models import VOCABULARY, Decoder

PROMPT = [5, 17, 3, 90, 41, 8, 8]
TINY = Decoder(seed=4)


@pytest.fixture
def path(tmp_path):
    return TINY.write(tmp_path / "m.gguf")


@pytest.fixture(params=["whole", "split"])
def model(request, client, path) -> CausalLM:
    clients = client if request.param == "whole" else [client, client]
    return CausalLM(clients, path, cache_dtype="f32", chunk_tokens=8)


@pytest.fixture
def prompts(rng) -> list[list[int]]:
    return [rng.integers(VOCABULARY, size=size).tolist() for size in (1, 30, 7, 8, 9, 2)]


def summing() -> ballast.Program:
    """Returns the sum of all that a sequence has been given, times its `gain`."""
    p = ballast.Program()
    v = p.input("x", "f32", (TOKENS,)).reshape(TOKENS, 1, 1)
    mean = p.attention(0 * v, 0 * v, v, causal=True, cache="c", cache_dtype="f32")
    total = p.pool("last", mean.reshape(TOKENS) * (p.positions() + 1).astype("f32"))
    y = (total * p.input("gain", "f32", (SEQUENCES,))).round()
    p.output(y=y, whole=y.astype("i32"))
    return p


def test_each_workspace_gets_its_own_rows_and_position(client):
    spaces, p = [client.workspace() for _ in range(3)], summing()
    spaces[1].run(p, {"x": [100], "gain": [1]})
    inputs = {"x": [1, 2, 3, 4, 5, 6], "gain": [1, 2, 3]}
    (step,) = run_steps(p, spaces, inputs, lengths=[2, 1, 3])
    assert (step.stepped, step.failures) == ([0, 1, 2], {})
    assert step.outputs["y"].tolist() == [3, 206, 45]
    assert [w.length for w in spaces] == [w.info().length for w in spaces] == [2, 2, 3]


def test_workspaces_of_a_loop_stop_and_fail_apart(client):
    spaces, p = [client.workspace() for _ in range(4)], summing()
    p.limit_length(5)
    spaces[2].run(p, {"x": [0, 0, 0], "gain": [1]})
    client.close_workspace(spaces[0].id)
    loop = Loop(4, {"y": "x"}, "whole", [6, -1])
    steps = list(run_steps(p, spaces, {"x": [1, 3, 5, 7], "gain": [1] * 4}, loop=loop))
    assert [step.stepped for step in steps] == [[1, 2, 3], [1, 2, 3], [3], [3]]
    assert [step.outputs["y"].tolist() for step in steps] == [[3, 5, 7], [6, 10, 14], [28], [56]]
    assert [list(step.failures) for step in steps] == [[0], [], [2], []]
    assert steps[0].failures[0].reason == "workspace_lost"
    assert [w.length for w in spaces[1:]] == [w.info().length for w in spaces[1:]] == [2, 5, 4]


@pytest.mark.parametrize("closes", [False, True])
def test_steps_that_nobody_has_seen_are_taken_back(client, closes):
    workspace, p = client.workspace(), summing()
    steps = run_steps(p, [workspace], {"x": [1, 1], "gain": [1]}, loop=Loop(10**9))
    assert [next(steps).outputs["y"] for _ in range(3)] == [2, 4, 6]
    eventually(lambda: client.workspaces()[0].length > 20)
    if closes:
        steps.close()
    assert workspace.run(p, {"x": [10], "gain": [1]})["y"] == 16
    assert list(steps) == []
    assert workspace.length == workspace.info().length == 7


def test_fault_in_the_middle_of_a_loop_ends_its_own_workspace_there(client):
    p = summing()
    count = p.pool("last", p.positions().astype("f32")).astype("i32") + p.input(
        "k", "i32", (SEQUENCES,)
    )
    p.output(checked=p.index_select(np.zeros(100, np.float32), count))
    spaces = [client.workspace() for _ in range(3)]
    inputs = {"x": [1, 2, 3], "gain": [1] * 3, "k": [0, 70, 0]}
    steps = list(run_steps(p, spaces, inputs, loop=Loop(80)))
    assert [len(step.stepped) for step in steps] == [3] * 30 + [2] * 50
    assert "index 100" in steps[30].failures[1].message
    assert [step.outputs["y"][-1] for step in steps] == list(range(3, 243, 3))
    assert [w.info().length for w in spaces] == [80, 30, 80]


def test_client_that_stops_reading_pauses_only_itself(start_server):
    p = ballast.Program()
    p.output(y=p.input("x", "f32", (1 << 18,)) + 1)
    server, inputs = start_server(), {"x": np.zeros(1 << 18, np.float32)}
    with ballast.Client(server.address) as client:
        steps = run_steps(p, [client.workspace()], inputs, loop=Loop(10**9, {"y": "x"}))
        assert next(steps).outputs["y"][0] == 1
        counts = [-1.0]

        def has_paused() -> bool:
            assert client.run(p, inputs)["y"][0] == 1
            counts.append(server.metrics().total("ballast_requests_total") - len(counts))
            return counts[-4:] == [counts[-1]] * 4

        eventually(has_paused)
        assert [next(steps).outputs["y"][0] for _ in range(40)] == list(range(2, 42))


def test_draining_server_ends_a_loop(start_server):
    server = start_server()
    with ballast.Client(server.address) as client:
        inputs = {"x": [0], "gain": [1]}
        steps = run_steps(summing(), [client.workspace()], inputs, loop=Loop(10**9))
        next(steps)
        server.process.send_signal(signal.SIGTERM)
        assert all(step.stepped == [0] for step in steps)


def test_steps_that_make_no_sense_are_refused(client):
    a, b, p = client.workspace(), client.workspace(), summing()
    two = {"x": [1, 2], "gain": [1, 1]}
    for quoted, spaces, inputs, more in [
        ("twice", [a, a], two, {}),
        ("as many", [a, b], two, {"lengths": [2]}),
        ("'x'", [a, b], two, {"lengths": [2, 1]}),
        ("-1", [a, b], two, {"lengths": [3, -1]}),
        ("'gain'", [a, b], two | {"gain": [1]}, {}),
        ("0 steps", [a, b], two, {"loop": Loop(0)}),
        ("'z'", [a, b], two, {"loop": Loop(2, {"z": "x"})}),
        ("'z'", [a, b], two, {"loop": Loop(2, {"y": "z"})}),
        ("no workspace", [], two, {}),
    ]:
        with fails("INVALID_ARGUMENT", quoted):
            list(run_steps(p, spaces, inputs, **more))
    assert a.info().length == b.info().length == 0
    _, refusal = run_steps(p, [a, b], two, loop=Loop(2, stop_output="y"))
    assert "must be i32" in refusal.failures[1].message


def test_many_prompts_each_get_their_own_text(client, model, prompts):
    counts, end = [70, 3, 0, 12, 12, 12], TINY.greedy(prompts[3], 5)[-1]
    texts = model.generate(prompts, counts, stop=[end])
    streamed = [[] for _ in prompts]
    for index, token in texts.stream():
        streamed[index].append(token)
    for prompt, count, text, tokens in zip(prompts, counts, texts, streamed, strict=True):
        want = TINY.greedy(prompt, count)
        assert list(text) == text.tokens == tokens == want[: [*want, end].index(end)]
        assert text.reason == ("end_token" if end in want else "max_tokens")
    assert client.workspaces() == []


def test_samples_are_the_texts_of_their_seeds(model, prompts, monkeypatch):
    for module in (_rounds, _writing):
        monkeypatch.setattr(module, "MOST_TEXTS", 4)
    way = {"temperature": 1.5, "frequency_penalty": 1}
    texts = model.generate(prompts[:3], 6, n=3, seed=7, **way)
    want = [list(model.generate(p, 6, seed=7 + i, **way)) for p in prompts[:3] for i in range(3)]
    assert [text.tokens for text in texts] == want
    assert len({tuple(tokens) for tokens in want}) == 9


def test_several_texts_continue_a_workspace_and_leave_it(model):
    with model.workspace() as context:
        model.logits(PROMPT, workspace=context)
        texts = model.generate(np.int64([[1], [2]]), 4, workspace=context)
        assert [text.tokens for text in texts] == [TINY.greedy([*PROMPT, t], 4) for t in (1, 2)]
        assert context.length == context.info().length == len(PROMPT)


def test_texts_share_their_batches_and_their_messages(client, server, path):
    def totals():
        metrics = server.metrics()
        received = metrics.total("ballast_message_bytes_total", direction="received")
        return np.array([metrics.total("ballast_batch_requests_count"), received])

    texts = CausalLM(client, path).generate([[token] for token in range(32)], 40, stop=())
    before = totals()
    assert all(len(text.tokens) == 40 for text in texts)
    batches, received = totals() - before
    assert batches == 40
    assert received < 32 * 40 * 32  # Less than a workspace's id for each step.


def test_abandoned_texts_free_their_workspaces(client, model, prompts):
    texts = model.generate(prompts, n=2)
    next(texts.stream())
    assert client.workspaces()
    del texts
    assert client.workspaces() == []


def test_texts_carry_on_after_their_server_restarts(start_server, path, prompts):
    server, way = start_server(), {"n": 2, "temperature": 1, "seed": 3, "stop": ()}
    with ballast.Client(server.address) as client:
        model = CausalLM(client, path, cache_dtype="f32", chunk_tokens=8)
        want = [text.tokens for text in model.generate(prompts, 260, **way)]
        texts = model.generate(prompts, 260, **way)  # More than one loop writes.
        for count, _ in enumerate(texts.stream()):
            if count in (0, 60):
                server.stop(signal.SIGKILL)
                server.start()
        assert [text.tokens for text in texts] == want


def test_loops_of_different_programs_and_clients_share_batches(client, path, prompts):
    def write(index: int) -> list[int]:
        return list(model.generate(prompts[index], 90 - 9 * index, stop=(), **ways[index % 3]))

    model = CausalLM(client, path, cache_dtype="f32")
    ways = [{}, {"temperature": 1, "seed": 1}, {"frequency_penalty": 1}]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(write, range(6))) == [write(index) for index in range(6)]


def test_text_that_a_loop_wrote_is_a_prefix_for_others(client, server, path):
    model, way = (
        CausalLM(client, path, cache_dtype="f32"),
        {"temperature": 1, "seed": 1, "stop": ()},
    )
    text = list(model.generate(PROMPT, 140, **way))
    before = server.metrics().total("ballast_prefix_hit_tokens_total")
    assert list(model.generate(PROMPT + text[:130], 10, **way)) == text[130:]
    assert server.metrics().total("ballast_prefix_hit_tokens_total") - before == 128


@pytest.mark.parametrize("flags", [{}, {"max_swap_bytes": 0}], ids=["swap", "no swap"])
def test_texts_that_together_exceed_the_memory_all_finish(start_server, client, path, rng, flags):
    prompts = rng.integers(VOCABULARY, size=(10, 60)).tolist()
    way = {"temperature": 1, "seed": 1, "stop": ()}
    model = CausalLM(client, path, cache_dtype="f32")
    want = [text.tokens for text in model.generate(prompts, 90, **way)]
    # It has room for some 20 pages, and they need 30.
    with ballast.Client(start_server(memory_budget=1 << 20, **flags).address) as tight:
        texts = CausalLM(tight, path, cache_dtype="f32").generate(prompts, 90, **way)
        assert [text.tokens for text in texts] == want


def test_settings_for_each_text_may_be_arrays(model):
    arrays = {"temperature": np.linspace(0, 2, 3), "seed": np.arange(3)}
    texts = model.generate(PROMPT, np.array([4, 5, 6]), n=3, stop=(), **arrays)
    for i, text in enumerate(texts):
        assert text.tokens == [*model.generate(PROMPT, 4 + i, temperature=i, seed=i, stop=())]
