"""The ops in float64, written from their definitions and for clarity."""

import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def f64(x) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * _erfc(-x / math.sqrt(2)) / 2


def gelu_tanh(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


UNARY = {
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
    "swiglu": lambda a, b: a * sigmoid(a) * b,
    "geglu": lambda a, b: gelu(a) * b,
    "geglu_tanh": lambda a, b: gelu_tanh(a) * b,
}


def softmax(x):
    peak = np.max(x, axis=-1, keepdims=True, initial=-np.inf)
    powers = np.exp(x - np.where(np.isfinite(peak), peak, 0))
    total = powers.sum(axis=-1, keepdims=True)
    return powers / np.where(total > 0, total, 1)


def normalize(kind, x, eps, weight=None, bias=None, mean=None, variance=None):
    x = f64(x)
    along = (-1, *[1] * (x.ndim - 2)) if kind == "batch" else (-1,)
    weight, bias, mean, variance = (
        None if v is None else f64(v).reshape(along) for v in (weight, bias, mean, variance)
    )
    axes = (0, *range(2, x.ndim)) if kind == "batch" else -1
    if kind == "rms":
        y = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps)
    elif kind == "l2":
        y = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), eps)
    elif mean is None:
        y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)
    else:
        y = (x - mean) / np.sqrt(variance + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def rope(
    x, positions, base=1e4, frequency_scale=1.0, factors=None, rotary_size=None, split_halves=False
):
    y = f64(x)
    size = rotary_size or y.shape[-1]
    pairs = np.arange(size // 2)
    frequencies = frequency_scale * base ** (-2 * pairs / size)
    if factors is not None:
        frequencies /= f64(factors)
    turns = np.exp(1j * f64(positions).reshape(-1, *[1] * (y.ndim - 1)) * frequencies)
    first, second = (pairs, pairs + size // 2) if split_halves else (2 * pairs, 2 * pairs + 1)
    turned = (y[..., first] + 1j * y[..., second]) * turns
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def attention(q, k, v, causal=False, scale=None, mask=None, window=None, soft_cap=None):
    """Of [..., heads, tokens, size]."""
    q, k, v = f64(q), f64(k), f64(v)
    k, v = (np.repeat(each, q.shape[-3] // each.shape[-3], axis=-3) for each in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + f64(mask)
    queries, keys = scores.shape[-2:]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    if causal:
        scores = np.where(behind >= 0, scores, -np.inf)
    if window:
        scores = np.where(np.abs(behind) < window, scores, -np.inf)
    return softmax(scores) @ v


def packed_attention(q, k, v, **settings):
    """Of one sequence, as [tokens, heads, size]."""
    return attention(*(each.swapaxes(0, 1) for each in (q, k, v)), **settings).swapaxes(0, 1)


def sequences(x, lengths):
    return np.split(x, np.cumsum(lengths)[:-1])
