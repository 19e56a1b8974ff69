"""`None` in a TensorSpec's shape: one Program for every size."""

import inspect
import logging

import numpy as np
import pytest
from dynamic_cases import CASES, CODES, COLUMNS, LINE, PLANE, ROWS, TABLE
from harness import assert_equal, target_options
from sized import SIZES, array_like, arrays_like, assert_runs_as, reloaded

import stridewise as sw
from stridewise import TensorSpec
from stridewise.dispatch.blanks import Blueprint

OFFSET = 1.0


def rms_norm(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w


@pytest.fixture
def traces(monkeypatch):
    """The sizes of each trace that is made from now on."""
    made, attempt = [], Blueprint.attempt
    monkeypatch.setattr(Blueprint, "attempt", lambda *args: made.append(args[1]) or attempt(*args))
    return made


@pytest.mark.parametrize(
    ("name", "is_loaded"), [*((name, True) for name in CASES), *((name, False) for name in list(CASES)[::5])]
)
def test_a_program_gives_the_plain_answer_at_every_size(name, is_loaded):
    """A loaded program can't hide a gap by running its function."""
    function, *specs = CASES[name]
    program = sw.compile(function, *specs, strict=name != "spectra")
    program = reloaded(program) if is_loaded else program
    for sizes in zip(SIZES, (5, 4, 2, 1, 3, 40), strict=False):
        assert_runs_as(program, function, *arrays_like(specs, *sizes), scale=1e3)


@pytest.mark.parametrize("strides", [None, (1, None), (0, 1)], ids=["dense", "permuted", "broadcast"])
def test_one_trace_serves_every_size_but_zero(strides, traces):
    specs = TensorSpec((None, 2), "float32", strides), TensorSpec((2,), "float32")
    program = sw.compile(rms_norm, *specs, strict=True)
    traces.clear()
    for size in (1, 2, 7, 1_000_000):
        assert_runs_as(program, rms_norm, *arrays_like(specs, size))
    assert not traces
    for _ in range(2):
        assert_runs_as(program, rms_norm, *arrays_like(specs, 0))
    assert traces == [(0,)]


def test_near_sizes_share_a_plan(caplog):
    program = sw.compile(lambda x: x - x.mean(0), ROWS)
    with caplog.at_level(logging.DEBUG, "stridewise"):
        for size in range(260, 300):
            x = array_like(ROWS, size)
            assert_equal(program(x), x - x.mean(0))
    assert len(caplog.records) == 1


@pytest.mark.parametrize("spec", [LINE, ROWS, COLUMNS], ids=["line", "rows", "columns"])
def test_sizes_on_both_sides_of_the_planners_thresholds(spec):
    def function(x):
        return x - x.max(-1, keepdims=True), x.sum(0), x.T.copy()

    program = sw.compile(function, spec)
    for size in (300_000, 12, 13, 32, 33, 2048, 2049, 262_144, 262_145):
        assert_runs_as(program, function, array_like(spec, size), exact=True)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a+tma"])
def test_on_an_emulated_gpu(target):
    specs = TensorSpec((None, None), "float32"), TensorSpec((None,), "float32")
    program = sw.compile(rms_norm, *specs, **target_options(target))
    for rows, columns in ((1, 1), (2, 7), (7, 1), (0, 3), (9, 260)):
        assert_runs_as(program, rms_norm, array_like(specs[0], rows, columns), array_like(specs[1], columns))


def test_axes_are_tied_only_where_the_function_combines_them():
    product = sw.compile(lambda a, b: a @ b, PLANE, PLANE)
    a, b = array_like(PLANE, 3, 5), array_like(PLANE, 5, 9)
    assert_equal(product(a, b), a @ b)
    with pytest.raises(sw.LayoutError, match="axis 0 must be as long as axis 1 of array 0"):
        product(a, a)
    with pytest.raises(sw.LayoutError, match="does not broadcast"):
        sw.compile(np.add, ROWS, ROWS)(array_like(ROWS, 5), array_like(ROWS, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ TABLE,
        lambda x: np.einsum("ij,jk", x, TABLE),
        lambda x: np.tensordot(x, TABLE, 1),
        lambda x: np.inner(x, TABLE.T[:4]),
        lambda x: np.vecdot(x, TABLE[:, 0]),
        lambda x: np.linalg.solve(np.eye(50) * 2, x.T),
    ],
    ids=["matmul", "einsum", "tensordot", "inner", "vecdot", "solve"],
)
def test_an_axis_that_meets_a_static_one_takes_its_size(function):
    program = sw.compile(function, PLANE)
    assert_runs_as(program, function, array_like(PLANE, 3, 50))
    with pytest.raises(sw.LayoutError, match=r"shape \(3, 50\)"):
        program(array_like(PLANE, 3, 49))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x, y: np.diff(x) * y, [(9, 8), (2, 1), (1, 0), (9, 1), (9, 9)]),
        (lambda x, y: x[: len(y)] + y, [(9, 4), (4, 4), (1, 4), (3, 4)]),
        (lambda x, y: np.array_equal(x, y), [(3, 4), (4, 4), (1, 4)]),
        (lambda x, y: x.sum() if len(x) == len(y) else y.sum(), [(3, 4), (4, 4)]),
    ],
)
def test_other_relations_between_axes_are_guarded(function, sizes):
    program = sw.compile(function, LINE, LINE)
    for n, m in sizes:
        assert_runs_as(program, function, array_like(LINE, n), array_like(LINE, m, seed=1))


