"""Mutation, errors, constants, library calls and refusals: what goes beyond one operation's result."""

import numpy as np
import pytest
from frontend.interpreted import assert_interpreted, fallbacks, interpret, traced
from harness import assert_equal

from stridewise.errors import Deviation
from stridewise.frontend.capture.session import Refusal
from stridewise.frontend.numpy import supported_names

TABLE = np.arange(12.0).reshape(4, 3)


def sample(*shape, dtype=np.float64):
    return (3 * np.random.default_rng(0).normal(size=shape)).astype(dtype)


def nodes(recorded, op):
    return [node for node in recorded.graph.nodes if node.op == op]


# Mutation


def test_successive_updates_are_one_write():
    def step(m, g):
        m *= 0.9
        m += g

    recorded = assert_interpreted(step, sample(3, 4), sample(3, 4))
    assert (len(nodes(recorded, "write")), recorded.graph.epoch, recorded.graph.tangled) == (1, 0, set())


def test_only_the_assigned_row_is_written():
    def function(x):
        x[1] = 5
        x[1] += 1

    assert [node.shape for node in nodes(assert_interpreted(function, sample(3, 4)), "write")] == [(4,)]


def test_a_write_shows_through_an_overlapping_argument():
    def function(a, b):
        a += b
        before = b * 1
        b[0] = 7
        return before, a * 2

    x = sample(4, 4)
    assert len(assert_interpreted(function, x, x[::-1].T).graph.tangled) == 2


def test_a_write_shows_through_an_array_captured_later():
    def function(row):
        row += 1
        return TABLE * 2

    want = TABLE * 2
    want[1] += 2
    try:
        assert_equal(interpret(traced(function, TABLE[1]), TABLE[1]), want)
    finally:
        TABLE[1] = 3, 4, 5


def test_a_library_call_sees_earlier_writes():
    def function(x):
        x += 1
        y = np.sort(x)
        x[0] = y[1]
        return y

    assert assert_interpreted(function, sample(3, 3)).graph.epoch == 1


def test_reshaped_views_are_written_without_scatter():
    def function(x):
        y = x * 2
        y.reshape(2, 3, 4)[:, 1, ::2] = 0
        y.reshape(-1)[5:9] += 1
        return y

    assert not nodes(assert_interpreted(function, sample(4, 6)), "scatter")


def test_record_fields_are_read_and_written():
    def function(table):
        table["price"] *= table["count"]
        return table["price"] + table["place"].sum(1), table[1:]["place"]

    table = np.ones(5, [("ok", "?"), ("price", ">f8"), ("count", "i2"), ("place", "f4", (3,))])
    table["count"] = range(5)
    assert_interpreted(function, table)


def test_reinterpreted_views():
    def function(x):
        y = x * 2
        y.view(np.int32)[::2] &= 0x7FFFFFFF
        x.view(np.uint8)[3] = 0
        windows = np.lib.stride_tricks.as_strided(y, (4, 3), (4, 4))
        return y, (x > 0).view(np.uint8) + 1, x.view(np.uint16) + 1, windows.sum(1)

    assert_interpreted(function, sample(6, dtype=np.float32))


def test_large_temporaries_lend_their_order():
    def function(a, b):
        named = a.T * 2
        return a.T * 2 + b, b + a.T * 2, b - a.T * 2, named + b, a.T * 2 % b

    for n in (8, 200):
        assert_interpreted(function, sample(n, n), sample(n, n))


# Arrays from nothing


@pytest.mark.parametrize(
    "make",
    [
        lambda: (np.arange(5), np.arange(9, 1, -3), np.arange(0), np.arange(2, 9, dtype=np.uint8)),
        lambda: (np.arange(0.1, 2, 0.3), np.arange(1, 7, 0.7, dtype="f4"), np.arange(np.float32(3))),
        lambda: (np.arange(start=1, stop=4), np.arange(0, 5, 0.5, dtype=int), np.arange(3, dtype="f2")),
        lambda: (
            np.linspace(0.1, 7, 13),
            np.linspace(-3, 9, 7, False, True),
            np.linspace(0, 9, 4, dtype=int),
        ),
        lambda: (np.linspace(np.float32(0.1), 1, 9), np.linspace(1, 1, 3), np.linspace(0, [1, 2], 3)),
        lambda: (np.eye(3), np.eye(2, 4, 1, int, "F"), np.identity(2), np.tri(3, 4, -1), np.indices((2, 3))),
        lambda: (
            np.zeros((2, 3), order="F"),
            np.ones(3, bool),
            np.full((2, 2), [1, 2]),
            np.zeros(2, complex),
        ),
        lambda: (np.r_[1:4, 0.5], np.c_[np.ones(2), np.eye(2)], np.mgrid[:2, :3], np.ogrid[:2, 0:1:3j]),
        lambda: (np.array([[1, 2], [3, 4]]).T / 3, np.hanning(5), np.triu_indices(3), np.float32([1, 2])),
        lambda: (
            np.fromfunction(lambda i, j: i - j, (2, 3)),
            np.prod((2, 3)),
            np.sqrt(2),
            np.finfo("f4").eps,
        ),
        lambda: (np.arange(6).sum(), np.arange(4).tolist(), [1, 2, 3][np.arange(3)[1]], np.logspace(0, 2, 4)),
    ],
)
def test_arrays_made_from_numbers_have_numpys_bits(make):
    assert_interpreted(make, exact=True)


