"""Sentence embeddings of small random models, against float64."""

import json
import signal

import numpy as np
import pytest

import ballast
from ballast.models import Encoder
from checkpoints import write_folder
from checks import EXACT, FLOATS, assert_within, fails
from reference import normalize
from tiny_models import VOCABULARY, WIDTH, Bert


def modules(*names: str) -> dict:
    return {"modules.json": [{"type": f"sentence_transformers.models.{name}"} for name in names]}


@pytest.mark.parametrize(("family", "root"), [("bert", ""), ("roberta", "roberta.")])
@pytest.mark.parametrize("batch_tokens", [30, 4096])
def test_mean_of_each_text_alone(client, tmp_path, rng, family, root, batch_tokens):
    tiny = Bert(family)
    encoder = Encoder(client, tiny.write(tmp_path, root), batch_tokens=batch_tokens)
    texts = [rng.integers(VOCABULARY, size=length) for length in (5, 1, 38, 17, 12)]
    assert_within(encoder.embed(texts), [tiny.hidden_states(t).mean(0) for t in texts], EXACT)
    assert encoder.embed([]).shape == (0, WIDTH)


ROUNDED = {"f32": EXACT, "f16": 1e-5, "bf16": 5e-4}


def stored_in(dtype: str, folder):
    """A folder in that type, and the model of its values."""
    tiny = Bert()
    exact = {name: tensor.astype(FLOATS[dtype]) for name, tensor in tiny.tensors.items()}
    config = json.loads((tiny.write(folder) / "config.json").read_text())
    (folder / "model.safetensors").unlink()
    write_folder(folder, exact, config)
    tiny.tensors.update({name: tensor.astype(np.float32) for name, tensor in exact.items()})
    return tiny


@pytest.mark.parametrize(
    ("stored", "asked", "weights"),
    [
        ("f16", None, "f16"),
        ("bf16", None, "bf16"),
        ("f16", "f32", "f16"),
        ("f32", "f16", "f16"),
        ("f32", "bf16", "bf16"),
    ],
)
def test_activations_are_in_the_folders_dtype_unless_another_is_asked(
    client, device, tmp_path, rng, stored, asked, weights
):
    tiny = stored_in(stored, tmp_path)
    encoder = Encoder(client, tmp_path, dtype=asked)
    assert {weight.dtype for weight in client.weights()} == {weights}
    texts = [rng.integers(VOCABULARY, size=length) for length in (5, 38, 17, 33)]
    got, want = encoder.embed(texts), np.array([tiny.hidden_states(t).mean(0) for t in texts])
    assert got.dtype == np.float32
    if asked == "f32" and device.startswith("cuda"):  # F16 weights take their inputs in F16 there.
        assert_within(got, want, 1e-6)
        return
    assert_within(got, want, ROUNDED[asked or stored])
    assert (np.abs(got - want).max() < 2e-5) == (asked == "f32")


def test_bias_activation_and_residual_are_fused_in_16_bits(client, tmp_path):
    program = Encoder(client, Bert().write(tmp_path), dtype="f16").program
    client.run(program, {"tokens": [4, 5, 6]}, profile=True)
    ops = [timing.op for timing in client.last_reply.profile]
    layer = ops[ops.index("attention") - 1 :][:7]
    assert layer[:3] == ["linear", "attention", "linear"]
    assert "elementwise" not in layer


def test_values_that_outgrow_f16_are_an_error(client, tmp_path):
    tiny = Bert()
    tiny.tensors["encoder.layer.0.intermediate.dense.bias"][:] = 6e4
    tiny.tensors["encoder.layer.0.output.dense.weight"][:] = 1
    with fails("INVALID_ARGUMENT", "f32"):
        Encoder(client, tiny.write(tmp_path), dtype="f16").embed([[4]])
    with fails("INVALID_ARGUMENT", "float16", "f16"):
        Encoder(client, tmp_path, dtype="float16")


