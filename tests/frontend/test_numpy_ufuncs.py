"""Every real-valued ufunc, on every dtype, against NumPy."""

import itertools
import warnings

import numpy as np
import pytest
from frontend.interpreted import assert_interpreted, interpret, traced
from harness import assert_equal, assert_same

from stridewise.frontend.capture.session import Refusal
from stridewise.ir import dtypes

DTYPES = [dtype.numpy for dtype in dtypes.ALL]
UFUNCS = sorted(
    {x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature} - {np.isnat},
    key=lambda ufunc: ufunc.__name__,
)
ROUNDED_DIFFERENTLY = {np.power, np.float_power, np.logaddexp, np.logaddexp2}
FREE_ZERO_SIGN = {np.minimum, np.maximum, np.fmin, np.fmax}


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array([0, 1, 2, 3, 7, 12, -1, -2, -7, 100, info.min, info.max % 2**63]).astype(dtype)
    tiny = np.array(1, f"u{dtype.itemsize}").view(dtype)
    return np.array([0.0, -0.0, 0.5, 1, -1, 2.5, -3.5, 0.1, 7, 6e4, np.inf, -np.inf, np.nan, tiny], dtype)


def plain(function, *args):
    """The result, or None if NumPy has no such loop or rejects the values."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return function(*args)
        except (TypeError, ValueError, OverflowError):
            return None


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_edge_values(ufunc):
    def function(*xs):
        return ufunc(*xs)

    mixed = [("i8", "u8"), ("u8", "i1"), ("f4", "i8"), ("f2", "i1"), ("?", "f4"), ("f8", "i4")]
    for kinds in [(dtype,) * ufunc.nin for dtype in DTYPES] + mixed * (ufunc.nin == 2):
        args = np.ix_(*(edge_values(np.dtype(kind)) for kind in kinds))
        if ufunc is np.power and args[1].dtype.kind == "i":
            args = args[0], args[1] & 15
        if (want := plain(function, *args)) is None:
            continue
        is_inexact = ufunc in ROUNDED_DIFFERENTLY or args[0].itemsize <= 2
        recorded = assert_interpreted(function, *args, exact=not is_inexact)
        got, want = np.array(interpret(recorded, *args), float), np.array(want, float)
        if ufunc not in FREE_ZERO_SIGN:
            assert (np.signbit(got) == np.signbit(want))[want == 0].all(), kinds


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_edge_values_compiled(ufunc):
    for kind in ("f4", "i4"):
        args = np.ix_(*[edge_values(np.dtype(kind))] * ufunc.nin)
        if plain(ufunc, *args) is not None:
            assert_same(lambda *xs: ufunc(*xs), *args)


NUMBERS = [
    True,
    2,
    -3,
    300,
    2**63,
    2**70,
    0.5,
    0.1,
    -1.0,
    np.int8(3),
    np.uint64(3),
    np.float32(0.1),
    np.float64(2),
]
WITH_A_NUMBER = {
    "add": lambda x, k: x + k,
    "reflected": lambda x, k: k / x,
    "less": lambda x, k: (x < k, k <= x, x == k),
    "power": lambda x, k: x**k,
    "where": lambda x, k: np.where(x > 1, x, k),
    "clip": lambda x, k: (x.clip(k), np.clip(x, 0, k)),
    "full": lambda x, k: np.full_like(x, k),
    "assign": lambda x, k: (x.__setitem__(slice(1), k), x),
    "in_place": lambda x, k: x.__imul__(k),
    "array": lambda x, k: np.array([x[0], k]),
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_numbers_promote_as_in_numpy(name):
    function = WITH_A_NUMBER[name]
    for dtype, number in itertools.product(DTYPES, NUMBERS):
        x = edge_values(dtype)
        if number >= 2**63 and name not in ("add", "reflected", "less"):
            continue
        if plain(function, x.copy(), number) is None:
            with pytest.raises((Refusal, ValueError)):
                interpret(traced(function, x, number), x, number)
        else:
            assert_interpreted(function, x, number, exact=name != "power")


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 2.0])
def test_cheap_powers_keep_special_values(exponent):
    def function(x):
        return x**exponent, np.power(x, exponent), [value**exponent for value in x]

    for dtype in ("f2", "f4", "f8"):
        recorded = assert_interpreted(function, edge_values(np.dtype(dtype)))
        assert "pow" not in {node.op for node in recorded.graph.nodes}


def test_a_float_argument_is_a_run_time_value():
    def function(x, rate):
        return x * np.sqrt(rate) + (1 - rate) ** 2 + np.clip(rate, 0, 0.5) + x**rate + np.full(3, rate)

    x = np.arange(3, dtype=np.float32)
    recorded = assert_interpreted(function, x, 0.3)
    assert_equal(interpret(recorded, x, 0.7), function(x, 0.7))
    assert interpret(recorded, x, 2.0) is None


def test_scipy_special_functions():
    special = pytest.importorskip("scipy.special")
    x = np.linspace(-3, 3, 7, dtype=np.float32)
    assert_interpreted(lambda x: (special.erf(x), special.erfc(x), special.expit(x)), x)
    assert_interpreted(lambda x: special.gammaln(x * x + 1), x, strict=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scipy_special_functions_at_their_edges(dtype):
    special = pytest.importorskip("scipy.special")
    inf, nan = np.inf, np.nan
    x = np.array([[0, -40, -12], [1, 1, 0.5], [-inf, -inf, -inf], [inf, 0, inf], [nan, 0, 800]], dtype)

    def function(x):
        along = [f(x, axis=-1) for f in (special.softmax, special.log_softmax, special.logsumexp)]
        whole = special.logsumexp(x[:2]), special.logsumexp(x[:2].T, 0, keepdims=True)
        tiny = special.logsumexp(x[0, :2]) * 1e18, special.ndtr(x[0]) * 1e33
        return along, whole, tiny, special.ndtr(x), special.xlogy(x[:, :1], x.ravel())

    assert_interpreted(function, x)
    assert_interpreted(lambda x: special.logsumexp(x, b=x + 50), x[:2], strict=False)
