"""What `ballast.torch.compile` and the backend of `torch.compile` promise."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import ballast
from checks import LINEAR, fails
from compiled import Function, assert_same, stirred, torch

nn, Dim = torch.nn, torch.export.Dim
compile = pytest.importorskip("ballast.torch").compile

BATCH = [{0: Dim("batch")}]


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def mlp():
    return stirred(nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64)))


def unlowerable():
    first, second = Function(torch.lgamma), Function(lambda x: x.cummax(0).values.digamma())
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(first), second).eval()


def test_a_call_is_one_request_and_sends_no_weights(client, monkeypatch):
    module, x = mlp(), torch.randn(7, 20)
    remote = compile(module, client, (x[:1],), BATCH)
    runs, run = [], client.run
    monkeypatch.setattr(client, "upload", None)
    monkeypatch.setattr(client, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    assert_same(remote(x), module(x))
    assert len(runs) == 1
    assert not remote.state_dict()


def test_equal_modules_share_their_weights_and_others_do_not(client):
    module, other, x = mlp(), mlp(), torch.randn(2, 20)
    first = compile(module, client, (x,))
    held = [(w.name, w.version) for w in client.weights()]
    compile(module, client, (x,), BATCH)
    assert [(w.name, w.version) for w in client.weights()] == held
    assert_same(compile(other, client, (x,))(x), other(x))
    assert_same(first(x), module(x))


def test_it_carries_on_after_a_restart(start_server):
    server, module, x = start_server(), mlp(), torch.randn(2, 20)
    with ballast.Client(server.address) as client:
        remote = compile(module, client, (x,))
        server.stop(signal.SIGKILL)
        server.start()
        assert_same(remote(x), module(x))


def test_threads_share_it(client):
    module, inputs = mlp(), [torch.randn(n, 20) for n in range(1, 9)]
    remote = compile(module, client, (inputs[1],), BATCH)
    with ThreadPoolExecutor(len(inputs)) as pool:
        assert_same([*pool.map(remote, inputs)], [*map(module, inputs)])


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0"])
def test_quantizing_rounds_the_linears_whose_rows_are_whole_blocks(client, quantize):
    module, x = mlp(), torch.randn(3, 20)
    remote = compile(module, client, (x,), quantize=quantize)
    (quantized,) = (w.name for w in client.weights() if w.dtype == quantize)
    module[2].weight.copy_(torch.from_numpy(client.dequantize(quantized)))
    assert_same(remote(x), module(x), LINEAR)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_module_in_16_bits_keeps_its_dtype(client, dtype):
    module, x = mlp().to(dtype), torch.randn(3, 20).to(dtype)
    got = compile(module, client, (x,))(x)
    assert all(w.dtype != "f32" for w in client.weights())
    assert_same(got, module.float()(x.float()).to(dtype), LINEAR)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_transformer_in_16_bits_rounds_no_more_than_pytorch(client, dtype):
    module = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval().to(dtype)
    x = torch.randn(3, 20, 64).to(dtype)
    got, theirs = compile(module, client, (x,))(x), module(x)
    want = module.float()(x.float())
    ours_error, their_error, least = (
        (y - want).square().sum() for y in (got, theirs, want.to(dtype))
    )
    assert 1.5 * least < ours_error < 1.5 * their_error


@pytest.mark.parametrize(("stride", "op"), [((4, 2), "linear"), ((2, 2), "convolution")])
def test_patches_in_16_bits_are_a_linear(client, stride, op):
    module, x = nn.Conv2d(4, 24, (4, 2), stride).half(), torch.randn(3, 4, 8, 6).half()
    remote = compile(module, client, (x,), [{0: torch.export.Dim("batch")}], "q8_0")
    assert {w.dtype for w in client.weights()} == {"f16"}
    client.run(remote._traces[0].program, {"input.0": x}, profile=True)
    assert op in [timing.op for timing in client.last_reply.profile]
    assert_same(remote(x), module.float()(x.float()).half(), LINEAR)


def steps(remote, method):
    return [step for step in remote._traces[0]._trace.steps if step.method == method]


def test_attention_that_is_spelled_out_is_one_op(client):
    def attend(q, k, v, bias, padding):
        return (bias + q @ k.mT / 3 + padding[:, None, None]).softmax(-1) @ v

    shapes = (3, 2, 5, 8), (3, 2, 7, 8), (3, 2, 7, 16), (2, 5, 7), (3, 7)
    inputs = tuple(torch.randn(shape) for shape in shapes)
    inputs[-1][1, 4:] = -torch.inf
    remote = compile(Function(attend), client, inputs)
    assert steps(remote, "attention") and not steps(remote, "matmul")
    assert_same(remote(*inputs), attend(*inputs))


@pytest.mark.parametrize(("least", "is_open"), [(0, False), (0, True), (1, False), (1, True)])
def test_a_mask_is_dropped_only_if_it_hides_nothing(client, least, is_open):
    def attend(x):
        seen = (torch.arange(x.shape[2]) >= least).expand(x.shape[2], -1)
        return nn.functional.scaled_dot_product_attention(x, x, x, seen)

    x = torch.randn(2, 2, 5, 8)
    remote = compile(Function(attend), client, (x,), [({2: Dim("n", min=2)},)] if is_open else None)
    assert ["mask" in step.options for step in steps(remote, "attention")] == [least > 0]
    assert_same(remote(x), attend(x))


class Structured(nn.Module):
    def forward(self, batch, scale=1.0, *, shift=None):
        y = batch["a"] * scale + batch["b"][0]
        return {"y": y if shift is None else y + shift, "more": (None, "text", y.shape[0], y)}


def test_it_takes_and_gives_what_the_module_does(client):
    module, (a, b, shift) = Structured(), torch.randn(3, 4, 2)
    remote = compile(module, client, ({"a": a, "b": [b]}, 2.0), example_kwargs={"shift": shift})
    batch = {"b": [a], "a": b}
    assert_same(remote(shift=a, scale=2.0, batch=batch), module(batch, 2.0, shift=a))
    with fails("INVALID_ARGUMENT", "scale = 2.0", "3.0"):
        remote(batch, 3.0, shift=a)
    with fails("INVALID_ARGUMENT", "scale = 2.0", "1.0"):
        remote(batch, shift=a)
    with fails("INVALID_ARGUMENT", "shift"):
        remote(batch, 2.0)
    with fails("INVALID_ARGUMENT", "shift", "torch.int64"):
        remote(batch, 2.0, shift=a.long())
    with fails("INVALID_ARGUMENT", "shift", "[1, 2]", "dynamic_shapes"):
        remote(batch, 2.0, shift=a[:1])


def test_sizes_for_which_the_trace_may_be_wrong_are_refused(client):
    module, axes = Function(lambda x, y: x + y if x.shape[0] % 2 else x), {0: Dim("n", max=9)}
    x = torch.randn(11, 2)
    remote = compile(module, client, (x[:3], x[:3]), [(axes, axes)])
    assert_same(remote(x[:5], x[:5]), x[:5] * 2)
    with fails("INVALID_ARGUMENT", "holds only if"):
        remote(x[:4], x[:4])
    with fails("INVALID_ARGUMENT", "at most 9"):
        remote(x, x)
    with fails("INVALID_ARGUMENT", "must equal"):
        remote(x[:3], x[:5])
    with fails("INVALID_ARGUMENT", "shape[1] cannot be open"):
        compile(mlp(), client, (torch.randn(2, 20),), [{1: Dim("width")}])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x * 3,
        lambda x: x * 3 if x.shape[0] > 1 else x * 2,
        lambda x: x[:, None].squeeze(),
    ],
)
def test_a_size_of_one_that_the_module_treats_apart_is_right_too(client, function):
    x = torch.randn(4, 3)
    remote = compile(Function(function), client, (x[:1],), [BATCH])
    assert_same([remote(x[:1]), remote(x)], [function(x[:1]), function(x)])


def test_rows_that_depend_on_each_other_are_not_batched_with_a_strangers(client):
    module, inputs = Function(lambda x: x - x.mean(0)), [*torch.randn(16, 3, 4)]
    remote = compile(module, client, (inputs[0],), [BATCH])
    with ThreadPoolExecutor(8) as pool:
        assert_same([*pool.map(remote, inputs)], [*map(module, inputs)])


def test_one_error_lists_every_op_that_cannot_be_lowered(client):
    quoted = ["aten.lgamma in 1.0", "aten.cummax in 2", "aten.digamma in 2"]
    with fails("UNIMPLEMENTED", *quoted):
        compile(unlowerable(), client, (torch.randn(2, 4),))
    assert not client.weights()


@pytest.mark.parametrize(
    ("module", "quoted"),
    [
        (nn.Dropout(), "module.eval()"),
        (nn.BatchNorm1d(4), "module.eval()"),
        (Function(lambda x: x + torch.randn_like(x)), "random"),
        (Function(lambda x: x + torch.rand(4)), "random"),
        (Function(lambda x: x[x > 0]), "values"),
        (Function(lambda x: x if x.sum() > 0 else -x), "cannot trace"),
        (Function(lambda x: x.add_(1)), "in place"),
        (Function(lambda x: x.double().sum()), "float64"),
    ],
)
def test_what_a_program_cannot_do_is_refused(client, module, quoted):
    with fails("UNIMPLEMENTED", quoted):
        compile(module, client, (torch.randn(2, 4),))


def test_an_index_out_of_range_fails_the_call(client):
    remote = compile(nn.Embedding(10, 4), client, (torch.tensor([1, 2]),))
    with fails("INVALID_ARGUMENT", "10"):
        remote(torch.tensor([1, 10]))


def test_a_backward_pass_fails(client):
    x = torch.randn(2, 20, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient"):
        (compile(mlp(), client, (x,))(x).sum() + x.sum()).backward()


def test_the_backend_finds_its_server_and_follows_shapes_and_weights(client, server, monkeypatch):
    monkeypatch.setenv("BALLAST_SERVER", server.address)
    module, other = mlp(), mlp()
    remote = torch.compile(module, backend="ballast")
    for x in (torch.randn(n, 20) for n in (3, 5, 8, 1)):
        assert_same(remote(x), module(x))
    assert len(client.weights()) == len(module.state_dict())
    assert_same(torch.compile(other, backend="ballast")(x), other(x))
    module.load_state_dict(other.state_dict())
    assert_same(remote(x), other(x))


def test_the_backend_takes_options_buffers_and_numbers(client):
    layers = stirred(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)))
    module = Function(lambda x, scale, count, layers: layers(x)[:, :count] * scale, layers=layers)
    remote = torch.compile(module, backend="ballast", options={"client": client})
    for arguments in ((torch.randn(n, 32), n / 4, n) for n in (2, 3, 5)):
        assert_same(remote(*arguments), module(*arguments))
    torch.compile(layers, backend="ballast", options={"client": client, "quantize": "q8_0"})(
        arguments[0]
    )
    assert "q8_0" in {w.dtype for w in client.weights()}


def test_the_backend_names_the_modules_of_ops_that_it_cannot_lower(client):
    remote = torch.compile(unlowerable(), backend="ballast", options={"client": client})
    with fails("UNIMPLEMENTED", "aten.lgamma in 1.0", "aten.digamma in 2"):
        remote(torch.randn(2, 4))


class Cosine(nn.Module):
    def forward(self, x):
        return x.cos()


def _breaks_after(x, layer):
    y = layer(x)
    print(end="")
    return y


def _breaks_before(x, layer):
    print(end="")
    return layer(x)


def _breaks_in_a_loop(x, layer):
    for _ in range(2):
        print(end="")
        x = layer(x.sin())
    return x


@pytest.mark.parametrize("function", [_breaks_after, _breaks_before, _breaks_in_a_loop])
def test_the_backend_refuses_a_module_that_would_partly_run_locally(client, function):
    module = Function(function, layer=Cosine())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="print"):
        torch.compile(module, backend="ballast", options={"client": client})(torch.randn(2, 4))
    assert torch.compile(module, backend="eager")(torch.randn(2, 4)).shape == (2, 4)


def test_the_backend_refuses_a_module_that_pytorch_would_skip_whole(client):
    remote = torch.compile(nn.LSTM(4, 4).eval(), backend="ballast", options={"client": client})
    with pytest.raises(RuntimeError, match=r"fullgraph|RNN|LSTM"):
        remote(torch.randn(2, 3, 4))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_backend_lowers_the_fast_paths_of_attention(client, norm_first):
    def function(x, padding, layer):
        attended, _ = layer.self_attn(x, x, x, need_weights=False, key_padding_mask=padding)
        with_shares = layer.self_attn(x, x, x, key_padding_mask=padding)
        return attended, with_shares, layer(x), layer(x, padding[1, None].expand(5, 5), padding)

    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", 0.1, True, norm_first)
    module = stirred(Function(function, layer=layer))
    arguments = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[4], [2]])
    remote = torch.compile(module, backend="ballast", options={"client": client})
    with torch.no_grad():
        assert_same(remote(*arguments), module(*arguments))


def test_the_backend_tells_a_whole_module_from_the_same_one_as_a_part(client):
    layer, x = Cosine(), torch.randn(2, 4)
    whole, broken = (
        torch.compile(module, backend="ballast", options={"client": client})
        for module in (layer, Function(_breaks_in_a_loop, layer=layer))
    )
    for _ in range(2):
        assert_same(whole(x), layer(x))
        with pytest.raises(torch._dynamo.exc.Unsupported, match="print"):
            broken(x)
