"""PyTorch tensors as operands, and offloading a module's layers."""

import copy
import importlib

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
        assert_within(offload(layer, client)(x).numpy(), want.numpy(), EXACT)
    assert client.last_reply is not None


def test_lone_layer_is_returned_and_has_no_gradient(client, torch, offload):
    remote = offload(torch.nn.Linear(4, 2), client)
    with pytest.raises(RuntimeError, match="no gradient"):
        remote(torch.ones(4, requires_grad=True)).sum().backward()


def test_failed_offload_leaves_the_module_local(client, torch, offload):
    module = mlp(torch)
    module[2].weight.data[0, 0] = float("inf")
    with fails("INVALID_ARGUMENT", "q8_0", "inf"):
        offload(module, client, "q8_0")
    assert type(module[0]) is torch.nn.Linear
