"""Functions as people write them compile unmodified, and give the plain answer."""

import abc
import collections
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import typing
from types import SimpleNamespace

import numpy as np
import pytest
from frontend import toolbox
from frontend.toolbox import as_float, gaussian, taper
from harness import assert_equal, assert_same
from numpy import cos, newaxis, sin, where
from numpy.lib.stride_tricks import sliding_window_view

import stridewise as sw

rng = np.random.default_rng(7)
V, W = rng.normal(size=(2, 24))
P = 1 + rng.random(24)
M, N = rng.normal(size=(2, 6, 8))
F = M.astype(np.float32)
POINTS = rng.normal(size=(7, 3))
IMAGE = rng.integers(0, 256, (6, 8, 3), np.uint8)
LABELS = rng.integers(0, 8, 6)
GAMMA_TABLE = (255 * (np.arange(256) / 255) ** 0.45).astype(np.uint8)
SETTINGS = {"gain": 2.0, "offsets": [0.5, 1.5], "skip": {"bias"}, "name": "demo"}

CASES = {}


def case(*args, **kwargs):
    return lambda function: CASES.setdefault(function.__name__, (function, args, kwargs))[0]


# Classes


class Layer(abc.ABC):
    eps = 1e-5

    def __init__(self, width):
        self.gain = np.linspace(1, 2, width)

    @abc.abstractmethod
    def forward(self, x):
        return x * self.gain

    def __call__(self, x):
        return self.forward(x)

    @classmethod
    def floor(cls):
        return cls.eps


class Norm(Layer):
    def __init__(self, width, shift=0.5):
        super().__init__(width)
        self.shift = shift

    @staticmethod
    def centre(x):
        return x - x.mean(-1, keepdims=True)

    @property
    def offset(self):
        return 2 * self.shift

    @classmethod
    def floor(cls):
        return 2 * super().floor()

    def forward(self, x):
        return (
            super().forward(self.centre(x) / np.sqrt(x.var(-1, keepdims=True) + self.floor())) + self.offset
        )


class Stack:
    def __init__(self, *layers):
        self.layers = list(layers)

    def __len__(self):
        return len(self.layers)

    def __iter__(self):
        yield from self.layers

    def __call__(self, x):
        for layer in self:
            x = layer(x)
        return x / len(self)


