"""Whatever a sentence-transformers folder says is applied as that library does, or is refused."""

import json

import numpy as np
import pytest

from ballast.models import Encoder
from checks import EXACT, assert_within, fails
from tiny_encoders import (
    POSITIONS,
    TEXTS,
    WIDTH,
    edit,
    encode,
    save_as_cross_encoder,
    save_sentence_transformer,
    save_transformer,
    sentence_transformers,
    torch,
    transformers,
)

modules = sentence_transformers.sentence_transformer.modules
PROMPTS = {"prompts": {"query": "query: ", "ship": "A ship "}, "default_prompt_name": "query"}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def assert_as_theirs(client, folder, **options):
    encoder, want = Encoder(client, folder), encode(folder, **options)
    assert encoder.width == want.shape[1]
    assert_within(encoder.embed(TEXTS, **options), want, EXACT)


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForMaskedLM"])
@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_plain_folder_of_each_family(client, tmp_path, model_type, auto):
    folder = save_transformer(tmp_path, model_type, auto)
    assert_as_theirs(client, edit(folder, "tokenizer_config.json", model_max_length=POSITIONS - 2))


ADDED = {"99": {"content": "ses", "normalized": True, "special": False}}
SETTINGS = [
    ("bert", "tokenizer_config.json", {"model_max_length": 9}),
    ("bert", "tokenizer_config.json", {"model_max_length": 10**30}),
    ("bert", "tokenizer_config.json", {"truncation_side": "left"}),
    ("bert", "tokenizer_config.json", {"do_lower_case": False}),
    ("bert", "tokenizer_config.json", {"strip_accents": False, "tokenize_chinese_chars": False}),
    ("bert", "tokenizer_config.json", {"split_special_tokens": True}),
    ("bert", "tokenizer_config.json", {"cls_token": "[MASK]"}),
    ("bert", "tokenizer_config.json", {"added_tokens_decoder": ADDED}),
    ("bert", "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ("bert", "tokenizer_config.json", {"tokenizer_class": "MPNetTokenizer"}),
    ("bert", "special_tokens_map.json", {"sep_token": {"content": "[MASK]"}}),
    ("bert", "added_tokens.json", {"ses": 99}),
    ("roberta", "tokenizer_config.json", {"add_prefix_space": True}),
    ("xlm-roberta", "tokenizer_config.json", {"add_prefix_space": False}),
    ("roberta", "sentence_bert_config.json", {"do_lower_case": True}),
    ("bert", "sentence_bert_config.json", {"max_seq_length": 7}),
    ("bert", "sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": False}}),
    ("bert", "sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 6}}}),
    ("bert", "config_sentence_transformers.json", PROMPTS),
    ("bert", "config.json", {"is_decoder": True, "layer_norm_eps": 0.1, "hidden_act": "relu"}),
    ("distilbert", "config.json", {"layer_norm_eps": 0.1}),
]


@pytest.mark.parametrize(("model_type", "name", "changes"), SETTINGS, ids=str)
def test_setting_is_applied(client, tmp_path, model_type, name, changes):
    folder = save_sentence_transformer(tmp_path, model_type=model_type)
    edit(folder, "tokenizer_config.json", model_max_length=POSITIONS - 2)
    assert_as_theirs(client, edit(folder, name, **changes))


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_vocabulary_in_the_older_files(client, tmp_path, model_type):
    folder = edit(save_transformer(tmp_path, model_type), "tokenizer_config.json", max_length=1)
    edit(folder, "tokenizer_config.json", model_max_length=POSITIONS - 2)
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert_as_theirs(client, folder)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_and_without_the_prompt(client, tmp_path, include_prompt):
    pooling = modules.Pooling(WIDTH, tuple(reversed(MODES)), include_prompt)
    folder = save_sentence_transformer(tmp_path, pooling, **PROMPTS)
    for options in ({}, {"prompt_name": "ship"}, {"prompt": ""}):
        assert_as_theirs(client, folder, **options)
    with fails("INVALID_ARGUMENT", "'boat'", "ship"):
        Encoder(client, folder).embed(TEXTS, prompt_name="boat")


def test_old_layout_of_several_poolings(client, tmp_path):
    folder = save_sentence_transformer(tmp_path)
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}
    old = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False, **flags}
    (folder / "1_Pooling/config.json").write_text(json.dumps(old))
    assert_as_theirs(client, folder)


