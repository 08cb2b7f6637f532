"""Encoders that are not built in are traced, and give what transformers gives."""

import numpy as np
import pytest

from ballast import _compute
from ballast.models import Encoder, Reranker
from checks import assert_within, fails
from tiny_encoders import (
    POSITIONS,
    PROSE,
    TEXTS,
    WIDTH,
    edit,
    encode,
    save_sentence_transformer,
    save_transformer,
    sentence_transformers,
    torch,
    transformers,
)

TRACED = 1e-6
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPTS = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
CLASSIFIER = "AutoModelForSequenceClassification"

modules = sentence_transformers.sentence_transformer.modules


@pytest.fixture(autouse=True)
def traces(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BALLAST_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))


@torch.no_grad()
def means(model, texts):
    return [model(torch.tensor([ids])).last_hidden_state[0].mean(0).numpy() for ids in texts]


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "modernbert", "t5"])
def test_texts_alone_and_together_with_every_pooling(client, tmp_path, model_type):
    pooling = modules.Pooling(WIDTH, MODES, include_prompt=False)
    folder = save_sentence_transformer(tmp_path, pooling, model_type=model_type, **PROMPTS)
    edit(folder, "tokenizer_config.json", model_max_length=POSITIONS - 2)
    encoder, want = Encoder(client, folder, traced=True), encode(folder)
    assert_within(encoder.embed(TEXTS), want, TRACED)
    for place in (0, -1):
        assert_within(encoder.embed([TEXTS[place]]), want[[place]], TRACED)
    assert_within(encoder.embed(TEXTS, prompt=""), encode(folder, prompt=""), TRACED)


def test_packed_program_takes_tokens_and_lengths(client, tmp_path):
    folder = save_transformer(tmp_path, "modernbert")
    texts = [[5], list(range(2, 30)), [9, 8, 7]]
    inputs, lengths = {"tokens": [x for ids in texts for x in ids]}, [*map(len, texts)]
    program = Encoder(client, folder).program
    got = client.run(program, inputs, lengths=lengths)["embeddings"]
    assert_within(got, means(transformers.AutoModel.from_pretrained(folder), texts), TRACED)
    with fails("INVALID_ARGUMENT", POSITIONS):
        client.run(program, {"tokens": [5] * (POSITIONS + 1)})


def test_padded_program_takes_what_the_tokenizer_gives(client, tmp_path):
    folder = save_transformer(tmp_path, "mpnet")
    texts = ["ship", "Bread rises, ship!"]
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    inputs = {name: np.int32(batch[name]) for name in ("input_ids", "attention_mask")}
    got = client.run(Encoder(client, folder).program, inputs)["embeddings"]
    assert_within(got, encode(folder, texts), TRACED)


def test_texts_of_several_lengths_share_a_request(client, tmp_path, monkeypatch):
    encoder = Encoder(client, save_transformer(tmp_path, "mpnet"))
    shapes, make = [], _compute.run_request

    def recording(program, inputs, options):
        shapes.append(inputs["input_ids"].shape)
        return make(program, inputs, options)

    monkeypatch.setattr(_compute, "run_request", recording)
    encoder.embed([[5] * length for length in (1, 37, 9, 16)])
    assert shapes == [(3, 16), (1, POSITIONS - 2)]


def test_model_that_sees_its_padding_gets_none(client, tmp_path):
    folder = save_transformer(tmp_path, "convbert", embedding_size=WIDTH)
    texts = [[5, 6, 7], list(range(2, 13)), [9, 8, 7]]
    want = means(transformers.AutoModel.from_pretrained(folder), texts)
    assert_within(Encoder(client, folder).embed(texts), want, TRACED)


