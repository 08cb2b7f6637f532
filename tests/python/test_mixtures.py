"""Mixtures of experts in each layout, against a reference that needs no PyTorch."""

import re

import numpy as np
import pytest

import ballast
import reference
from ballast import _quantize
from ballast.models import CausalLM
from checks import EXACT, LINEAR, assert_within, fails
from tiny_models import HIDDEN, WIDTH, Decoder, logits_by_steps

EXPERTS, CHOSEN = 4, 2
TOKENS = list(range(3, 90, 6))
_FOLDER_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class Mixtral(Decoder):
    """It has a tensor for each expert, until `stack`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        keys = {"expert_count": EXPERTS, "expert_used_count": CHOSEN, "feed_forward_length": HIDDEN}
        self.metadata = {f"llama.{key}": value for key, value in keys.items()} | self.metadata
        config = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
        self.config = {"model_type": "mixtral", **config, **self.config}

    def stack(self) -> "Mixtral":
        for first in [name for name in self.stored if name.endswith(".0.weight")]:
            stem = first.removesuffix(".0.weight")
            each = [self.stored.pop(f"{stem}.{expert}.weight") for expert in range(EXPERTS)]
            self.stored[f"{stem}_exps.weight"] = np.stack(each)
        return self

    def _feed_forward(self, x, name):
        t = self.tensors
        chances = reference.softmax(t.linear(x, f"{name}_gate_inp", EXPERTS))
        chances[chances < np.sort(chances)[:, [-CHOSEN]]] = 0
        y = 0
        for expert, share in enumerate(chances.T / chances.sum(-1)):
            gate, up = (t.linear(x, f"{name}_{part}.{expert}", HIDDEN) for part in ("gate", "up"))
            hidden = gate * reference.sigmoid(gate) * up
            y += share[:, None] * t.linear(hidden, f"{name}_down.{expert}", WIDTH)
        return y

    def _in_folder(self, name, tensor):
        if not (found := re.fullmatch(r"blk\.(\d)\.ffn_(gate_inp|(\w+)\.(\d))\.weight", name)):
            return super()._in_folder(name, tensor)
        part = f"experts.{found[4]}.{_FOLDER_NAMES[found[3]]}" if found[3] else "gate"
        return f"model.layers.{found[1]}.block_sparse_moe.{part}.weight", tensor


def test_each_layout_has_the_same_logits(client, tmp_path):
    tiny = Mixtral()
    paths = [tiny.write_folder(tmp_path / "m"), tiny.write(tmp_path / "apart.gguf")]
    paths.append(tiny.stack().write(tmp_path / "stacked.gguf"))
    for layer in range(2):
        halves = [tiny.stored.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tiny.stored[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    paths.append(tiny.write(tmp_path / "joined.gguf"))
    for path in paths:
        model = CausalLM(client, path, cache_dtype="f32", traced=False)
        assert_within(logits_by_steps(model, TOKENS), tiny.logits(TOKENS), EXACT)
        assert list(model.generate(TOKENS, 4)) == tiny.greedy(TOKENS, 4)


def test_quantizing_spares_the_routers(client, tmp_path):
    tiny = Mixtral()
    model = CausalLM(client, tiny.write_folder(tmp_path), quantize="q8_0", cache_dtype="f32")
    for name, tensor in tiny.tensors.items():
        if tensor.ndim == 2 and "gate_inp" not in name:
            tiny.tensors[name] = _quantize.dequantize(_quantize.quantize(tensor, "q8_0"))
    assert_within(logits_by_steps(model, TOKENS), tiny.logits(TOKENS), 10 * LINEAR)
    floats = [w.name for w in client.weights() if len(w.shape) == 2 and w.dtype == "f32"]
    assert [name.endswith("moe.gate.weight") for name in floats] == [True, True]


def test_activations_may_have_16_bits(client, tmp_path):
    tiny = Mixtral()
    model = CausalLM(client, tiny.stack().write(tmp_path / "m.gguf"), dtype="f16")
    assert_within(model.logits(TOKENS[:4]), tiny.logits(TOKENS[:4]), 1e-4)


def test_mixture_is_split_like_any_model(start_server, tmp_path):
    tiny = Mixtral()
    with ballast.Client(start_server(devices="cpu:0,cpu:1").address) as client:
        model = CausalLM(client, tiny.write_folder(tmp_path), device=["cpu:0", "cpu:1"])
        assert_within(logits_by_steps(model, TOKENS), tiny.logits(TOKENS), EXACT)
        assert {w.device for w in client.weights() if ".layers.1." in w.name} == {"cpu:1"}


@pytest.mark.parametrize(
    ("key", "value", "code", "named"),
    [
        ("expert_used_count", 5, "INVALID_ARGUMENT", "5 of 4 experts"),
        ("expert_used_count", 0, "INVALID_ARGUMENT", "expert_used_count"),
        ("expert_count", 3, "INVALID_ARGUMENT", "ffn_gate_inp"),
        ("expert_count", 2**31, "UNIMPLEMENTED", "1024"),
        ("expert_gating_func", 2, "UNIMPLEMENTED", "expert_gating_func"),
        ("expert_shared_count", 1, "UNIMPLEMENTED", "expert_shared_count"),
    ],
)
def test_routing_that_cannot_be_applied_is_named(client, tmp_path, key, value, code, named):
    with fails(code, named):
        CausalLM(client, Mixtral(metadata={f"llama.{key}": value}).write(tmp_path / "m.gguf"))
    assert client.weights() == []


def test_expert_that_is_missing_or_left_over_is_named(client, tmp_path):
    tiny = Mixtral()
    tiny.stored["blk.1.ffn_up.4.weight"] = tiny.stored["blk.1.ffn_up.3.weight"]
    with fails("UNIMPLEMENTED", "blk.1.ffn_up.4.weight"):
        CausalLM(client, tiny.write(tmp_path / "more.gguf"))
    del tiny.stored["blk.1.ffn_up.3.weight"]
    with fails("INVALID_ARGUMENT", "blk.1.ffn_up.3.weight"):
        CausalLM(client, tiny.write(tmp_path / "fewer.gguf"))