@pytest.mark.parametrize(
    "args",
    [(np.ones((3, 5)),), (np.ones(6),), (np.ones((3, 6), "f"),), (np.ones((6, 3)).T,), (), (1.0,), ([1.0],)],
)
def test_a_program_checks_its_arguments(args):
    program = sw.compile(np.negative, ROWS)
    with pytest.raises(sw.LayoutError, match="negative"):
        program(*args)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[i] for i in range(len(x))),
        lambda x: [row * 2 for row in x],
        lambda x: x[: int(len(x) * 0.9)],
        lambda x: x * [1, 2, 3][x.shape[0] % 3],
        lambda x: (x, f"{x.shape}"),
        lambda x: np.zeros(np.array(x.shape) * 2),
        lambda x: x * np.hanning(len(x) / 2).sum(),
    ],
)
def test_code_that_needs_the_number_is_refused_with_its_line(function):
    line = inspect.getsourcelines(function)[1]
    with pytest.raises(sw.StridewiseError, match=f"test_dynamic_axes.py:{line}: it needs the size"):
        sw.compile(function, ROWS)


def test_a_mistake_names_the_axes():
    with pytest.raises(ValueError, match=r"\(x0, 6\) \(5,\)") as raised:
        sw.compile(lambda x: x + np.ones(5), ROWS)
    assert raised.value.__notes__[-1] == "where x0 is axis 0 of array 0"


def test_an_untraceable_function_runs_plainly():
    with pytest.warns(sw.FallbackWarning):
        program = sw.compile(lambda x: x[x > 0], LINE)
    assert_equal(program(np.array([1.0, -1.0])), np.ones(1))


def test_a_library_call_that_returns_another_shape_runs_plainly():
    program = sw.compile(np.bincount, CODES)
    with pytest.warns(sw.FallbackWarning, match="library call"):
        assert_equal(program(np.array([3, 3])), np.array([0, 0, 0, 2]))


def test_changes_outside_and_to_numbers_are_seen(monkeypatch):
    def function(arrays, count):
        return {"y": arrays["x"][:count] + OFFSET + count}

    program, x = sw.compile(function, {"x": LINE}, 3), {"x": array_like(LINE, 9)}
    for count in (3, 4, 5, 20):
        assert_runs_as(program, function, x, count)
        monkeypatch.setitem(globals(), "OFFSET", count / 2)


def test_overlapping_and_read_only_arguments():
    def function(x, y):
        x += y
        return y[::-1], y * 2

    program, x = sw.compile(function, LINE, LINE), array_like(LINE, 40)
    for args in ((x[:9], x[20:29]), (x[1:], x[:-1]), (x, x)):
        assert_runs_as(program, function, *args)
    frozen = np.broadcast_to(x.copy(), x.shape)
    assert not program(x, frozen)[0].flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        program(frozen, x)


def test_outputs_may_have_dynamic_axes():
    program = sw.compile(lambda x: x + 1, ROWS, outputs=[TensorSpec((None, 6), "float64", (1, None))])
    for size in (1, 7, 0):
        x = array_like(ROWS, size)
        assert_equal(program(x), np.asfortranarray(x + 1))
    for spec in (TensorSpec((7, 6), "float64"), TensorSpec((None, 6), "float64", (1, 100))):
        with pytest.raises(sw.LayoutError, match="output 0"):
            sw.compile(lambda x: x + 1, ROWS, outputs=[spec])


def test_a_program_tells_of_its_kernels():
    program = sw.compile(rms_norm, PLANE, LINE)
    assert program.kernels[0].loads == {"x": "vector", "w": "vector"}
    assert "sqrt" in program.source("asm") and "1 kernel" in program.explain()
    args = array_like(PLANE, 5, 40), array_like(LINE, 40)
    assert sw.check(program, *args) and "1 kernel" in sw.explain(program, *args)


def test_a_library_call_on_specs_gets_matrices_that_it_can_invert():
    a, b = np.eye(3) * 2, np.ones((3, 2))
    program = sw.compile(np.linalg.solve, TensorSpec(a.shape, a.dtype), TensorSpec(b.shape, b.dtype))
    assert_equal(program(a, b), b / 2)


@pytest.mark.parametrize(
    ("spec", "strides", "dense", "physical"),
    [
        (TensorSpec((None, 64), "f4"), (64, 1), True, (None, 64)),
        (TensorSpec((8, None, 4), "f4"), (None, 4, 1), True, (8, None, 4)),
        (TensorSpec((None, 64), "f4", (1, None)), (1, None), True, (64, None)),
        (TensorSpec((None, 2, 64), "f4", (0, 1, None)), (0, 1, 2), True, (1, 64, 2)),
        (TensorSpec((None, 3, None), "f4", order=(2, 1, 0)), (1, None, None), True, (None, 3, None)),
        (TensorSpec((8, None), "f4", (64, 1)), (64, 1), False, (8, None)),
    ],
)
def test_specs_with_dynamic_axes(spec, strides, dense, physical):
    assert (spec.strides, spec.is_dense, spec.physical_shape) == (strides, dense, physical)
    with pytest.raises(sw.LayoutError, match="a size for every axis"):
        sw.TensorMap(spec, (8,) * len(strides))
