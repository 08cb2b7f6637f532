"""The client for asyncio: the same methods and promises as the synchronous one."""

import asyncio
import functools
import gc
import inspect
import operator
import pickle
import signal
import threading
from contextlib import closing

import grpc
import numpy as np
import pytest

import ballast
from checks import EXACT, assert_within, fails
from relay import Relay
from tiny_models import Bert, Decoder, gguf_vocabulary

ONE = np.float32([1])
PROMPT = [5, 17, 3, 90, 41]


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 60))

    return run


async def until(condition) -> None:
    while not await condition():
        await asyncio.sleep(0.01)


async def append(workspace, value: float):
    """The mean of the values appended so far."""
    v = np.full((1, 1, 8), value, np.float32)
    mean = await workspace.attention(0 * v, 0 * v, v, cache="c", cache_dtype="f32")
    return pytest.approx(mean[0, 0, 0])


async def has_length(server, workspace, length: int) -> bool:
    async with ballast.aio.Client(server.address) as observer:
        return any((w.id, w.length) == (workspace.id, length) for w in await observer.workspaces())


@pytest.mark.parametrize(
    "name", ["Client", "Workspace", "models.CausalLM", "models.Encoder", "models.Reranker"]
)
def test_every_method_is_there_with_the_same_parameters(name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    ours, theirs = map(operator.attrgetter(name), (ballast.aio, ballast))
    for member, original in inspect.getmembers(theirs):
        if not member.startswith("_") or (name, member) == ("Client", "__init__"):
            listed = hasattr(ours, member) or member in inspect.get_annotations(ours)
            assert listed, f"add {member} to ballast.aio.{name}"
            if callable(original):
                assert parameters(getattr(ours, member)) == parameters(original), member


@on_a_loop
async def test_weights_ops_and_programs(server, client, rng):
    w = rng.standard_normal((700, 1024), np.float32)
    x = rng.standard_normal((600, 1024), np.float32)
    p = ballast.Program()
    p.output(y=p.linear(p.input("x", "f32", (ballast.TOKENS, 1024)), "w") + 1)
    async with ballast.aio.Client(server.address) as aio:
        done = []
        await aio.upload("w", w, progress=lambda so_far, _: done.append(so_far))
        assert done[-1] == w.nbytes
        assert await aio.read("w") == w.tobytes()
        np.testing.assert_allclose(await aio.linear(x, "w"), x @ w.T, atol=1e-2)
        np.testing.assert_allclose((await aio.run(p, {"x": x}))["y"], x @ w.T + 1, atol=1e-2)
        values, indices = await aio.top_k(np.float32([3, 9, 5]), 2)
        assert (values.tolist(), indices.tolist()) == ([9, 5], [1, 2])
        with pytest.raises(ballast.Error) as caught:
            await aio.linear(x, "typo")
        assert (caught.value.reason, caught.value.subject) == ("weight_not_found", "typo")
        assert await aio.delete("w") == 1
    with fails("CANCELLED", "closed"):
        await aio.info()


@on_a_loop
async def test_tasks_share_a_client_and_need_no_threads(server):
    async def work(value: int) -> None:
        assert aio.last_reply is None
        assert await aio.elementwise("neg", value * ONE) == -value
        assert aio.last_reply.address == server.address

    async with ballast.aio.Client(server.address) as aio:
        await aio.info()
        threads = set(threading.enumerate())
        await asyncio.gather(*map(work, range(50)))
        assert set(threading.enumerate()) <= threads
        assert aio.last_reply is None


@on_a_loop
async def test_tasks_take_turns_in_a_workspace(server):
    async with ballast.aio.Client(server.address) as aio, aio.workspace() as workspace:
        means = await asyncio.gather(*(append(workspace, value) for value in (2, 4, 6, 8)))
        assert means == [2, 3, 4, 5]
        await workspace.truncate(1)
        assert workspace.length == (await workspace.info()).length == 1


@on_a_loop
async def test_cancelled_step_is_taken_back(server):
    with closing(Relay(server.address)) as relay:
        async with ballast.aio.Client(relay.address) as aio, aio.workspace() as workspace:
            await append(workspace, 2)
            relay.loses_replies = True
            step = asyncio.create_task(append(workspace, 100))
            await until(lambda: has_length(server, workspace, 2))
            step.cancel()
            with pytest.raises(asyncio.CancelledError):
                await step
            relay.break_connections()
            assert await append(workspace, 4) == 3


@on_a_loop
async def test_no_workspace_outlives_its_use(start_server):
    async def none_left() -> bool:
        gc.collect()
        return not await aio.workspaces()

    server = start_server()
    async with ballast.aio.Client(server.address, timeout=1) as aio:
        await aio.workspace()
        opening = asyncio.create_task(aio.workspace())
        await asyncio.sleep(0)
        opening.cancel()
        async with ballast.aio.Client(server.address) as other:
            kept_open = await other.workspace()
        await asyncio.wait([opening])
        del opening
        await until(none_left)
    assert kept_open.id


@on_a_loop
async def test_stalled_server_meets_the_deadline_while_the_loop_runs(start_server):
    server = start_server()
    async with ballast.aio.Client(server.address, timeout=0.5) as aio:
        await aio.upload("w", ONE)
        server.process.send_signal(signal.SIGSTOP)
        big = np.ones(1 << 23, np.float32)
        calls = aio.elementwise("neg", big), aio.upload("big", big), aio.read("w"), aio.weights()
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [error.code for error in errors] == [grpc.StatusCode.DEADLINE_EXCEEDED] * 4
        server.process.send_signal(signal.SIGCONT)
        assert await aio.elementwise("neg", 5 * ONE) == -5


@on_a_loop
async def test_calls_ride_out_a_restart_and_reach_every_replica(start_server):
    first, second = start_server(), start_server()
    async with ballast.aio.Client([first.address, second.address]) as aio:
        await aio.upload("w", np.float32([[3]]))
        answering = set()
        for _ in range(4):
            assert await aio.linear(ONE, "w") == 3
            answering.add(aio.last_reply.address)
        assert answering == {first.address, second.address}
        workspace = await aio.workspace()
        first.stop(signal.SIGKILL)
        second.stop(signal.SIGKILL)
        call = asyncio.create_task(aio.elementwise("neg", ONE))
        await asyncio.gather(asyncio.to_thread(first.start), asyncio.to_thread(second.start))
        assert await call == -1
        with pytest.raises(ballast.WorkspaceLostError):
            await append(workspace, 1)


@on_a_loop
async def test_refusal_in_mid_request_keeps_its_reason(start_server, tmp_path):
    (tmp_path / "tokens").write_text("manage " + "t" * 32 + "\n")
    server = start_server(token_file=tmp_path / "tokens")
    big = np.ones(1 << 21, np.float32)
    async with ballast.aio.Client(server.address, token="wrong") as aio:
        for _ in range(10):
            with fails("UNAUTHENTICATED"):
                await aio.upload("w", big)
            with fails("UNAUTHENTICATED"):
                await aio.elementwise("neg", big)


def test_client_stays_with_one_loop_and_a_copy_does_not(server):
    async def negate(aio, close: bool):
        result = await aio.elementwise("neg", ONE)
        if close:
            await aio.close()
        return result

    aio = ballast.aio.Client(server.address)
    assert asyncio.run(negate(aio, False)) == -1
    with fails("FAILED_PRECONDITION", "event loop"):
        asyncio.run(negate(aio, False))
    assert asyncio.run(negate(pickle.loads(pickle.dumps(aio)), True)) == -1


@on_a_loop
async def test_texts_are_the_references_however_they_are_taken(server, client, tmp_path):
    async def write(prompt):
        return [token async for token in model.generate(prompt, 6)]

    tiny = Decoder()
    prompts = [PROMPT[:length] for length in (5, 2, 3)]
    want = [tiny.greedy(prompt, 6) for prompt in prompts]
    async with ballast.aio.Client(server.address) as aio:
        path = tiny.write(tmp_path / "m.gguf")
        model = await ballast.aio.models.CausalLM.open(aio, path, cache_dtype="f32")
        assert await asyncio.gather(*map(write, prompts)) == want
        whole = await model.generate(PROMPT, 6, draft=model)
        assert (whole.tokens, whole.reason) == (want[0], "max_tokens")
        assert [text.tokens for text in await model.generate(prompts, 6)] == want
        assert [text.tokens async for text in model.generate(prompts, 6)] == want
        streamed = [[] for _ in prompts]
        async for index, token in model.generate(prompts, 6).stream():
            streamed[index].append(token)
        assert streamed == want
        hooked = await model.with_hooks({0: lambda p, h: p.output(seen=h) or h})
        assert len((await hooked.outputs(PROMPT))["seen"]) == len(PROMPT)
        assert (await hooked.generate(PROMPT, 6)).tokens == want[0]

        async with model.workspace() as first, model.workspace() as second:
            assert (await model.logits(PROMPT, workspace=first))[-1].argmax() == want[0][0]
            await model.logits(prompts[1], workspace=second)
            inputs = {"tokens": np.int32([want[0][0], want[1][0]])}
            loop = ballast.Loop(2, {"next": "tokens"})
            steps = ballast.aio.run_steps(model.program, [first, second], inputs, loop=loop)
            got = [step.outputs["next"].tolist() async for step in steps]
            assert got == [[want[0][i], want[1][i]] for i in (1, 2)]


@on_a_loop
async def test_text_that_is_closed_dropped_or_cancelled_frees_its_workspace(start_server, tmp_path):
    async def none_left() -> bool:
        gc.collect()
        return not await aio.workspaces()

    server = start_server()
    async with ballast.aio.Client(server.address) as aio:
        model = await ballast.aio.models.CausalLM.open(aio, Decoder().write(tmp_path / "m.gguf"))
        async with model.generate(PROMPT, 50) as text:
            await anext(text)
            assert await aio.workspaces()
        await until(none_left)

        async for _ in model.generate(PROMPT, 50):
            break
        await until(none_left)

        writing = asyncio.ensure_future(model.generate(PROMPT, 50, logits_processor=stop_the_task))
        with pytest.raises(asyncio.CancelledError):
            await writing
        await until(none_left)


def stop_the_task(tokens, logits):
    asyncio.current_task().cancel()
    return logits


@on_a_loop
async def test_chat_and_embeddings_are_the_synchronous_ones(server, client, tmp_path):
    pytest.importorskip("tokenizers")
    pytest.importorskip("jinja2")
    metadata = gguf_vocabulary(["▁a"]) | {"tokenizer.chat_template": "a {{ messages[0].content }}"}
    path = Decoder(metadata=metadata).write(tmp_path / "m.gguf")
    messages = [{"role": "user", "content": "a"}]
    want = "".join(ballast.models.CausalLM(client, path).chat(messages, 6))
    bert = Bert()
    async with ballast.aio.Client(server.address) as aio:
        model = await ballast.aio.models.CausalLM.open(aio, path)
        async with model.workspace() as context:
            for _ in range(2):
                pieces = [piece async for piece in model.chat(messages, 6, workspace=context)]
                assert "".join(pieces) == want != ""
        encoder = await ballast.aio.models.Encoder.open(aio, bert.write(tmp_path / "bert"))
        assert_within(await encoder.embed([PROMPT]), [bert.hidden_states(PROMPT).mean(0)], EXACT)
