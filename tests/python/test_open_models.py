"""An open model answers with the weights that it opened, or fails."""

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM
from checks import fails
from tiny_models import Decoder

PROMPT = [5, 17, 3, 90, 41]
LENGTH = 8
BASE, TUNED = Decoder(), Decoder(seed=1)


def text_of(model: CausalLM) -> list[int]:
    return list(model.generate(PROMPT, LENGTH))


def assert_is_replaced(client, model: CausalLM) -> None:
    def run_its_program() -> None:
        with client.workspace() as context:
            context.run(model.program, {"tokens": np.int32(PROMPT)})

    for use in (lambda: text_of(model), lambda: model.logits(PROMPT), run_its_program):
        with fails("FAILED_PRECONDITION", reason="weight_replaced"):
            use()


@pytest.fixture
def path(tmp_path):
    return BASE.write(tmp_path / "base.gguf")


@pytest.fixture
def model(client, path) -> CausalLM:
    client.load(path)
    return CausalLM(client, path, cache_dtype="f32")


def test_another_file_is_refused_or_fails_the_open_model(client, model, path, tmp_path):
    tuned = TUNED.write(tmp_path / "tuned.gguf")
    with fails("ALREADY_EXISTS", reason="name_taken"):
        client.load(tuned)
    assert text_of(CausalLM(client, tuned, cache_dtype="f32")) == TUNED.greedy(PROMPT, LENGTH)
    assert text_of(model) == BASE.greedy(PROMPT, LENGTH)

    client.load(tuned, replace=True)
    assert_is_replaced(client, model)
    client.load(path, replace=True)
    assert text_of(model) == BASE.greedy(PROMPT, LENGTH)


def test_upload_over_one_weight_fails_the_open_model(client, model):
    client.upload("output_norm.weight", np.ones_like(client.dequantize("output_norm.weight")))
    assert_is_replaced(client, model)


def test_new_version_of_a_file_never_meets_the_old_settings(client, model, path):
    newer = Decoder(seed=1, metadata={"llama.rope.freq_base": 9.0}, rope={"base": 9.0})
    newer.write(path.with_suffix(".new")).replace(path)
    assert text_of(model) == BASE.greedy(PROMPT, LENGTH)
    assert text_of(CausalLM(client, path, cache_dtype="f32")) == newer.greedy(PROMPT, LENGTH)
    assert_is_replaced(client, model)


def test_generation_outlasts_its_own_bytes_being_put_again(client, model, path):
    name = "output_norm.weight"
    tokens = model.generate(PROMPT, LENGTH)
    text = []
    for change in (
        lambda: path.chmod(0o600),
        lambda: BASE.write(path.with_suffix(".new")).replace(path),
        lambda: client.upload(name, client.dequantize(name)),
        lambda: client.delete(prefix=""),
    ):
        text.append(next(tokens))
        change()
        CausalLM(client, path, prefix="")
    assert text + list(tokens) == BASE.greedy(PROMPT, LENGTH)


def test_restart_onto_another_preload_fails_the_open_model(start_server, path):
    server = start_server(preload=f"m/={path}")
    with ballast.Client(server.address) as client:
        model = CausalLM(client, path)
        server.stop()
        TUNED.write(path)
        server.start()
        assert_is_replaced(client, model)
