"""`with_hooks`, against the small decoders in float64."""

import numpy as np
import pytest

import ballast
import reference
from ballast import SEQUENCES, TOKENS
from ballast.models import CausalLM
from checks import EXACT, assert_within, fails, normal
from tiny_adapters import Lora
from tiny_models import LAYERS, WIDTH, Decoder, logits_by_steps

PROMPT = list(range(3, 90, 7))
TINY = Decoder()
VECTOR = normal(np.random.default_rng(0), WIDTH)


class Hooked(Decoder):
    """`changes` has functions of some layers' residual streams. `seen` gets every layer's."""

    def __init__(self, changes=None) -> None:
        self.changes, self.seen = changes or {}, {}
        super().__init__()

    def _norm(self, x, name):
        """The stream is changed in place, at the first norm after a layer."""
        layers = {f"blk.{n}.attn_norm": n - 1 for n in range(1, LAYERS)} | {
            "output_norm": LAYERS - 1
        }
        if name in layers:
            x[:] = self.changes.get(layers[name], lambda h: h)(x)
            self.seen[layers[name]] = x.copy()
        return super()._norm(x, name)


@pytest.fixture(params=["whole", "split"])
def lm(request, client, start_server, tmp_path):
    path = TINY.write(tmp_path / "m.gguf")
    if request.param == "whole":
        client.upload("my/vector", VECTOR, private=True)
        yield CausalLM(client, path, cache_dtype="f32", chunk_tokens=5)
        return
    devices = ["cpu:0", "cpu:1"]
    with ballast.Client(start_server(devices=",".join(devices)).address) as both:
        both.upload("my/vector", VECTOR, device=devices, private=True)
        yield CausalLM(both, path, device=devices, cache_dtype="f32", chunk_tokens=5)


def read(name):
    return lambda p, h: p.output(**{name: h})


def test_steering_any_layer_changes_that_model_alone(lm):
    assert lm.layer_count == LAYERS
    for layer in range(-1, LAYERS):
        steered = lm.with_hooks({layer: lambda p, h: h + "my/vector"})
        want = Hooked({layer % LAYERS: lambda h: h + VECTOR})
        assert_within(logits_by_steps(steered, PROMPT), want.logits(PROMPT), EXACT)
        assert [*steered.generate(PROMPT, 6, stop=())] == want.greedy(PROMPT, 6)
    assert_within(lm.logits(PROMPT), TINY.logits(PROMPT), EXACT)


def test_outputs_have_a_row_for_each_token_that_was_read(lm):
    reader, want = lm.with_hooks({0: read("first"), 1: read("last")}), Hooked()
    text = reader.generate(PROMPT, 5, stop=())
    tokens = [*PROMPT, *text]
    logits = want.logits(tokens[:-1])
    several = reader.generate([PROMPT[:3], PROMPT], 5, stop=())
    for outputs in text.outputs, several[1].outputs, reader.outputs(tokens[:-1]):
        assert outputs.keys() == {"first", "last"}
        assert_within(outputs["first"], want.seen[0], EXACT)
        assert_within(outputs["last"], want.seen[1], EXACT)
    assert_within(reader.outputs(tokens[:-1], logits=True)["logits"], logits, EXACT)
    assert_within(reader.logits(tokens[:-1]), logits, EXACT)


def test_texts_of_unequal_length_get_their_own_rows_of_any_output(lm):
    def heads(p, h):
        p.output(each=h.reshape(-1, 16), last=p.pool("last", h).reshape(-1, 16))
        p.output(fixed=p.constant(VECTOR) * 2)

    prompts, want = [PROMPT[:1], PROMPT[:3]], Hooked()
    texts = lm.with_hooks({0: heads}).generate(prompts, 3, stop=())
    for prompt, text in zip(prompts, texts, strict=True):
        want.logits([*prompt, *text.tokens[:-1]])
        assert_within(text.outputs["each"], want.seen[0].reshape(-1, 16), EXACT)
        assert_within(text.outputs["last"], want.seen[0][-3:].reshape(-1, 16), EXACT)
        assert np.array_equal(text.outputs["fixed"], np.tile(2 * VECTOR, 3))


def test_hooks_take_inputs_and_run_in_the_order_given(lm):
    def steer(p, h):
        return h + p.input("direction", "f32", (SEQUENCES, WIDTH))

    model = lm.with_hooks({0: steer}).with_hooks({0: lambda p, h: h * h.shape[1] ** -0.25})
    for direction in VECTOR, -VECTOR:
        want = Hooked({0: lambda h, d=direction: (h + d) * WIDTH**-0.25})
        inputs = {"direction": direction[None]}
        assert_within(model.logits(PROMPT, inputs=inputs), want.logits(PROMPT), EXACT)
        for text in model.generate([PROMPT] * 2, 4, stop=(), inputs=inputs):
            assert text.tokens == want.greedy(PROMPT, 4)
    with fails("INVALID_ARGUMENT", "direction"):
        model.logits(PROMPT)


