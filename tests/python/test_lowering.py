"""ATen's ops as programs, against PyTorch, at other sizes than the traced ones."""

import math

import pytest

from compiled import Function, assert_same, stirred, torch

F, nn, Dim = torch.nn.functional, torch.nn, torch.export.Dim
compile = pytest.importorskip("ballast.torch").compile

F32_OP = 1e-10
WIDTH = 12


def functions(x, i):
    names = "neg abs sign exp expm1 sin cos tan sinh cosh tanh erf erfc sigmoid relu floor ceil"
    names += " round trunc frac square reciprocal exp2 log log2 log10 log1p sqrt rsqrt"
    names += " atan asin acos asinh acosh"
    layers = "silu gelu mish elu selu celu leaky_relu relu6 hardtanh hardsigmoid hardswish glu"
    layers += " softplus logsigmoid softsign tanhshrink softshrink hardshrink"
    return {
        **{name: getattr(torch, name)(x) for name in names.split()},
        **{f"F.{name}": getattr(F, name)(x * 4) for name in layers.split()},
        "gelu_tanh": F.gelu(x, approximate="tanh"),
        "softplus": F.softplus(x, beta=3, threshold=2),
        "threshold": F.threshold(x, 0.3, -2),
        "atanh": (x / 8).atanh(),
        "atan2": [
            x.atan2(x.flip(-1)),
            (x * 0).atan2(x.flip(-1) * 0),
            (x / 0).atan2(x.flip(-1) / 0),
        ],
        "signs": [x.copysign(x.flip(-1) * 0), x.signbit(), x.log().fmax(-x), x.fmin((-x).log())],
        "far": [(x * 1e30).asinh(), (x * 1e-9).asinh(), (x * 1e30).acosh(), (x * 1e-9).atan()],
        "nan": [x.log().nan_to_num(1.0), x.log().isnan(), (x / 0).isinf(), x.sqrt().isfinite()],
    }


