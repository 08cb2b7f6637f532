"""Fused, batched and replayed results: against the plain path, and against PyTorch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import random_llama

import ballast
from ballast.models import CausalLM
from checks import EXACT, assert_within
from tiny_models import VOCABULARY, Decoder

WHOLE_MODEL = 1e-4
CLIENTS, STEPS = 64, 12


def decode_together(model, texts):
    """Each text's logits, from a thread of its own that feeds the last tokens one by one."""
    together = threading.Barrier(len(texts), timeout=120)

    def decode(text):
        with model.workspace() as context:
            logits = [model.logits(text[:-STEPS], workspace=context)]
            for token in text[-STEPS:]:
                together.wait()
                logits.append(model.logits([token], workspace=context))
        return np.concatenate(logits)

    with ThreadPoolExecutor(len(texts)) as pool:
        return list(pool.map(decode, texts))


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("quantize", "bound"), [(None, EXACT), ("q8_0", WHOLE_MODEL)])
def test_the_fast_path_matches_the_plain_one(
    client, start_server, device, tmp_path, rng, architecture, quantize, bound
):
    path = Decoder(architecture, head_size=64, quantize=quantize).write(tmp_path / "tiny.gguf")
    texts = [rng.integers(VOCABULARY, size=STEPS + 1 + 17 * i) for i in range(5)]
    plain_server = start_server(devices=device, fusion="false", graphs="false", batching="false")
    with ballast.Client(plain_server.address) as plain_client:
        fast, plain = (CausalLM(c, path, cache_dtype="f32") for c in (client, plain_client))
        for got, text in zip(decode_together(fast, texts), texts, strict=True):
            assert_within(got, plain.logits(text), bound)

        def kernels(client, model):
            with model.workspace() as context:
                context.run(model.program, {"tokens": np.int32([1])}, profile=True)
            return [timing.op for timing in client.last_reply.profile]

        assert {"rope", "elementwise"} <= set(kernels(plain_client, plain))
        assert not {"rope", "elementwise"} & set(kernels(client, fast))


@pytest.mark.parametrize("spread", [1, 3])
@pytest.mark.parametrize("computed", [False, True])
def test_a_step_turns_by_positions_that_are_given_or_computed(client, rng, computed, spread):
    """A GPU works out its angles before the kernel before it has ended, if that is safe."""
    p = ballast.Program()
    q, k, v = (p.input(name, "f32", (ballast.TOKENS, 2, 64)) for name in "qkv")
    at = p.input("at", "i32", (ballast.TOKENS,))
    at = at * spread if computed else at
    p.output(y=p.attention(p.rope(q, at), p.rope(k, at), v, causal=True, cache="kv"))

    given = {name: rng.standard_normal((40, 2, 64), np.float32) for name in "qkv"}
    given["at"] = np.arange(40, dtype=np.int32) * (1 if computed else spread)
    with client.workspace() as context:
        steps = [context.run(p, {n: a[i : i + 1] for n, a in given.items()}) for i in range(40)]

    turns = np.exp(1j * np.outer(np.arange(40) * spread, 10000.0 ** -(np.arange(32) / 32)))
    q, k = ((given[name].view(np.complex64) * turns[:, None]).view(np.float64) for name in "qk")
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / 8))
    want = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), given["v"])
    assert_within(np.concatenate([step["y"] for step in steps]), want, 2e-5)


@pytest.mark.parametrize("late_weight", [False, True])
def test_a_layer_norm_runs_with_the_linear_and_the_residual_before_it(client, rng, late_weight):
    """Unless its weight is computed after them."""
    x, w, scale = (rng.standard_normal(shape, np.float32) for shape in ((5, 64), (64, 64), (64,)))
    client.upload("w", w)
    p = ballast.Program()
    given, weight = p.input("x", "f32", (ballast.TOKENS, 64)), p.input("scale", "f32", (64,))
    total = given + p.linear(given, "w")
    p.output(total=total, y=p.normalize("layer", total, 1e-5, -weight if late_weight else weight))
    got = client.run(p, {"x": x, "scale": -scale if late_weight else scale}, profile=True)
    assert ("normalize" in [timing.op for timing in client.last_reply.profile]) == late_weight
    want = x + x.astype(np.float64) @ w.T
    assert_within(got["total"], want, EXACT)
    centred = want - want.mean(1, keepdims=True)
    assert_within(got["y"], centred / np.sqrt(want.var(1, keepdims=True) + 1e-5) * scale, EXACT)