def test_formulas_of_the_index_take_no_input():
    def function(x):
        weights = np.array([1, 2, 1]) / 4
        padded = np.pad(x, ((1, 1), (0, 0))) + np.arange(4) + np.linspace(0, 1, 4)
        return sum(weights[k] * padded[k : k + 4] for k in range(3)) + np.eye(4)

    assert len(assert_interpreted(function, sample(4, 4)).script.inputs) == 1


def test_a_returned_constant_is_fresh_on_each_call():
    recorded = traced(lambda: np.array([1.0, 2.0]))
    interpret(recorded)[0] = 9
    assert interpret(recorded).tolist() == [1, 2]


def test_tracers_pass_for_numpys_types():
    def function(x):
        total = x.sum()
        return (
            (isinstance(x, np.ndarray), isinstance(total, np.float32), isinstance(total, np.ndarray)),
            (np.isscalar(total), hasattr(total, "__len__"), hasattr(x, "numpy"), type(total) is np.float32),
            (x.dtype == np.float32, np.issubdtype(x.dtype, np.floating), np.result_type(x, np.float64)),
            (x.flags.c_contiguous, x.T.flags["F"], x.strides, np.shape(x), np.size(x, 0), x.nbytes),
            (np.finfo(np.float32).max, np.iinfo(np.int8).min, np.iscomplexobj(x), np.add.identity),
        )

    assert_interpreted(function, sample(2, 3, dtype=np.float32))


def test_python_numbers_from_data_stay_weak():
    def function(x, y):
        scale, count = float(y.max()), int((y > 0).sum())
        return (
            x * scale,
            x / count,
            -scale / count + 1,
            scale**2,
            int(y[0]),
            y[:1].item() < 2,
            x[int(y.argmax())],
        )

    assert_interpreted(function, sample(5, dtype=np.float32), sample(5))


