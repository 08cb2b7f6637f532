"""PyTorch tensors as operands, and offloading a module's layers."""

import copy
import importlib
import io
import signal

import numpy as np
import pytest

import ballast
from ballast import _quantize
from checks import EXACT, LINEAR, assert_within, fails


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def offload(torch):
    return importlib.import_module("ballast.torch").offload


def mlp(torch):
    nn = torch.nn
    shared = nn.Linear(64, 64, bias=False)
    return nn.Sequential(nn.Linear(20, 64), nn.Sequential(nn.GELU(), shared), shared).eval()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_in_give_tensors_out(client, torch, dtype):
    x = torch.randn(3, 5, dtype=getattr(torch, dtype), requires_grad=True).T
    torch.testing.assert_close(client.elementwise("neg", x), -x, rtol=0, atol=0)
    torch.testing.assert_close(client.top_k(x, 2)[0], x.topk(2).values, rtol=0, atol=0)
    client.upload("w", x)
    np.testing.assert_array_equal(client.dequantize("w"), x.detach().float())


def test_attention_agrees_with_pytorchs(client, torch):
    q, k, v = torch.randn(3, 2, 4, 19, 64)
    mask = torch.rand(19, 19) < 0.8
    want = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask
    )
    assert_within(client.attention(q, k, v, mask=mask).numpy(), want.numpy(), EXACT)


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0"])
def test_offloaded_module_computes_the_same(client, torch, offload, quantize):
    remote, x = mlp(torch), torch.randn(2, 7, 20)
    local = copy.deepcopy(remote).double().requires_grad_(False)
    if quantize:
        rounded = _quantize.dequantize(_quantize.quantize(local[2].weight.numpy(), quantize))
        local[2].weight.copy_(torch.from_numpy(rounded))
    assert offload(remote, client, quantize) is remote
    assert list(remote.parameters()) == []
    assert sorted(w.dtype for w in client.weights()) == ["f32", "f32", quantize or "f32"]
    want = local(x.double()).numpy()
    assert_within(remote(x).numpy(), want, LINEAR if quantize else EXACT)


def test_second_offload_sends_no_data(client, torch, offload, monkeypatch):
    module = mlp(torch)
    twin = copy.deepcopy(module)
    offload(module, client)
    monkeypatch.delattr(ballast._weights, "_upload_messages")
    x = torch.randn(20)
    assert torch.equal(offload(twin, client)(x), module(x))


def test_transformer_layer_does_not_bypass_its_remote_layers(client, torch, offload):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        want = layer(x)
        with pytest.warns(UserWarning, match="self_attn"):
            offload(layer, client)
        assert_within(layer(x).numpy(), want.numpy(), EXACT)
    assert client.last_reply is not None


def test_lone_layer_is_returned_and_has_no_gradient(client, torch, offload):
    remote = offload(local := torch.nn.Linear(4, 2), client)
    assert len(list(local.parameters())) == 2
    with pytest.raises(RuntimeError, match="no gradient"):
        remote(torch.ones(4, requires_grad=True)).sum().backward()


def test_failed_offload_leaves_the_module_local(client, torch, offload):
    module = mlp(torch)
    module[2].weight.data[0, 0] = float("inf")
    with fails("INVALID_ARGUMENT", "q8_0", "inf"):
        offload(module, client, "q8_0")
    assert type(module[0]) is torch.nn.Linear


def assert_same(got, want, bound=EXACT):
    assert got.dtype == want.dtype
    assert_within(got.detach().float().numpy(), want.detach().float().numpy(), bound)


def test_hooks_keep_running_and_can_be_removed(client, torch, offload):
    module, x = mlp(torch), torch.randn(3, 20)
    plain, first = module(x), module[0]
    handles = [
        first.register_forward_pre_hook(lambda _, args: (args[0] + 1,)),
        first.register_forward_hook(lambda layer, _, y: y.mul_(2 if layer is first else 1)),
        module[2].register_forward_hook(lambda *all: -all[-1], with_kwargs=True),
    ]
    hooked = module(x)
    assert_same(offload(module, client)(x), hooked)
    for handle in handles:
        handle.remove()
    assert_same(module(x), plain)


def own_forward(torch, layer):
    layer.forward = lambda x: torch.nn.functional.linear(x, layer.weight).tanh()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "alter",
    [
        lambda torch, layer: torch.nn.utils.weight_norm(layer),
        lambda torch, layer: torch.nn.utils.spectral_norm(layer),
        lambda torch, layer: torch.nn.utils.parametrizations.weight_norm(layer),
        lambda _, layer: importlib.import_module("torch.nn.utils.prune").l1_unstructured(
            layer, "bias", 0.5
        ),
        own_forward,
    ],
)
def test_layer_that_computes_something_else_stays_local_and_is_named(client, torch, offload, alter):
    module, trained, x = mlp(torch), mlp(torch), torch.randn(3, 20)
    for each in (module, trained):
        alter(torch, each[0])
    module.load_state_dict(trained.state_dict())
    with pytest.warns(UserWarning, match=r"offload left 2\d% of the weights local: 0"):
        offload(module, client)
    assert_same(module(x), trained(x))
    assert len(client.weights()) == 1