def arithmetic(x, i):
    y = x.flip(-1)
    return {
        "plain": [x + y, 2 - x, x * 3, 1 / x, x / y, x.add(y, alpha=2), torch.rsub(x, y, alpha=3)],
        "rounded": [x // 0.3, x % 0.7, x.fmod(0.7), x.div(0.3, rounding_mode="trunc")],
        "powers": [x**2, x**3, x**-2, x**0, 2**x, x.abs() ** y, x.abs() ** 0.5],
        "three": [x.addcmul(x, y, value=2), x.addcdiv(x, y), x.lerp(y, 0.3), x.lerp(y, y)],
        "bounds": [x.clamp(-1, 0.5), x.clamp(min=y), x.clamp(max=0), x.maximum(y), x.min(y)],
        "choices": [torch.where(x > y, x, 0), torch.where(x > 0, 1, 2.5), torch.where(x > 0, 1, 0)],
        "filled": [x.masked_fill(y > 0, -math.inf), x.masked_fill(y > 0, torch.finfo().min)],
        "sizes": [x / x.shape[1], x * x.shape[1] ** 0.5, x + x.shape[0] // 2, x.shape[1] * 2],
    }


def integers(x, i):
    j, flags = i - 5, i > 3
    return {
        "plain": [j * 2**40 + 1, j // 3, j % 3, j.fmod(3), j.div(3, rounding_mode="trunc"), j / 2],
        "powers": [j**2, j**7, 2**i, j.abs(), j.sign(), j.relu(), j.clamp(-1, 2), j * 0.5],
        "bits": [j & 6, j | i, j ^ 5, ~j, i << 2, j >> 1],
        "logic": [~flags, flags & (x[..., 0] > 0), flags.logical_xor(j), flags + flags, flags * j],
        "compared": [j == 0, j != 0, j < 0.5, j <= i, j >= -1, j.logical_not(), flags == flags],
        "casts": [(x * 9).long(), x.int(), x.bool(), j.float(), flags.float(), flags.long()],
        "narrow": [(j * 50).to(torch.int8), j.to(torch.uint8), x.half(), x.bfloat16().float()],
        "chosen": [flags.masked_fill(j > 1, False), torch.where(j > 1, flags, ~flags)],
    }


def reductions(x, i):
    return {
        "sums": [x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), i.sum(1), (x > 0).sum(-1)],
        "extremes": [x.amax(1), x.amin((1, 2)), x.max(), *x.max(1), *i.min(1, keepdim=True)],
        "places": [x.argmax(), x.argmin(1), i.argmax(-1), (i > 3).int().argmax(-1)],
        "spread": [x.var(-1), x.std(1, correction=0), *torch.var_mean(x, (1, 2)), x.var()],
        "norms": [x.norm(dim=-1), x.norm(1, 1), x.norm(math.inf), F.normalize(x, dim=1)],
        "logic": [(x > 1).any(-1), (x > -1).all(1), (i > 0).all(), i.count_nonzero(1)],
        "others": [x.logsumexp(1), x.prod(-1), F.cosine_similarity(x, x.flip(-1), -1)],
        "running": [x.cumsum(1), i.cumsum(0), (i > 3).cumsum(1), torch.ones_like(i).cumsum(1)],
        "products": [x.cumprod(-1), (x * 3).int().cumprod(-1)],
        "ranks": [*x.median(-1), (x + 1.5).log().median(-1).values, *x.kthvalue(3, keepdim=True)],
        "buckets": [
            torch.bucketize(i, torch.tensor([2, 5, 9]), right=True),
            torch.bucketize((x + 1).log(), torch.tensor([-1.0, 0.0])),
            torch.searchsorted(x.sort().values, x[..., :3].contiguous()),
        ],
        "softmax": [x.softmax(-1), x.softmax(1), x.log_softmax(0)],
        "sorted": [*x.topk(3), *x.topk(2, largest=False), *x.sort(), x.argsort(descending=True)],
    }


def views(x, i):
    batch, length, _ = x.shape
    return {
        "shapes": [
            x.flatten(),
            x.flatten(0, 1),
            x.flatten(1),
            x.view(batch, length, 3, 4),
            x[None],
        ],
        "orders": [x.permute(2, 0, 1), x.mT.reshape(batch, -1), x.movedim(0, -1), i.T, x.flip(1)],
        "slices": [x[:, 1:], x[:, :-1], x[:, ::2], x[..., 1:9:3], x[:, -1], x[0], x[..., -50:50]],
        "parts": [*x.chunk(3, -1), *x.split([2, 10], -1), *x[..., :2].unbind(-1)],
        "joined": [
            torch.cat([x, x * 2], 1),
            torch.stack([i, i + 1], -1),
            torch.cat([i, x[..., 0]]),
        ],
        "repeated": [
            x.repeat(1, 2, 2),
            x.repeat_interleave(2, 1),
            x[:, :1].expand_as(x),
            i.tile(2),
        ],
        "rolled": [x.roll(2, 1), x.roll(-3, -1), x.unfold(-1, 4, 2)],
        "padded": [F.pad(x, (1, 2, 3, 0), value=7), F.pad(x, (-1, 2)), F.pad(i, (1, 0))],
        "edges": [F.pad(x, (2, 3), mode) for mode in ("reflect", "replicate", "circular")],
        "triangles": [x.triu(1), x.tril(), (x @ x.mT).diagonal(0, 1, 2)],
        "itself": [x, x.clone(), i],
    }


def made(x, i):
    batch, length, _ = x.shape
    return {
        "filled": [x.new_zeros(batch, 3), torch.ones_like(i), torch.full((length, 2), 2.5)],
        "ranges": [torch.arange(length), torch.arange(1, length + 4, 2), torch.arange(0, 2, 0.25)],
        "others": [torch.eye(3) * length, torch.linspace(-1, 1, 4), torch.tensor([1, 2]) + 1],
        "mask": torch.ones(length, length, dtype=torch.bool).tril(),
    }


def indexing(x, i):
    batch, length, _ = x.shape
    rows, places = torch.arange(batch), i[..., None]
    table = x[0, :2].T
    return {
        "rows": [x[rows, i[:, 0] % length], x[rows, -1], x[:, [0, -1]], x[..., i[0] - 6]],
        "apart": x[rows[:, None], :, i[:, :2]],
        "taken": [x.gather(2, places), x.index_select(2, i[0])],
        "tables": [F.embedding(i % length, x[0]), F.one_hot(i, WIDTH)],
        "masked": x.masked_scatter(x > 0, x.flip(0)),
        "bags": [
            F.embedding_bag(i, table, padding_idx=3),
            F.embedding_bag(i, table, mode="sum", per_sample_weights=x[..., 0]),
            F.embedding_bag(i[0], table, torch.tensor([0, 0, 3])),
        ],
        "scattered": [x.scatter(2, places, 5.0), x.scatter_add(2, places, x)],
    }


def in_place(x, i):
    y, z, w = x.clone(), x * 2, torch.zeros_like(x)
    y[..., :3] = 0
    y[:, 0] += 1
    z[x > 0] = -1
    z.mul_(3).relu_()
    w[..., 0::2] = x[..., :6].sin()
    w[torch.arange(x.shape[0]), i[:, 0] % x.shape[1]] = 4.0
    return [y, z, w]


def products(x, i):
    square, row = x[0, :1].T @ x[0, 1:2], x[0, 0]
    return {
        "matmul": [x @ x.mT, x.mT @ x, x @ row, row @ square, row @ row, x @ square, i @ i.T],
        "added": [torch.baddbmm(x, x @ x.mT, x, beta=2, alpha=0.5), F.linear(x, square, row)],
        "einsum": [torch.einsum("bic,bjc->bij", x, x), torch.einsum("bi,bic->c", x[..., 0], x)],
        "others": [torch.outer(row, x[0, :, 0]), torch.cdist(x, x + 1)],
    }


def attention(x, i):
    q = x.unflatten(-1, (2, 6)).transpose(1, 2)
    k, attend = q.flip(-1), F.scaled_dot_product_attention
    return [
        attend(q, k, q),
        attend(q, k, q, is_causal=True, scale=0.1),
        attend(q, k, q, (i >= i[:, :1])[:, None, None]),
        attend(q, k, q, x[0] @ x[0].T),
        attend(q, k[:, :1], q[:, :1], enable_gqa=True),
        attend(q[:, :, :2], k, q, is_causal=True),
        attend(x, x, x[..., :5]),
    ]


def spelled_out(x, i):
    """What the patterns find, and what only resembles that."""
    angles = torch.arange(x.shape[1])[:, None] * 0.7 ** torch.arange(6)
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    pairs = torch.view_as_complex(x.unflatten(-1, (6, 2))) * torch.polar(torch.ones(6), angles)
    centred = x - x.mean(-1, keepdim=True)
    return {
        "rms": x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1) * torch.arange(WIDTH),
        "layer": centred / (centred.square().mean(-1, keepdim=True) + 0.1).sqrt(),
        "other axis": x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
        "gelu": 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "other gelu": 0.5 * x * (1 + torch.erf(x / 1.4)),
        "gated": [a * a.sigmoid() * b, F.gelu(a) * b, F.silu(a) * b[..., :1]],
        "rope": torch.cat([a * cos - b * sin, b * cos + a * sin], -1),
        "backwards": torch.cat([a * cos + b * sin, b * cos - a * sin], -1),
        "no rope": torch.cat([a * cos + b * sin, b * cos + a * sin], -1),
        "complex": torch.view_as_real(pairs).flatten(-2),
    }


@pytest.mark.parametrize(
    "function",
    [
        *(functions, arithmetic, integers, reductions, views, made, indexing, in_place),
        *(products, attention, spelled_out),
    ],
)
def test_functions_match_pytorchs(client, function):
    def inputs(batch, length):
        return torch.randn(batch, length, WIDTH), torch.randint(WIDTH, (batch, length))

    torch.manual_seed(0)
    axes = {0: Dim("batch"), 1: Dim("length")}
    remote = compile(Function(function), client, inputs(3, 7), [(axes, axes)])
    for given in (inputs(2, 5), inputs(4, 10)):
        assert_same(remote(*given), function(*given), F32_OP)


def sequence_layers():
    return {
        "linear": nn.Linear(WIDTH, 5),
        "norms": nn.Sequential(nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.LayerNorm([8, WIDTH])),
        "channels": nn.Sequential(nn.BatchNorm1d(8), nn.PReLU(8), nn.GroupNorm(2, 8)),
        "convolution": nn.Conv1d(8, 4, 3, stride=2, padding=2, dilation=2, groups=2),
        "same": nn.Conv1d(8, 4, 3, padding="same", padding_mode="reflect"),
        "weight norm": nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 4, 2)),
        "transposed": nn.ConvTranspose1d(8, 4, 3, 2, 1, output_padding=1, groups=2),
        "pools": nn.Sequential(nn.MaxPool1d(2), nn.AvgPool1d(3, 1, 1), nn.AdaptiveAvgPool1d(4)),
        "encoder": nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True),
    }