@pytest.mark.parametrize(("kind", "row"), [("first", 0), ("last", -1)])
def test_only_the_pooled_rows_go_through_the_last_layer(client, rng, kind, row):
    """One sequence is longer than a batch, and an empty one still gives zeros."""
    lengths = [3, 0, 700, 1, 0]
    x, w, bias = (rng.standard_normal(s, np.float32) for s in ((sum(lengths), 64), (64, 64), (64,)))
    client.upload("w", w)
    p = ballast.Program()
    given = p.input("x", "f32", (ballast.TOKENS, 64))
    total = given + p.linear(given, "w", p.constant(bias))
    halves = total.reshape(ballast.TOKENS, 2, 32)
    p.output(y=p.pool(kind, p.normalize("rms", halves, 1e-5)[:, 1] * halves[:, 0]))
    got = client.run(p, {"x": x}, lengths=lengths)["y"]

    first, second = np.split(x + x.astype(np.float64) @ w.T + bias, 2, axis=1)
    rows = first * second / np.sqrt((second**2).mean(1, keepdims=True) + 1e-5)
    parts = np.split(rows, np.cumsum(lengths)[:-1])
    assert_within(got[[0, 2, 3]], np.stack([part[row] for part in parts if len(part)]), EXACT)
    assert not got[[1, 4]].any()


@pytest.mark.parametrize("lengths", [[1] * 1500, [2] * 1500, [1] + [0] * 1500])
@pytest.mark.parametrize("kind", ["first", "last"])
def test_pooled_rows_of_many_sequences_fit_the_scratch(start_server, device, rng, kind, lengths):
    x, up, down = (
        rng.standard_normal(s, np.float32) for s in ((sum(lengths), 8), (16384, 8), (8, 16384))
    )
    with ballast.Client(start_server(devices=device, memory_budget="64MiB").address) as client:
        client.upload("up", up)
        client.upload("down", down)
        p = ballast.Program()
        wide = p.linear(p.input("x", "f32", (ballast.TOKENS, 8)), "up")
        p.output(y=p.pool(kind, p.linear(wide * 2, "down")))
        got = client.run(p, {"x": x}, lengths=lengths)["y"]
    rows = x.reshape(-1, lengths[0], 8)[:, 0 if kind == "first" else -1]
    assert_within(got[: len(rows)], rows @ (2 * up.T.astype(np.float64) @ down.T), EXACT)
    assert not got[len(rows) :].any()


class TorchLlama:
    """In F32, on weights that the `gguf` package decodes."""

    def __init__(self, torch, path, shape, where):
        gguf = pytest.importorskip("gguf")

        def decoded(tensor):
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            return tensor.name.removesuffix(".weight"), torch.tensor(values, device=where)

        with ThreadPoolExecutor() as pool:
            self.weights = dict(pool.map(decoded, gguf.GGUFReader(path).tensors))
        self.torch, self.shape, self.where = torch, shape, where

    def logits(self, text):
        torch, f, w = self.torch, self.torch.nn.functional, self.weights
        frequencies = 500000.0 ** -(np.arange(0, 128, 2) / 128)
        turns = np.exp(1j * np.outer(np.arange(len(text)), frequencies)).astype(np.complex64)
        turns = torch.tensor(turns, device=self.where)[:, None]

        def norm(x, name):
            return f.rms_norm(x, (self.shape.width,), w[name], 1e-5)

        def rotate(x):
            pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(-2)

        x = w["token_embd"][torch.tensor(text, device=self.where)]
        for layer in (f"blk.{index}" for index in range(self.shape.layers)):
            h = norm(x, f"{layer}.attn_norm")
            q, k, v = (f.linear(h, w[f"{layer}.attn_{p}"]).unflatten(-1, (-1, 128)) for p in "qkv")
            q, k, v = (each.transpose(0, 1) for each in (rotate(q), rotate(k), v))
            mixed = f.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            x = x + f.linear(mixed.transpose(0, 1).flatten(1), w[f"{layer}.attn_output"])
            h = norm(x, f"{layer}.ffn_norm")
            gate, up = (f.linear(h, w[f"{layer}.ffn_{part}"]) for part in ("gate", "up"))
            x = x + f.linear(f.silu(gate) * up, w[f"{layer}.ffn_down"])
        return f.linear(norm(x, "output_norm"), w["output"]).cpu().numpy()


def test_many_clients_of_a_q4_k_m_model_get_pytorchs_logits(start_server, device, tmp_path, rng):
    """On a GPU, the model has the width of Llama 3 8B."""
    torch = pytest.importorskip("torch")
    narrow = {} if device.startswith("cuda") else {"width": 512, "hidden": 768}
    shape = random_llama.Shape(layers=2, vocabulary=1024, **narrow)
    path = tmp_path / "model.gguf"
    random_llama.write(path, shape)
    texts = [rng.integers(shape.vocabulary, size=STEPS + 1 + 3 * i) for i in range(CLIENTS)]

    server = start_server(devices=device, memory_budget="8GiB")
    with ballast.Client(server.address) as client:
        logits = decode_together(CausalLM(client, path), texts)
    metrics = server.metrics()
    assert metrics.total("ballast_graph_replays_total") > 0
    batches = metrics.total("ballast_batch_requests_count")
    assert metrics.total("ballast_batch_requests_sum") > batches

    outsider = TorchLlama(torch, path, shape, device.partition(":")[0])
    for got, text in zip(logits, texts, strict=True):
        assert_within(got, outsider.logits(text), WHOLE_MODEL)
