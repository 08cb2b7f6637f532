"""A language model split by layers, over two devices or over two servers."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM
from checks import EXACT, assert_within, eventually, fails, run_command
from tiny_models import Decoder, gguf_vocabulary, logits_by_steps

PROMPT = list(range(3, 90, 7))
HI = [{"role": "user", "content": "Hi"}]
CHAT = gguf_vocabulary(["<unk>", "<s>", "</s>"]) | {
    "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}.{% endfor %}"
}
TINY = Decoder(metadata=CHAT)
DEVICES = ["cpu:0", "cpu:1"]


@pytest.fixture
def path(tmp_path):
    return TINY.write(tmp_path / "m.gguf")


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(ballast.Client(server.address, timeout=60))


@pytest.fixture
def both(start_server, connect):
    """A client of a server with two devices."""
    return connect(start_server(devices=",".join(DEVICES)))


@pytest.fixture
def servers(start_server, device):
    return [start_server(devices=device) for _ in range(2)]


@pytest.fixture
def clients(servers, connect):
    return [*map(connect, servers)]


def held(client, device=None) -> set[str]:
    return {weight.name.rpartition("/")[2] for weight in client.weights(device=device)}


def assert_each_holds_its_layer(first: set[str], second: set[str]) -> None:
    assert first == {name for name in TINY.tensors if name.startswith(("token_embd", "blk.0"))}
    assert second == TINY.tensors.keys() - first


def assert_is_tiny(model: CausalLM) -> None:
    assert_within(logits_by_steps(model, PROMPT), TINY.logits(PROMPT), EXACT)
    assert list(model.generate(PROMPT, 6, stop=())) == TINY.greedy(PROMPT, 6)
    with model.workspace() as context:
        for messages in (HI * 2, [*HI, {"role": "user", "content": "Bye"}]):
            reply = model.chat(messages, 4, workspace=context, stop=())
            list(reply)
            assert reply.tokens == TINY.greedy(model.chat_prompt(messages), 4)
        context.truncate(0)
        assert context.run(model.program, {"tokens": PROMPT})["next"] == TINY.greedy(PROMPT, 1)


def test_each_device_holds_its_layers_alone(both, path):
    reports = []
    model = CausalLM(
        both,
        path,
        device=DEVICES,
        dtype="f32",
        chunk_tokens=5,
        progress=lambda *r: reports.append(r),
    )
    assert_is_tiny(model)
    assert_each_holds_its_layer(*(held(both, device) for device in DEVICES))
    total = sum(tensor.nbytes for tensor in TINY.tensors.values())
    assert reports == sorted(reports)
    assert reports[-1] == (total, total)
    with model.workspace() as context:
        model.logits(PROMPT, workspace=context)
        listed = both.workspaces()
        assert sorted((w.device, w.length) for w in listed) == [(d, len(PROMPT)) for d in DEVICES]
        assert context.info().resident_bytes == sum(w.resident_bytes for w in listed)
    assert both.workspaces() == []


def test_each_server_holds_its_layers_alone(clients, path):
    assert_is_tiny(CausalLM(clients, path, dtype="f32"))
    assert_each_holds_its_layer(*map(held, clients))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("gemma3", {"dtype": "bf16"}), ("phi3", {"quantize": "q8_0"}), ("qwen2", {"traced": True})],
)
def test_split_folder_has_the_logits_of_the_whole(both, tmp_path, architecture, options):
    if "traced" in options:
        pytest.importorskip("transformers")
    tiny = Decoder(architecture, tied=True, config={"vocab_size": 96, "pad_token_id": 0})
    folder = tiny.write_folder(tmp_path)
    got = logits_by_steps(CausalLM(both, folder, device=DEVICES, **options), PROMPT)
    assert not any("layers.1" in name for name in held(both, "cpu:0"))
    whole = CausalLM(both, folder, device="cpu:0", **options)
    assert_within(got, logits_by_steps(whole, PROMPT), EXACT)


def test_long_rope_reads_a_text_again_in_every_stage(both, tmp_path):
    factors = {"short": np.linspace(1, 1.5, 8), "long": np.linspace(2, 9, 8)}
    tiny = Decoder("phi3", rope={"factors": factors["long"]})
    tiny.stored |= {f"rope_factors_{k}.weight": np.float32(v) for k, v in factors.items()}
    tiny.metadata = {"phi3.context_length": 64, "phi3.rope.scaling.original_context_length": 10}
    model = CausalLM(both, tiny.write(tmp_path / "m.gguf"), device=DEVICES, dtype="f32")
    assert_within(logits_by_steps(model, PROMPT)[10:], tiny.logits(PROMPT)[10:], EXACT)


def test_one_stage_takes_further_steps_while_the_next_is_busy(servers, clients, path):
    model = CausalLM(clients, path, dtype="f32")
    prompts = [PROMPT, PROMPT[:4]]
    contexts = [model.workspace() for _ in prompts]
    servers[1].process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            texts = [
                pool.submit(list, model.generate(prompt, 3, workspace=context, stop=()))
                for prompt, context in zip(prompts, contexts, strict=True)
            ]
            eventually(lambda: {w.length for w in clients[0].workspaces()} == {len(PROMPT), 4})
        finally:
            servers[1].process.send_signal(signal.SIGCONT)
    assert [text.result() for text in texts] == [TINY.greedy(prompt, 3) for prompt in prompts]


def test_text_outlasts_a_restart_of_either_server_and_a_deletion(servers, clients, path):
    tokens = CausalLM(clients, path, dtype="f32").generate(PROMPT, 8, stop=())
    text = [next(tokens)]
    for server, client in zip(servers, clients, strict=True):
        server.stop(signal.SIGKILL)
        server.start()
        text.append(next(tokens))
        client.delete(prefix="")
        text.append(next(tokens))
    assert text + list(tokens) == TINY.greedy(PROMPT, 8)
    assert_each_holds_its_layer(*map(held, clients))


def test_step_that_fails_in_the_last_stage_leaves_no_trace_in_the_first(both, path):
    model = CausalLM(both, path, device=DEVICES, dtype="f32", prefix="")
    name = "output_norm.weight"
    with model.workspace() as context:
        model.logits(PROMPT[:5], workspace=context)
        both.upload(name, np.ones_like(TINY.tensors[name]))
        with fails("FAILED_PRECONDITION", reason="weight_replaced"):
            model.logits([1, 2, 3], workspace=context)
        both.upload(name, TINY.tensors[name])
        assert_within(model.logits(PROMPT[5:], workspace=context), TINY.logits(PROMPT)[5:], EXACT)


def test_servers_with_different_files_are_refused(start_server, connect, tmp_path):
    clients = []
    for index, tiny in enumerate([Decoder(), Decoder(metadata={"llama.rope.freq_base": 9.0})]):
        (root := tmp_path / str(index)).mkdir()
        tiny.write(root / "m.gguf")
        Decoder(tied=True, seed=index).write(root / "tied.gguf")
        clients.append(connect(start_server(weights_root=root)))
    with fails("FAILED_PRECONDITION", "m.gguf", reason="source_changed"):
        CausalLM(clients, "m.gguf")
    assert clients[0].weights() == []
    with fails("FAILED_PRECONDITION", "not the same file"):
        CausalLM(clients, "tied.gguf")


def test_split_that_cannot_be_made_is_refused_and_nothing_loads(both, path):
    for client, options, named in [
        (both, {"device": []}, "0 devices"),
        ([both] * 3, {"device": DEVICES}, "3 clients and 2 devices"),
        (["127.0.0.1:1"], {}, "Client"),
        ([both] * 3, {}, "2 layers"),
        (both, {"device": DEVICES, "layers": [2, 0]}, "[2, 0]"),
        (both, {"device": DEVICES, "layers": [1, 2]}, "add up to 2"),
        (both, {"layers": [1, 1]}, "[1, 1]"),
    ]:
        with fails("INVALID_ARGUMENT", named):
            CausalLM(client, path, **options)
    with pytest.raises(ballast.Error, match="cpu:7"):
        CausalLM(both, path, device=["cpu:0", "cpu:7"])
    assert both.weights() == []
    model = CausalLM(both, path, device=DEVICES, layers=[1, 1])
    with both.workspace() as context, fails("INVALID_ARGUMENT", "split"):
        model.logits(PROMPT, workspace=context)


def test_command_splits_over_its_devices(both, path):
    devices = ["--device", "cpu:0", "--device", "cpu:1"]
    words = ["generate", path, "--prompt", "Hi", "--max-tokens", 2, *devices]
    assert not run_command("--server", both.info().address, *words)
    assert_each_holds_its_layer(*(held(both, device) for device in DEVICES))