def test_weight_that_is_tied_to_a_local_one_follows_it(client, torch, offload):
    nn = torch.nn
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9), nn.Linear(9, 4))
    module[2].weight = module[0].weight
    module[3].weight = nn.Parameter(module[0].weight.data.T)
    with pytest.warns(UserWarning, match=r"0 \(Embedding\); 2, 3 \(tied"):
        offload(module, client)
    assert [type(each) is nn.Linear for each in module[1:]] == [False, True, True]


NEEDS_WEIGHTS = {
    "read": lambda torch, m: torch.nn.functional.linear(torch.ones(20), m[0].weight),
    "read in a list": lambda torch, m: torch.cat([torch.ones(1), m[0].bias]),
    "convert": lambda _, m: m[0].weight.to("cpu"),
    "merge": lambda _, m: m[0].weight.data.add_(1),
    "initialize": lambda torch, m: torch.nn.init.zeros_(m[0].bias),
    "assign data": lambda torch, m: setattr(m[0].weight, "data", torch.ones(64, 20)),
    "assign": lambda torch, m: setattr(m[0], "bias", torch.nn.Parameter(torch.ones(64))),
    "state_dict": lambda _, m: m.state_dict(),
    "load": lambda torch, m: m[0].load_state_dict({"bias": torch.ones(64)}, strict=False),
    "pickle": lambda torch, m: torch.save(m, io.BytesIO()),
    "double": lambda torch, m: m(torch.ones(20).double()),
}


@pytest.mark.parametrize("use", NEEDS_WEIGHTS)
def test_what_needs_the_weights_fails_by_name_and_changes_nothing(client, torch, offload, use):
    module, x = mlp(torch), torch.randn(3, 20)
    want = module(x)
    offload(module, client)
    with pytest.raises(RuntimeError, match="offload has moved the weights of 0 "):
        NEEDS_WEIGHTS[use](torch, module)
    assert_same(module(x), want)


def test_refused_state_dict_overwrites_no_local_layer(client, torch, offload):
    module = offload(mlp(torch), client, skip="0")
    before = module[0].weight.clone()
    with pytest.raises(RuntimeError, match="offload"):
        module.load_state_dict(mlp(torch).state_dict(), strict=False)
    assert torch.equal(module[0].weight, before)
    with fails("INVALID_ARGUMENT", "'head'"):
        offload(module, client, skip=["head"])


def test_training_does_not_pass_over_a_first_layer(client, torch, offload):
    module = offload(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)), client)
    with pytest.raises(RuntimeError, match="no gradient: offload"):
        module(torch.ones(4)).sum().backward()


def test_copies_conversions_and_autocast_give_the_local_dtype(client, torch, offload):
    local, x = mlp(torch), torch.randn(3, 20)
    remote = copy.deepcopy(offload(copy.deepcopy(local), client))
    assert_same(remote(x), local(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(remote(x), local(x), 1e-4)
    assert_same(remote.half()(x.half()), local.half()(x.half()), LINEAR)
    weight = remote[0].weight
    assert (weight.shape, weight.dtype, x.to(weight).dtype) == ((64, 20), torch.half, torch.half)


@pytest.mark.filterwarnings("ignore:offload left")
def test_adapter_is_applied_and_never_lost(client, torch, offload, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 9}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    tokens = torch.tensor([[1, 5, 3]])
    want = model(tokens).logits
    offload(model, client)
    for lose in (model.merge_and_unload, lambda: base.save_pretrained(tmp_path)):
        with pytest.raises(RuntimeError, match="offload"):
            lose()
    assert_same(model(tokens).logits, want)


@pytest.mark.parametrize(
    ("model_type", "named"), [("gpt2", r"c_attn.*\(Conv1D\)"), ("mixtral", r"experts.*Experts\)")]
)
def test_weights_that_are_no_linears_are_said_to_stay(client, torch, offload, model_type, named):
    pytest.importorskip("transformers")
    model = importlib.import_module("tiny_architectures").tiny_model(model_type, "AutoModel")
    tokens = torch.tensor([[1, 5, 3]])
    want = model(tokens).last_hidden_state
    with pytest.warns(UserWarning, match=rf"offload left \d+% of the weights local: .*{named}"):
        offload(model, client)
    assert_same(model(tokens).last_hidden_state, want)


def test_each_model_has_a_prefix_of_its_own(client, torch, offload):
    for _ in range(2):
        offload(mlp(torch), client)
    prefixes = {weight.name.rpartition("/")[0] for weight in client.weights()}
    assert [prefix.partition("-")[0] for prefix in prefixes] == ["torch/Sequential"] * 2


def test_offloaded_module_carries_on_after_a_restart(start_server, torch, offload):
    server, module, x = start_server(), mlp(torch), torch.randn(3, 20)
    with ballast.Client(server.address) as client:
        want = offload(module, client, "q8_0")(x)
        server.stop(signal.SIGKILL)
        start_server(listen=server.address)
        assert torch.equal(module(x), want)