# Errors


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, i: x[i + 4], IndexError),
        (lambda x, i: x[i - 6], IndexError),
        (lambda x, i: x.take(i.astype(np.uint8) - 1), IndexError),
        (lambda x, i: x.__setitem__(i * 9, 0), IndexError),
        (lambda x, i: 2 ** (i - 1), ValueError),
        (lambda x, i: np.nanargmax(x * np.nan), ValueError),
        (lambda x, i: x[x > 99].max(), ValueError),
        (lambda x, i: int(x.max() * np.nan), ValueError),
        (lambda x, i: 1 / float(i[0]), ZeroDivisionError),
        (lambda x, i: np.average(x[:2], weights=i * 0), ZeroDivisionError),
        (lambda x, i: i.astype(np.int8) + int(i.max() * 300), OverflowError),
    ],
)
def test_bad_data_raises_when_the_graph_runs(function, error):
    args = sample(5), np.array([0, 1])
    recorded = traced(function, *args)
    for run in (function, lambda *args: interpret(recorded, *args)):
        with pytest.raises(error):
            run(*args)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x + x.T, ValueError),
        (lambda x: x @ x, ValueError),
        (lambda x: x.reshape(4, -1), ValueError),
        (lambda x: x[:0].max(), ValueError),
        (lambda x: x.sum(2), np.exceptions.AxisError),
        (lambda x: x[2], IndexError),
        (lambda x: x[x[0] > 0], IndexError),
        (lambda x: x[x], IndexError),
        (lambda x: x & 1, TypeError),
        (lambda x: x.astype(int).__iadd__(0.5), TypeError),
        (lambda x: x[0].__iadd__(x), ValueError),
        (lambda x: np.concatenate([x, x.T]), ValueError),
        (lambda x: np.broadcast_to(x, x.shape).__setitem__(0, 1), ValueError),
        (lambda x: np.array([x[0], x[0, :2]]), ValueError),
    ],
)
def test_bad_arguments_raise_numpys_error_while_tracing(function, error):
    with pytest.raises(error):
        function(sample(2, 3))
    with pytest.raises(Refusal) as refusal:
        traced(function, sample(2, 3))
    assert isinstance(refusal.value.__cause__, error)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branches on array data"),
        (lambda x: x.tolist(), "converts array data"),
        (lambda x: f"{x.sum():.2f}", "formats array data"),
        (lambda x: np.zeros(x.argmax()), "depends on array data"),
        (lambda x: x[x > 0], "shape of an array depends"),
        (lambda x: x[x > 0] + x[x < 0], "shape of an array depends"),
        (lambda x: len(np.unique(x)), "shape of an array depends"),
        (lambda x: np.where(x > 0), "shape of an array depends"),
        (lambda x: x.ctypes, "ndarray.ctypes"),
        (lambda x: x.astype(object), "Python objects"),
        (lambda x: np.save("unwritten.npy", x), "np.save"),
        (lambda x: np.seterr(all="ignore"), "np.seterr"),
        (lambda x: x + np.random.rand(), "side effects"),
        (lambda x: np.errstate(all="raise"), "floating-point errors"),
        (lambda x: np.apply_along_axis(lambda row: row, 0, x), "passes a function"),
        (lambda x: np.lib.stride_tricks.as_strided(x, (9,)), "outside its array"),
        (lambda x: np.lib.stride_tricks.as_strided(x, (2,), (0,)).fill(1), "self-overlapping"),
    ],
)
def test_what_cannot_be_traced_says_why(function, reason):
    with pytest.raises(Refusal, match=reason):
        traced(function, sample(5))


# Library calls


def test_deliberate_calls_are_no_fallbacks():
    def function(x, shift):
        values, vectors = np.linalg.eigh(x @ x.T)
        solved = np.linalg.solve(x + np.eye(3), values)
        return (
            solved * 2,
            np.abs(vectors),
            np.fft.rfft(x).real * 2,
            np.quantile(x, shift),
            np.linalg.slogdet(x),
        )

    recorded = assert_interpreted(function, sample(3, 3), 0.25)
    assert_equal(interpret(recorded, sample(3, 3), 0.5)[3], np.quantile(sample(3, 3), 0.5))


def test_complex_arrays_run_in_numpy():
    def function(x):
        z = np.fft.fft(x) * 1j
        z[1:3] = 0
        z *= 2
        z.real[0] = x.max()
        kept = np.zeros(5, complex)
        kept[:2] = z[0]
        return z, np.abs(z) + z.imag, kept, z.sum().real

    assert "multiply" in fallbacks(assert_interpreted(function, sample(5), strict=False))


def test_unknown_functions_run_in_numpy():
    def function(x, out):
        np.matmul(x, x, out=out)
        np.putmask(out, x > 0, [1, 2])
        out @= x
        return np.i0(x) + 1, np.allclose(x, out), np.bitwise_xor.reduce(x.astype(int))

    assert "i0" in fallbacks(assert_interpreted(function, sample(3, 3), sample(3, 3), strict=False))


def test_a_result_of_another_shape_is_a_deviation():
    recorded = traced(lambda i: np.bincount(i) * 2, np.array([0, 2]))
    assert interpret(recorded, np.array([2, 2])).tolist() == [0, 0, 4]
    with pytest.raises(Deviation):
        interpret(recorded, np.array([0, 5]))


def test_a_new_size_gives_the_same_structure():
    def function(x, labels):
        shifted = x - x.max(1, keepdims=True)
        picked = shifted[np.arange(len(x)), labels]
        return picked - np.log(np.exp(shifted).sum(1)), x.var(0), x.argmax(1), np.roll(np.pad(x, 1), 1, 0)

    def structure(rows, columns):
        recorded = assert_interpreted(function, sample(rows, columns), np.zeros(rows, int))
        return [(node.op, node.dtype) for node in recorded.graph.nodes]

    assert structure(5, 7) == structure(12, 40)


def test_supported_names_are_numpys():
    names = set(supported_names())
    assert {"np.exp", "np.matmul", "np.pad", "np.linalg.norm", "ndarray.argmax", "ufunc.at"} <= names
    assert not {"np.inner", "np.sort"} & names