@pytest.mark.parametrize("inputs", [["input_ids"], ["input_ids", "token_type_ids"]])
def test_types_of_zero_are_not_the_same_as_none(client, tmp_path, inputs):
    folder = save_transformer(tmp_path, "gpt2", num_hidden_layers=1)
    edit(folder, "tokenizer_config.json", model_input_names=[*inputs, "attention_mask"])
    assert_within(Encoder(client, folder).embed(TEXTS), encode(folder), TRACED)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"is_causal": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
    ids=str,
)
def test_language_model_embeds_causally_or_not(client, tmp_path, model_type, settings):
    folder = save_transformer(tmp_path, model_type, "AutoModelForCausalLM", **settings)
    assert_within(Encoder(client, folder).embed(TEXTS), encode(folder), TRACED)


def test_bart_runs_its_decoder_too(client, tmp_path):
    sizes = {"decoder_layers": 1, "encoder_layers": 1, "decoder_ffn_dim": 8, "encoder_ffn_dim": 8}
    folder = save_transformer(tmp_path, "bart", decoder_attention_heads=2, **sizes)
    assert_within(Encoder(client, folder).embed(TEXTS), encode(folder), TRACED)


def test_text_is_cut_where_the_folder_says_or_refused(client, tmp_path):
    folder = save_sentence_transformer(tmp_path, model_type="mpnet")
    assert Encoder(client, folder).max_tokens == POSITIONS - 2
    encoder = Encoder(client, edit(folder, "sentence_bert_config.json", max_seq_length=50))
    with fails("INVALID_ARGUMENT", "50 tokens", POSITIONS - 2):
        encoder.embed([PROSE * 9])
    with fails("INVALID_ARGUMENT", "text 1 has no tokens"):
        encoder.embed([[5], []])


def test_quantized_as_it_loads(client, tmp_path):
    folder = save_transformer(tmp_path, "modernbert")
    got = Encoder(client, folder, quantize="q8_0").embed(TEXTS)
    assert "q8_0" in {weight.dtype for weight in client.weights()}
    assert_within(got, encode(folder), 1e-3)


def test_folders_code_is_never_run(client, tmp_path):
    folder = save_transformer(tmp_path, "modernbert")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    got = Encoder(client, edit(folder, "config.json", **own)).embed(TEXTS)
    assert_within(got, encode(folder), TRACED)
    with fails("UNIMPLEMENTED", "auto_map"):
        Encoder(client, edit(folder, "config.json", architectures=["Model"])).embed(TEXTS)
    assert not (tmp_path / "ran").exists()


def test_tensor_that_the_model_does_not_take_is_refused(client, tmp_path):
    folder = edit(save_transformer(tmp_path, "mpnet"), "config.json", num_hidden_layers=1)
    with fails("UNIMPLEMENTED", "encoder.layer.1."):
        Encoder(client, folder)
    assert client.weights() == []


@pytest.mark.parametrize("model_type", ["electra", "modernbert", "deberta-v2", "qwen3"])
def test_traced_cross_encoder(client, tmp_path, model_type):
    folder = save_transformer(tmp_path, model_type, CLASSIFIER, num_labels=1)
    theirs = sentence_transformers.CrossEncoder(str(folder), device="cpu")
    want = theirs.predict([("ship", text) for text in TEXTS], activation_fn=torch.nn.Identity())
    assert_within(Reranker(client, folder).score("ship", TEXTS), want, TRACED)
    with fails("INVALID_ARGUMENT", "cross-encoder"):
        Encoder(client, folder)


@pytest.mark.parametrize("model_type", ["mpnet", "modernbert"])
def test_traced_in_f16_is_within_its_rounding(client, tmp_path, model_type):
    folder = save_sentence_transformer(tmp_path, modules.Pooling(WIDTH), model_type=model_type)
    edit(folder, "tokenizer_config.json", model_max_length=POSITIONS - 2)
    got = Encoder(client, folder, dtype="f16").embed(TEXTS)
    assert {weight.dtype for weight in client.weights()} == {"f16"}
    assert_within(got, encode(folder), 1e-4)