def test_modules_after_the_pooling_and_then_truncation(client, tmp_path):
    after = [
        modules.Pooling(WIDTH),
        modules.Dense(WIDTH, 24, use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(24),
        modules.Dense(24, 24, False, torch.nn.Identity(), use_residual=True),
        modules.Normalize(),
    ]
    folder = save_sentence_transformer(tmp_path, *after, truncate_dim=10)
    assert_as_theirs(client, folder)
    want = encode(folder, normalize_embeddings=True)
    assert_within(Encoder(client, folder, normalize=True).embed(TEXTS), want, EXACT)


REFUSED = [
    ("config.json", {"position_embedding_type": "relative_key"}),
    ("config.json", {"rotary_base": 1000}),
    ("config.json", {"auto_map": {"AutoModel": "own.Model"}}),
    ("config.json", {"hidden_act": "mish"}),
    ("tokenizer_config.json", {"word_tokenizer_type": "mecab"}),
    ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
    ("sentence_bert_config.json", {"transformer_task": "fill-mask"}),
    ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}),
    ("sentence_bert_config.json", {"modality_config": {"message": {"method": "forward"}}}),
    ("config_sentence_transformers.json", {"query_prefix": "[Q] "}),
    ("1_Pooling/config.json", {"pooling_mode": "median"}),
    ("1_Pooling/config.json", {"pooling_mode_attention": True}),
]


def test_what_is_not_understood_is_refused_by_name(client, tmp_path):
    folder = save_sentence_transformer(tmp_path)
    for name, changes in REFUSED:
        saved = (folder / name).read_bytes()
        with fails("UNIMPLEMENTED", name, *changes):
            Encoder(client, edit(folder, name, **changes))
        (folder / name).write_bytes(saved)
    with fails("UNIMPLEMENTED", "encoder.layer.1."):
        Encoder(client, edit(folder, "config.json", num_hidden_layers=1))
    assert client.weights() == []


def test_texts_that_would_go_through_a_chat_template_are_refused(client, tmp_path):
    saved = save_sentence_transformer(tmp_path)
    for folder in (saved, tmp_path / "plain"):
        (folder / "chat_template.jinja").write_text("query: {{ messages[0].content }}")
    assert_as_theirs(client, saved)
    with fails("UNIMPLEMENTED", "chat_template"):
        Encoder(client, tmp_path / "plain").embed(TEXTS)


def test_tokenizer_that_is_written_in_python(client, tmp_path):
    folder = save_transformer(tmp_path, vocab_size=384)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    transformers.ByT5Tokenizer().save_pretrained(folder)
    assert_as_theirs(client, folder)


@pytest.mark.parametrize("content", ["", "null", "[]", "{"])
def test_damaged_file_is_named(client, tmp_path, content):
    folder = save_sentence_transformer(tmp_path)
    for path in folder.rglob("*.json"):
        saved = path.read_bytes()
        path.write_text(content)
        with fails("INVALID_ARGUMENT", path.relative_to(folder)):
            Encoder(client, folder).embed(TEXTS)
        path.write_bytes(saved)


@pytest.mark.parametrize("name", ["1_Pooling/config.json", "modules.json"])
def test_missing_file_is_named(client, tmp_path, name):
    folder = save_sentence_transformer(tmp_path, modules.Pooling(WIDTH, "cls"))
    (folder / name).unlink()
    with fails("INVALID_ARGUMENT", name):
        Encoder(client, folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(client, tmp_path, encoding):
    folder = save_sentence_transformer(tmp_path, **PROMPTS)
    want = encode(folder)
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert_within(Encoder(client, folder).embed(TEXTS), want, EXACT)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_cross_encoder_is_told_apart(client, tmp_path, model_type):
    auto = "AutoModelForSequenceClassification"
    plain = save_transformer(tmp_path / "plain", model_type, auto, num_labels=1)
    save_as_cross_encoder(plain, tmp_path / "saved")
    labels = save_transformer(tmp_path / "labels", model_type, auto, num_labels=3)
    for folder in (
        plain,
        tmp_path / "saved",
        labels,
        edit(plain, "config.json", architectures=None),
    ):
        with fails("INVALID_ARGUMENT", "cross-encoder"):
            Encoder(client, folder)
    got = Encoder(client, labels, pooling="mean").embed(TEXTS[-1:])
    assert_within(got, encode(labels, TEXTS[-1:]), EXACT)


def test_program_takes_the_tokens_of_prompt_and_text(client, tmp_path):
    pooling = modules.Pooling(WIDTH, include_prompt=False)
    folder = save_sentence_transformer(tmp_path, pooling, model_type="roberta", **PROMPTS)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(["query: ship", "query: Bread."])
    inputs, lengths = {"tokens": np.concatenate(ids.input_ids).tolist()}, map(len, ids.input_ids)
    got = client.run(Encoder(client, folder).program, inputs, lengths=[*lengths])["embeddings"]
    assert_within(got, encode(folder, ["ship", "Bread."]), EXACT)
