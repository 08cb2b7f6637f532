"""Scores of small random cross-encoders, against sentence-transformers."""

import pytest

from ballast.models import Reranker
from checks import EXACT, assert_within, fails
from tiny_encoders import (
    POSITIONS,
    PROSE,
    TEXTS,
    edit,
    save_as_cross_encoder,
    save_sentence_transformer,
    save_transformer,
    sentence_transformers,
    torch,
)

CLASSIFIER = "AutoModelForSequenceClassification"
INPUTS = ["input_ids", "attention_mask"]


def save_cross_encoder(folder, model_type="bert", labels=1):
    save_transformer(folder, model_type, CLASSIFIER, num_labels=labels)
    return edit(folder, "tokenizer_config.json", model_max_length=POSITIONS - 2)


def assert_as_theirs(reranker, folder, query):
    theirs = sentence_transformers.CrossEncoder(str(folder), device="cpu")
    want = theirs.predict([(query, text) for text in TEXTS], activation_fn=torch.nn.Identity())
    assert_within(reranker.score(query, TEXTS), want, EXACT)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_score_is_the_logit_of_the_pair_cut_longest_first(client, tmp_path, model_type):
    folder = save_cross_encoder(tmp_path, model_type)
    reranker = Reranker(client, folder, batch_tokens=60)
    for query in ("ship", "", PROSE * 3):
        assert_as_theirs(reranker, folder, query)
    assert reranker.score("ship", []).shape == (0,)


def test_saved_length_and_prompt_apply(client, tmp_path):
    prompts = {"prompts": {"ask": "query: "}, "default_prompt_name": "ask"}
    save_as_cross_encoder(
        save_cross_encoder(tmp_path / "plain"), tmp_path, max_length=20, **prompts
    )
    reranker = Reranker(client, tmp_path)
    assert reranker.max_tokens == 20
    assert_as_theirs(reranker, tmp_path, "ship")


def test_types_reach_the_model_only_if_the_tokenizer_gives_them(client, tmp_path):
    folder = edit(save_cross_encoder(tmp_path), "tokenizer_config.json", model_input_names=INPUTS)
    assert_as_theirs(Reranker(client, folder), folder, "ship")


def test_what_gives_no_single_score_is_refused(client, tmp_path):
    with fails("INVALID_ARGUMENT", "SentenceTransformer", "Encoder"):
        Reranker(client, save_sentence_transformer(tmp_path / "a"))
    with fails("INVALID_ARGUMENT", "3 labels"):
        Reranker(client, save_cross_encoder(tmp_path / "b", labels=3))
    assert client.weights() == []
    reranker = Reranker(client, save_cross_encoder(tmp_path / "c"))
    with fails("INVALID_ARGUMENT", "list"):
        reranker.score("ship", "one document")
    with fails("INVALID_ARGUMENT", "NoneType"):
        reranker.score("ship", [None])