def test_each_prompt_may_have_its_own_row_of_an_input(lm):
    model = lm.with_hooks({0: lambda p, h: h + p.input("by", "f32", (SEQUENCES, 1)) * "my/vector"})
    prompts, strengths = [PROMPT, PROMPT[:1], PROMPT], [2.0, 0.5, -1.0]
    texts = model.generate(prompts, 4, n=2, stop=(), inputs={"by": [[by] for by in strengths]})
    for index, (prompt, by) in enumerate(zip(prompts, strengths, strict=True)):
        want = Hooked({0: lambda h, by=by: h + by * VECTOR}).greedy(prompt, 4)
        assert texts[2 * index].tokens == texts[2 * index + 1].tokens == want
    for rows in [[1], [2]], 1.0:
        with fails("INVALID_ARGUMENT", "one for each prompt"):
            model.generate(prompts, inputs={"by": rows})


def test_an_input_without_axes_may_be_a_number(lm):
    model = lm.with_hooks({0: lambda p, h: h * p.input("by", "f32", ())})
    for by in 0.25, -2:
        want = Hooked({0: lambda h, by=by: h * by})
        assert_within(model.logits(PROMPT, inputs={"by": by}), want.logits(PROMPT), EXACT)
        assert [*model.generate(PROMPT, 4, stop=(), inputs={"by": by})] == want.greedy(PROMPT, 4)


def test_a_hook_may_replace_the_stream(lm, rng):
    patch = normal(rng, len(PROMPT), WIDTH)
    by_position = lm.with_hooks(
        {0: lambda p, h: p.index_select(p.constant(patch), p.positions(), axis=0) + h * 0}
    )
    by_input = lm.with_hooks({0: lambda p, h: p.input("patch", "f32", (TOKENS, WIDTH))})
    want = Hooked({0: lambda h: patch[: len(h)]}).logits(PROMPT)
    assert_within(by_position.logits(PROMPT), want, EXACT)
    assert_within(by_input.logits(PROMPT, inputs={"patch": patch}), want, EXACT)


def test_a_lens_uses_the_head_with_its_adapter_at_any_layer(lm):
    lora = Lora(TINY, targets="output")
    tuned = lm.with_adapter(lora.tensors(), lora.config)
    want = lora.merged(into=Hooked())
    logits = want.logits(PROMPT)
    early = reference.normalize("rms", want.seen[0], 1e-5, want.tensors["output_norm.weight"])
    for layer, lens in enumerate([early @ want.tensors["output.weight"].T, logits]):
        model = tuned.with_hooks({layer: lambda p, h: p.output(lens=tuned.unembed(p, h))})
        assert_within(model.outputs(PROMPT)["lens"], lens, EXACT)


def test_the_stream_keeps_its_dtype(client, tmp_path):
    lm = CausalLM(client, TINY.write(tmp_path / "m.gguf"), dtype="f16")
    model = lm.with_hooks({0: lambda p, h: h + VECTOR}).with_hooks({0: read("h")})
    outputs = model.outputs(PROMPT, logits=True)
    assert outputs["h"].dtype == np.float16
    assert_within(outputs["logits"], Hooked({0: lambda h: h + VECTOR}).logits(PROMPT), 1e-4)


def test_a_slip_in_a_hook_is_explained(client, tmp_path):
    lm = CausalLM(client, TINY.write(tmp_path / "m.gguf"))
    for hooks, quoted in [
        ({LAYERS: read("h")}, f"{LAYERS} layers"),
        ({"0": read("h")}, "'0'"),
        ({0: "my/vector"}, "not a function"),
        ([read("h")], "dict"),
        ({0: lambda p, h: VECTOR}, "ndarray"),
        ({0: read("next")}, "'next'"),
    ]:
        with fails("INVALID_ARGUMENT", quoted):
            lm.with_hooks(hooks)
    with fails("INVALID_ARGUMENT", "reshape"):
        lm.with_hooks({0: lambda p, h: h[:, :8]}).logits(PROMPT)
    with fails("NOT_FOUND", "my/typo"):
        lm.with_hooks({0: lambda p, h: h + "my/typo"}).logits(PROMPT)
    with fails("INVALID_ARGUMENT", "no hook"):
        lm.outputs(PROMPT)
