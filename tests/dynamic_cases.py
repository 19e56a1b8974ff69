"""Functions of arrays with dynamic axes: for each name, the function and then its specs."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import stridewise as sw
from stridewise import TensorSpec

LINE = TensorSpec((None,), "float64")
ROWS = TensorSpec((None, 6), "float64")
COLUMNS = TensorSpec((6, None), "float64")
PLANE = TensorSpec((None, None), "float64")
CODES = TensorSpec((None,), "int64")
TABLE = np.arange(300.0).reshape(50, 6)


def stencil(x):
    out = np.zeros(x.shape)
    out[1:-1] = x[2:] - x[:-2]
    return out


def step(p, g, rate):
    p -= rate * g / len(g)
    p[-1] = p.shape[0]


def through_a_reshape(x):
    """It changes its argument only where the reshape is a view."""
    flat = x.T.reshape(-1)
    flat += 1
    return flat * 2


def heads(x):
    batch, length, width = x.shape
    q = x.reshape(batch, length, 2, width // 2).transpose(0, 2, 1, 3)
    return sw.nn.attention(q, q, q, causal=True).transpose(0, 2, 1, 3).reshape(batch, length, width)


def checks_shapes(x, y):
    assert x.shape == y.shape, f"{x.shape} and {y.shape}"
    return x.sum() + y.sum()


def by_size(x):
    if len(x) == 1:
        return x * 0
    return x + 1 if x.size > 100 or x.shape[0] % 2 else -x


class Negative(ValueError):
    def __init__(self):
        super().__init__("a value is negative")


def looks_up(x, i):
    x += 1
    return x[i]


def validates(x, i):
    if (i < 0).any():
        raise ValueError("an index is negative")
    assert x.sum() < 100, f"the sum is {x.sum()}"
    if x.max() > 50:
        raise Negative
    return x / int(i.sum()), 1 / float(x[0]), i**i


CASES = {
    "softmax": (lambda x: np.exp(x - x.max(-1, keepdims=True)) / np.exp(x).sum(-1, keepdims=True), PLANE),
    "two_arguments": (lambda x, y: x * y + y.sum(0), ROWS, ROWS),
    "moments": (lambda x: (x.mean(0), x.var(), x.std(0, ddof=1), x.argmax(0), np.nanmean(x)), ROWS),
    "scans": (lambda x: (x.cumsum(0), np.cumsum(x), x.any(1)), PLANE),
    "broadcast": (lambda x, b: (x + b, b.sum(0), b.T), ROWS, TensorSpec((None, 6), "float64", (0, 1))),
    "permuted": (lambda x: (x * 2, x.sum(0), x.copy("K")), TensorSpec((None, 6), "float32", (1, None))),
    "permuted_and_broadcast": (
        lambda x, y: (x + y, (x * y).sum((0, 2))),
        TensorSpec((None, 2, None, 5), "float32", (None, 0, 1, None), order=(0, 1, 3, 2)),
        TensorSpec((None, 2, None, 5), "float32"),
    ),
    "reversed_and_padded": (lambda x: x * 2 + x[::-1], TensorSpec((None, 6), "int32", (-9, 1))),
    "views": (lambda x: (x.T, x[1:, ::2], x[::-1], x[:, None], np.flip(x), x.ravel(), x[..., -2:]), PLANE),
    "more_views": (lambda x: (np.rot90(x), np.expand_dims(x, 1), x.squeeze(), x.diagonal(1)), PLANE),
    "elements": (lambda x: (x[0] + x[-1], x[len(x) // 2], x[2, 3]), ROWS),
    "clamped": (lambda x: (x[:3] * 2, x[-35:].sum(0), x[5:1:-2] + 1), ROWS),
    "halves": (lambda x: x[::2] + x[1::2], LINE),
    "rotary": (lambda x: np.concatenate([-x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1), COLUMNS),
    "stencil": (stencil, ROWS),
    "reshapes": (lambda x: ((x + 1).reshape(-1, 2, 3).sum(1), (x * 2).reshape(2, -1), x.T.flatten()), ROWS),
    "by_eights": (lambda x: x.reshape(-1, 8).max(1), LINE),
    "through_a_reshape": (through_a_reshape, ROWS),
    "joins": (lambda x, y: (np.concatenate([x, y]), np.stack([x, y], 1), np.hstack([x, y])), ROWS, ROWS),
    "splits": (lambda x: [y * 2 for y in (*np.array_split(x, 3), *np.split(x, [2]))], ROWS),
    "helpers": (lambda x: (np.roll(x, 2, 0), np.tile(x, (2, 1)), np.diff(x, axis=0), np.tril(x)), ROWS),
    "pads": (lambda x: (np.pad(x, 2), np.pad(x, (0, -len(x) % 8)), np.pad(x, 1, "edge")), LINE),
    "windows": (lambda x: sliding_window_view(x, 3).sum(1) + as_strided(x, (len(x) - 2,), x.strides), LINE),
    "makers": (lambda x: (np.arange(len(x)) + x, np.eye(len(x)), np.linspace(0, 1, x.size)), LINE),
    "more_makers": (lambda x: (np.full(np.shape(x), len(x)), np.arange(len(x) - 1, -1, -2)), ROWS),
    "stretched": (lambda x: np.broadcast_to(TABLE[0], x.shape) + np.repeat(x[:1], len(x), 0), ROWS),
    "outer": (lambda x, y: np.outer(x, y) + x[:, None], LINE, LINE),
    "numbers": (lambda x: (x / len(x), x * x.shape[0] ** -0.5 + math.log(x.size), x.shape, x.nbytes), ROWS),
    "numpy_numbers": (lambda x: x.reshape(np.prod(x.shape)) / np.sqrt(x.size) * np.float32(len(x)), ROWS),
    "by_size": (by_size, ROWS),
    "checks_shapes": (checks_shapes, PLANE, PLANE),
    "lookups": (lambda x, i: (TABLE[i], x[i % 2], x[np.arange(len(x)), i], x[x[:, 0].argmax()]), ROWS, CODES),
    "masks": (lambda x, y: (x[y > 0].sum(), np.where(y[:, None] > 0, x, 0)), ROWS, LINE),
    "positions": (lambda x: x + TABLE[: len(x)], ROWS),
    "in_place": (step, ROWS, ROWS, 0.5),
    "products": (lambda x: (x @ TABLE.T, x.T @ x, x @ TABLE[0], x[:, 0] @ x[:, 1]), ROWS),
    "free_product": (lambda a, b: a @ b, ROWS, COLUMNS),
    "any_product": (lambda a, b: np.maximum(a.T @ b, 0), *[TensorSpec((None, None), "float32")] * 2),
    "sorts": (lambda x: (np.sort(x, 0) * 2, np.argsort(x, None, kind="stable"), np.median(x, 1)), ROWS),
    "partition": (lambda x: np.partition(x, len(x) // 2)[len(x) // 2], LINE),
    "spectra": (lambda x: np.fft.irfft(np.fft.rfft(x) * 2, len(x)) + np.abs(np.fft.fft(x)), LINE),
    "convolve": (lambda x: (np.convolve(x, TABLE[0]), np.convolve(x, TABLE[1], "same")), LINE),
    "linalg": (lambda x: np.linalg.solve(x @ x.T + np.eye(len(x)), x) + np.linalg.svdvals(x).sum(), ROWS),
    "einsum": (lambda x, y: np.einsum("ij,ij->i", x, y), PLANE, PLANE),
    "layers": (lambda x, i: sw.nn.cross_entropy(sw.nn.layer_norm(x), np.abs(i)), ROWS, CODES),
    "attention": (lambda q, k: sw.nn.attention(q, k, k), *[TensorSpec((None, None, 4), "float64")] * 2),
    "heads": (heads, TensorSpec((None, None, 8), "float64")),
}