def image_layers():
    return {
        "convolution": nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1),
        "depthwise": nn.Conv2d(4, 4, 3, padding="same", groups=4, bias=False),
        "transposed": nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1),
        "volume": nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 3, 2, padding=1)),
        "norms": nn.Sequential(nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True)),
        "max": nn.MaxPool2d(3, 2, 1),
        "ceiling": nn.MaxPool2d(2, ceil_mode=True),
        "average": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "global": nn.AdaptiveAvgPool2d(1),
        "adaptive": nn.Sequential(nn.AdaptiveAvgPool2d(5), nn.AdaptiveMaxPool2d(2)),
        "nearest": nn.Upsample(scale_factor=2),
        "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
        "bicubic": nn.Upsample((5, 20), mode="bicubic", align_corners=True),
        "shuffle": nn.PixelShuffle(2),
        "unfold": nn.Unfold(3, padding=1),
    }


@pytest.mark.parametrize(
    ("layers", "shapes"),
    [
        (sequence_layers, [(3, 8, WIDTH), (1, 8, WIDTH), (5, 8, WIDTH)]),
        (image_layers, [(3, 4, 9, 11), (1, 4, 13, 7), (2, 4, 11, 17)]),
    ],
)
def test_layers_match_pytorchs(client, layers, shapes):
    torch.manual_seed(0)
    module = stirred(Function(lambda x, **parts: {k: parts[k](x) for k in parts}, **layers()))
    example, *others = map(torch.randn, shapes)
    axes = [Dim.DYNAMIC if len({*sizes}) > 1 else None for sizes in zip(*shapes, strict=True)]
    remote = compile(module, client, (example,), [(axes,)])
    for x in others:
        assert_same(remote(x), module(x), F32_OP)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_of_a_fixed_length_is_unrolled(client, kind):
    torch.manual_seed(0)
    module, x = stirred(kind(WIDTH, 8, bidirectional=True)), torch.randn(4, 3, WIDTH)
    assert_same(compile(module, client, (x,))(x * 2), module(x * 2), F32_OP)


def test_a_transformer_takes_a_mask_that_is_not_said_to_be_causal(client):
    def function(x, model):
        return model(x, x, tgt_mask=model.generate_square_subsequent_mask(x.shape[1]))

    torch.manual_seed(0)
    module = stirred(Function(function, model=nn.Transformer(8, 2, 1, 1, 16, batch_first=True)))
    remote = compile(module, client, (torch.randn(2, 5, 8),), [({1: Dim("length")},)])
    x = torch.randn(2, 9, 8)
    assert_same(remote(x), module(x), F32_OP)