def test_long_work_reports_progress_and_stops_at_a_bad_text(client, tmp_path, rng):
    tiny = Bert()
    encoder = Encoder(client, tiny.write(tmp_path), batch_tokens=120)
    kinds = [rng.integers(VOCABULARY, size=3) for _ in range(7)]
    texts, reports = kinds * 40, []
    for _ in range(2):
        got = encoder.embed(texts, progress=lambda *report: reports.append(report))
        assert_within(got, [tiny.hidden_states(t).mean(0) for t in kinds] * 40, EXACT)
    assert reports == [(done, 280) for done in range(40, 281, 40)] * 2
    with fails("INVALID_ARGUMENT", "text 280"):
        encoder.embed([*texts, []])
    with fails("INVALID_ARGUMENT", VOCABULARY):
        encoder.embed([*texts, [VOCABULARY], *texts])
    with fails("INVALID_ARGUMENT", 2**32 + 4):
        encoder.embed([[2**32 + 4]])
    with fails("INVALID_ARGUMENT", 2**63 + 1):
        encoder.embed([[1], np.uint64([2, 2**63 + 1])])
    mixed = [kinds[0].tolist(), kinds[1].astype(np.uint64), kinds[2].astype(np.int16)]
    assert_within(encoder.embed(mixed), got[:3], EXACT)


@pytest.mark.parametrize(("flags", "batches"), [({}, 1), ({"max_batch_tokens": 400}, 2)])
def test_a_small_encoder_gets_large_batches_unless_they_are_limited(
    start_server, tmp_path, flags, batches
):
    server = start_server(**flags)
    with ballast.Client(server.address) as client:
        encoder = Encoder(client, Bert().write(tmp_path))
        before = server.metrics().total("ballast_batch_tokens_count")
        encoder.embed([[4] * 10] * 60)
    assert server.metrics().total("ballast_batch_tokens_count") - before == batches


def test_folder_chooses_the_pooling_unless_the_caller_does(client, tmp_path):
    tiny = Bert()
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    documents = modules("Transformer", "Pooling", "Normalize") | {"1_Pooling/config.json": pooling}
    folder = tiny.write(tmp_path, documents=documents)
    states = tiny.hidden_states([4, 5, 6])
    assert_within(Encoder(client, folder).embed([[4, 5, 6]]), normalize("l2", states[:1], 0), EXACT)
    last = Encoder(client, folder, pooling="last", normalize=False)
    assert_within(last.embed([[4, 5, 6]]), states[-1:], EXACT)


def test_text_is_tokenized_and_cut_off(client, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 7, "b": 9}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.enable_padding(length=16)
    documents = {
        "tokenizer.json": json.loads(words.to_str()),
        "sentence_bert_config.json": {"max_seq_length": 3},
    }
    encoder = Encoder(client, Bert().write(tmp_path, documents=documents))
    np.testing.assert_array_equal(encoder.embed(["b", "a b c a"]), encoder.embed([[9], [7, 9, 0]]))


def test_what_it_cannot_compute_is_refused(client, tmp_path):
    with fails("UNIMPLEMENTED", "unheard-of"):
        Encoder(client, Bert("unheard-of").write(tmp_path / "a"))
    with fails("UNIMPLEMENTED", "Dense"):
        Encoder(client, Bert().write(tmp_path / "b", documents=modules("Transformer", "Dense")))
    encoder = Encoder(client, Bert().write(tmp_path / "c"))
    with fails("INVALID_ARGUMENT", 41, 40):
        encoder.embed([[1] * 41])
    with fails("INVALID_ARGUMENT", "tokenizer.json"):
        encoder.embed(["text"])
    with fails("INVALID_ARGUMENT", "list"):
        encoder.embed("text")
    for text in (b"text", None, ["a", "pair"], [0.5], "\ud800"):
        with fails("INVALID_ARGUMENT", "a text"):
            encoder.embed([text])


def test_tensor_that_is_not_understood_is_refused(client, tmp_path):
    tiny = Bert()
    tiny.tensors.draw("linear.weight", 8, WIDTH)
    with fails("UNIMPLEMENTED", "linear.weight"):
        Encoder(client, tiny.write(tmp_path))


def test_program_alone_has_robertas_positions(client, tmp_path):
    tiny = Bert("roberta")
    program = Encoder(client, tiny.write(tmp_path)).program
    got = client.run(program, {"tokens": [4, 5, 6, 7, 8]}, lengths=[3, 2])["embeddings"]
    assert_within(got, [tiny.hidden_states(t).mean(0) for t in ([4, 5, 6], [7, 8])], EXACT)


def test_open_encoder_carries_on_after_a_restart(start_server, tmp_path):
    server = start_server()
    with ballast.Client(server.address) as client:
        encoder = Encoder(client, Bert().write(tmp_path))
        want = encoder.embed([[4, 5]])
        server.stop(signal.SIGKILL)
        start_server(listen=server.address)
        np.testing.assert_array_equal(encoder.embed([[4, 5]]), want)