@dataclasses.dataclass(frozen=True)
class Vector:
    x: typing.Any
    y: typing.Any

    def __add__(self, other):
        return self.__class__(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return type(self)(factor * self.x, factor * self.y) if isinstance(self, Vector) else NotImplemented

    def length(self):
        return np.hypot(self.x, self.y)


@dataclasses.dataclass(slots=True)
class Summary:
    state: typing.Any
    extras: list = dataclasses.field(default_factory=list)
    peak: typing.Any = dataclasses.field(init=False)

    def __post_init__(self):
        self.peak = self.state.max()


class Interval(typing.NamedTuple):
    low: typing.Any
    high: typing.Any = 1.0

    def clamp(self, x):
        return np.clip(x, *self)


Pair = collections.namedtuple("Pair", "first second")


class Mode(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


class Unit(enum.Enum):
    KILO = 1000

    def convert(self, x):
        return x * self.value


MODEL = Stack(Norm(8), np.tanh, Norm(8, shift=1))


@case(M)
def captured_model(x):
    return MODEL(x)


@case(Norm(8), M)
def model_as_argument(layer, x):
    return layer(x) if isinstance(layer, Layer) and not isinstance(layer, typing.Iterable) else x


@case(M)
def model_built_inside(x):
    return Norm(x.shape[-1], shift=x.std())(x)


@case(Vector(V, W), 0.1)
def dataclass_operators(position, dt):
    position += dt * dataclasses.replace(position, y=-position.x)
    return position.length()


@case(V)
def dataclass_with_post_init(x):
    summary = Summary(x * 2)
    summary.extras.append(summary.peak)
    return summary.state - summary.extras[0]


@case(V, Interval(-0.5))
def namedtuple_with_methods(x, bounds):
    low, high = wider = bounds._replace(high=x.std())
    return bounds.clamp(x), wider.clamp(x) * (high - low) + bounds[0], Interval(x, x + 1)


@case(Pair(V, W))
def plain_namedtuple(pair):
    return Pair(pair.second * 2, pair[0])._replace(second=pair.first + 1)


@case(M, Mode.MEAN, Unit.KILO)
def enums(x, mode, unit):
    return unit.convert(x.mean(0) if mode is Mode("mean") and unit != Mode.SUM else x.sum(0))


@case(V, SimpleNamespace(gain=2.0, inner=SimpleNamespace(bias=W)))
def namespace_config(x, config):
    return x * config.gain + config.inner.bias + getattr(config, "missing", 0)


# Python


@case(V)
def dict_config(x):
    bias = 0 if "bias" in SETTINGS["skip"] else 1
    return x * SETTINGS.get("gain", 1) + sum(SETTINGS["offsets"]) + bias


@case([1, 2, 3], 2)
@as_float
def decorated(x, power):
    return x**power


@case(list(V), list(range(24)))
def lists_as_arrays(values, weights):
    return np.average(values, weights=weights), np.asarray(values) * 2


@case(V.tolist())
def list_of_floats(values):
    x = np.asarray(values)
    x -= x.mean()
    return x


@case({"w": M, "b": [V, (W, 2.5)]}, gain=3.0)
def nested_containers(tree, *, gain):
    return {"w": tree["w"] * gain, "rest": [tree["b"][0] + tree["b"][1][0], (tree["b"][1][1] * 2, None)]}


@case({"w": M, "b": V}, {"w": N, "b": W}, 0.1)
def sgd_on_a_dict(parameters, gradients, rate):
    for name in parameters:
        parameters[name] -= rate * gradients[name]


@case(V, W, P, weights=(1, 2, 3))
def star_arguments(*arrays, **options):
    return sum(w * x for w, x in zip(options["weights"], arrays, strict=True))


@case(V)
def helpers_from_a_module(x):
    return gaussian(x, width=2) + toolbox.gaussian(x, 1) * taper(len(x))


@case(V)
def functional_tools(x):
    steps = [functools.partial(np.clip, a_min=-1, a_max=1), np.abs, lambda y: y + 1]
    products = (a * b for a, b in itertools.pairwise(step(x) for step in steps))
    return functools.reduce(operator.add, products)


@case(V, 4)
def recursion(x, n):
    return np.ones_like(x) if n == 0 else x if n == 1 else 2 * x * recursion(x, n - 1) - recursion(x, n - 2)


@sw.jit
def softplus(x, beta=1.0):
    return np.logaddexp(0, beta * x) / beta


@case(V)
def jitted_calls_jitted(x):
    return x * np.tanh(softplus(x)) + softplus(x, beta=2)


@case(V)
def annotated_inner_function(x):
    def scaled(y: np.typing.NDArray[np.float64], factors: typing.Sequence[float] = (2,)) -> np.ndarray | None:
        return y * factors[0]

    return np.polynomial.polynomial.polyval(scaled(x), [1, 2, 3])


@case(M)
def guarded_by_try(x):
    try:
        with np.errstate(divide="ignore"):
            return 1 / x.reshape(-1, 4)
    except ValueError:
        return x


@case(M)
def validates_its_input(x):
    if not isinstance(x, (np.ndarray, list)) or x.ndim != 2:
        raise ValueError(f"expected a matrix, found {x.shape}")
    if not issubclass(x.dtype.type, np.floating) or x.dtype.type is np.float32:
        raise TypeError(x.dtype)
    return copy.deepcopy({"x": x})["x"] + copy.copy(x)


@case(F, 0.3)
def scalars_of_the_same_type(x, rate):
    return x * x.dtype.type(rate) + x.dtype.type((x > 0).sum())


@case(F)
def floored_deviation(x):
    return x / max(x.std(), 1e-8), x / max(x.std(), 5.0), max(x.min(), x.mean(), x[0, 0])


@case(F, 1.0)
def clip_by_norm(gradient, limit):
    scale = min(1.0, limit / (np.linalg.norm(gradient) + 1e-6))
    gradient *= scale
    return scale, min(1.0, 100 * scale) * 2, float(scale), np.sqrt(scale)


@case(V)
def python_math_on_results(x):
    count = int((x > 0).sum())
    spread = math.sqrt(x.var()) + abs(float(x[0])) ** 0.5
    return (
        x / spread,
        count // 2 + 1,
        round(float(x.max()), 2),
        round(x.min()),
        bool(x.any()),
        math.isnan(x[1]),
    )


@case(M)
def assignment_through_where(x):
    y = x.copy()
    y[np.where(x < 0)] = 0
    rows, columns = np.nonzero(x > 1)
    y[rows, columns] *= 2
    y[np.flatnonzero(x[:, 0] > 0), :2] = 7
    return y, x[np.where(x > 0)].mean(), rows.max()


# Formulas, by field

FORMULAS = {
    # Science
    "lennard_jones": (lambda r: 4 * ((1 / r) ** 12 - (1 / r) ** 6), P),
    "haversine": (lambda a, b: 2 * np.arcsin(np.sqrt(sin((a - b) / 2) ** 2 * cos(a) ** 2)), V, W),
    "planck": (lambda f, t: f**3 / np.expm1(f / t), P, 2.5),
    "distances": (lambda p: np.linalg.norm(p[:, newaxis] - p[newaxis], axis=-1), POINTS),
    "normals": (lambda p: np.cross(p[1:] - p[0], p[:-1]) / np.linalg.norm(p[1:], axis=1)[:, None], POINTS),
    "rotation": (lambda p, a: p[:, :2] @ np.array([[cos(a), -sin(a)], [sin(a), cos(a)]]), POINTS, 0.4),
    "laplacian": (lambda u: sum(np.roll(u, s, a) for s in (1, -1) for a in (0, 1)) - 4 * u, M),
    "slope": (lambda z: np.hypot(*np.gradient(z, 0.5)), M),
    "integral": (lambda y: np.trapezoid(y**2, np.linspace(0, 1, y.size)), V),
    "polynomial": (lambda x: np.polyval(np.polyder([1.0, -2.0, 3.0]), x), V),
    "grid": (lambda x, y: np.sinc(np.hypot(*np.meshgrid(x, y, indexing="ij"))), V, W),
    "lookup": (lambda x: np.interp(x, np.linspace(-2, 2, 24), W) * 2, V),
    "bins": (lambda x: W[np.digitize(x, [-1, 0, 1])] + np.searchsorted(np.sort(W), x), V),
    "blocks": (lambda a: np.block([[a, -a], [np.zeros_like(a), a * 2]]), M),
    "least_squares": (lambda a, y: np.linalg.solve(a @ a.T + np.eye(6), y[:6]) * 2, M, V),
    "piecewise": (lambda x: np.piecewise(x, [x < 0, x >= 0], [-1, 1]), V),
    "same": (lambda a, b: (np.array_equal(a, b), np.array_equal(a, a * 1), np.allclose(a, b[0])), M, N),
    "edits": (lambda x: (np.delete(x, 3), np.insert(x, 0, 1.0), np.append(x, 0), np.ediff1d(x)), V),
    # Images
    "grey": (lambda im: (im * np.array([0.299, 0.587, 0.114])).sum(-1).round().astype(np.uint8), IMAGE),
    "gamma": (lambda im: GAMMA_TABLE[im], IMAGE),
    "planar": (lambda im: ((im / np.float32(255) - [0.4, 0.5, 0.6]) / 0.2).transpose(2, 0, 1)[None], IMAGE),
    "blend": (lambda im, t: np.clip(t * im + (1 - t) * im[::-1, ::-1], 0, 255).astype("u1"), IMAGE, 0.3),
    "pool": (lambda im: im.reshape(3, 2, 4, 2, 3).max(axis=(1, 3)), IMAGE),
    "enlarge": (lambda im: np.rot90(im.repeat(2, 0).repeat(2, 1)), IMAGE),
    "blur": (lambda x: sliding_window_view(np.pad(x, 1, mode="edge"), (3, 3)).mean((-2, -1)), M),
    "mirror": (lambda x: np.pad(x, 2, mode="reflect") + np.pad(x, 2, mode="wrap"), M),
    "pack": (lambda im: im[..., 0].astype(np.uint32) << 16 | im[..., 1].astype(np.uint32) << 8, IMAGE),
    "stretch": (lambda x: (x - x.min()) / np.ptp(x), M),
    "brightest": (lambda x: np.unravel_index(x.argmax(), x.shape), M),
    "channels": (lambda im: np.choose(im[..., 0] % 3, [im[..., 0], im[..., 1], im[..., 2]]), IMAGE),
    "vignette": (lambda x: x * (sum((g - 3) ** 2 for g in np.ogrid[:6, :8]) < 9), M),
    # Signals
    "emphasis": (lambda x: np.append(x[0], x[1:] - 0.97 * x[:-1]), V),
    "decibels": (lambda x: 20 * np.log10(np.maximum(np.abs(x), np.finfo(x.dtype).tiny)), V),
    "crossings": (lambda x: np.count_nonzero(np.diff(np.signbit(x))), V),
    "mu_law": (lambda x, mu: np.sign(x) * np.log1p(mu * abs(x)) / math.log1p(mu), V, 255),
    "frames": (lambda x: (sliding_window_view(x, 8)[::4] * np.hamming(8)).std(1), V),
    "smooth": (lambda x: np.convolve(x, np.ones(3) / 3, "same") - x, V),
    "spectrum": (lambda x: np.fft.rfft(x - x.mean()).real ** 2, V),
    "chirp": (lambda x, rate: x + sin(2 * np.pi * (np.arange(len(x)) / rate) ** 2), V, 8000),
    "phase": (lambda a, b: np.degrees(np.arctan2(a, b)) % 360, V, W),
    # Finance
    "returns": (lambda p: np.diff(np.log(p), prepend=0.0), P),
    "drawdown": (lambda p: (1 - p / np.maximum.accumulate(p)).max(), P),
    "sharpe": (lambda r: math.sqrt(252) * r.mean() / r.std(ddof=1), V),
    "sortino": (lambda r: r.mean() / r[r < 0].std(), V),
    "present_value": (lambda c, r: (c / (1 + r) ** np.arange(1, c.size + 1)).sum(), P, 0.05),
    "paths": (lambda z, dt: 100 * np.exp(np.cumsum(0.01 * dt + 0.2 * dt**0.5 * z, axis=1)), M, 0.01),
    "tail": (lambda r: r[r <= np.percentile(r, 20)].mean(), V),
    "tiers": (lambda x: np.select([x < 0, x < 1], [0.0, 0.1 * x], default=0.3 * x), V),
    "gaps": (lambda x: np.nan_to_num(x - np.nanmean(where(x > 1, np.nan, x), axis=0)), M),
    "growth": (lambda r: np.cumprod(1 + r / 100) - 1, V),
    # Learning
    "softmax": (lambda x: (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True), F),
    "cross_entropy": (lambda x, y: (np.log(np.exp(x).sum(1)) - x[np.arange(len(y)), y]).mean(), F, LABELS),
    "one_hot": (lambda y: np.eye(8, dtype=np.float32)[y], LABELS),
    "accuracy": (lambda x, y: float(np.mean(x.argmax(1) == y)), F, LABELS),
    "huber": (lambda e, d: where(abs(e) <= d, e**2 / 2, d * (abs(e) - d / 2)).mean(), F, 1.0),
    "causal": (lambda x: where(np.tril(np.ones(x.shape, bool)), x, -np.inf), F),
    "gated": (lambda x: operator.mul(*np.split(x, 2, axis=-1)), F),
    "top_k": (lambda x: np.take_along_axis(x, np.argsort(-x, axis=1)[:, :3], 1), F),
    "quantise": (lambda x: np.rint(x * (127 / np.abs(x).max(1, keepdims=True))).astype(np.int8), F),
    "cosine": (lambda a, b: np.einsum("ij,ij->i", a, b) / np.sqrt((a * a).sum(1) * (b * b).sum(1)), M, N),
    "nearest": (lambda p: ((p[:, None] - p[:3]) ** 2).sum(2).argmin(1), POINTS),
    "rank_one": (lambda a, b: np.outer(a, b) + np.atleast_2d(a) + np.diag(b), V, W),
}
CASES |= {name: (function, args, {}) for name, (function, *args) in FORMULAS.items()}


@case(M, 3)
def jacobi(u, sweeps):
    for _ in range(sweeps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


@case(POINTS, 0.01)
def runge_kutta(state, h):
    def lorenz(s):
        x, y, z = s.T
        return np.column_stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    return state + h * lorenz(state + h / 2 * lorenz(state))


@case(M, N)
def escape_times(a, b):
    x, y, count = np.zeros_like(a), np.zeros_like(a), np.zeros(a.shape, int)
    for _ in range(3):
        alive = x * x + y * y < 4
        x[alive], y[alive] = (x * x - y * y + a)[alive], (2 * x * y + b)[alive]
        count += alive
    return count


@case(V[:6], 0.3)
def moving_average(x, alpha):
    out = np.empty_like(x)
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = alpha * x[i] + (1 - alpha) * out[i - 1]
    return out


@case(F, F * 2, F * 0, F * F, 3, rate=1e-3)
def adam(w, g, m, v, t, rate, betas=(0.9, 0.999)):
    m[...] = betas[0] * m + (1 - betas[0]) * g
    np.add(betas[1] * v, (1 - betas[1]) * g**2, out=v)
    w -= rate * (m / (1 - betas[0] ** t)) / (np.sqrt(v / (1 - betas[1] ** t)) + 1e-8)


@case(LABELS, M)
def embedding_gradient(tokens, gradient):
    table = np.zeros((8, 8))
    np.add.at(table, tokens, gradient)
    return table


@case(F)
def python_numbers_before_arrays(x):
    return float(x.max()) * x, x.argmax().item() - x, max(x.std(), 1e-8) / x


@np.errstate(divide="ignore")
def quiet_log(x):
    return np.log(x)


@case(P)
def an_error_state_as_a_decorator(x):
    return quiet_log(x - x.min())


@case(M)
def the_array_api(x):
    xp = x.__array_namespace__()
    return xp.exp(x - xp.max(x, axis=-1, keepdims=True))


@case(M)
def the_length_of_a_selection(x):
    return len(x[x < 0]) / x.size, x[x[:, 0] > 0].shape, x[:, x[0] > 0].shape


@case(np.where(M > 1, np.nan, M))
def fill_gaps_with_column_means(x):
    means, gaps, other = np.nanmean(x, 0), np.where(np.isnan(x)), x.copy()
    x[gaps] = np.take(means, gaps[1])
    other[gaps] = means[gaps[1]] * 2
    return other


@case(np.array([2, -999, 0, 6, 999]), POINTS)
def look_up_only_the_valid_labels(labels, table):
    valid, out = abs(labels) < len(table), np.zeros((len(labels), 3))
    out[valid] = table[labels[valid]]
    return out, table[labels[valid]].mean(0), table[np.flatnonzero(valid)].sum()


@pytest.mark.parametrize("name", CASES)
def test_it_compiles_and_agrees(name):
    function, args, kwargs = CASES[name]
    assert_same(function, *args, **kwargs)


@pytest.mark.filterwarnings("error::stridewise.FallbackWarning")
def test_arrays_may_be_passed_by_keyword():
    assert_same(lambda x: (np.transpose(a=x), np.dot(a=x, b=x.T) + 1, np.sum(a=x)), M, strict=False)


def test_objects_made_inside_are_returned_as_themselves():
    def function(x):
        vector = Vector(x + 1, x)
        return vector, vector, Summary(x * 2)

    vector, again, summary = sw.jit(function, strict=True)(V)
    assert (type(vector), type(summary)) == (Vector, Summary)
    assert again is vector and vector.y is V
    assert_equal((vector.x, summary.state, summary.peak, summary.extras), (V + 1, V * 2, V.max() * 2, []))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_power_of_one_half_has_numpys_special_values(dtype):
    def function(x, each, lone):
        powers = (
            x**0.5,
            np.power(x, each),
            np.power(x, lone),
            np.power(x, np.full_like(x, 0.5)),
            x ** lone[()],
        )
        return [(y, np.signbit(y[0])) for y in powers]

    assert_same(function, np.array([-0.0, -np.inf, 4], dtype), np.full(3, 0.5, dtype), np.array(0.5, dtype))
