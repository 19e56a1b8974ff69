"""`jit`, `compile`, Program, the options and the errors."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from harness import assert_equal

import stridewise as sw

X = np.linspace(-1, 1, 40 * 64, dtype=np.float32).reshape(40, 64)
W = X[0].copy()


def rms_norm(x, w, eps=1e-5):
    """Scale each row."""
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w


@pytest.mark.parametrize(
    "compiled",
    [
        sw.jit(rms_norm),
        sw.jit(rms_norm, strict=True),
        sw.jit(target="cpu")(rms_norm),
        sw.jit(sw.jit(rms_norm)),
    ],
)
def test_jit_passes_for_the_function(compiled):
    assert (compiled.__name__, compiled.__doc__) == ("rms_norm", "Scale each row.")
    assert inspect.signature(compiled) == inspect.signature(rms_norm)
    assert_equal(compiled(X, W), rms_norm(X, W))
    assert_equal(compiled(X, eps=0.5, w=W), rms_norm(X, W, 0.5))
    with pytest.raises(TypeError, match="missing 1 required"):
        compiled(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fast": True}, "'fast'"), ({"target": "abacus"}, "'abacus'"), ({"strict": "yes"}, "'yes'")],
)
def test_bad_options(options, message):
    with pytest.raises(sw.StridewiseError, match=message):
        sw.jit(**options)
    with pytest.raises(sw.StridewiseError, match=message):
        sw.compile(rms_norm, X, W, **options)


def test_only_functions_compile():
    with pytest.raises(sw.StridewiseError, match="expected a function"):
        sw.jit(3)


def test_strict_tells_fallbacks_from_library_calls():
    def function(x):
        return np.abs(x * 1j)

    assert_equal(sw.jit(function)(X), function(X))
    assert_equal(sw.jit(lambda x: np.sort(x) @ W, strict=True)(X), np.sort(X) @ W)
    strict = sw.jit(function, strict=True)
    for attempt in (lambda: strict(X), lambda: sw.compile(strict, X)):
        with pytest.raises(sw.StridewiseError, match=f"test_api.py:{function.__code__.co_firstlineno + 1}"):
            attempt()
    assert_equal(sw.compile(strict, X, strict=False)(X), function(X))


def test_a_program_runs_on_arrays_like_its_specs():
    program = sw.compile(rms_norm, sw.TensorSpec((40, 64), "float32"), W, 0.1)
    assert_equal(program(X, W, 0.1), rms_norm(X, W, 0.1))
    assert_equal(program(X * 2, W, 0.7), rms_norm(X * 2, W, 0.7))
    (kernel,) = program.kernels
    assert kernel.loads == {"x": "vector", "w": "vector"}


def test_specs_may_be_nested_or_huge():
    spec = sw.TensorSpec(W.shape, W.dtype)
    assert_equal(
        sw.compile(lambda d: d["a"] + d["b"][0], {"a": spec, "b": [spec]})({"a": W, "b": [W]}), W + W
    )
    assert len(sw.compile(lambda x: x + 1, sw.TensorSpec((2**20, 2**14), "float32")).kernels) == 1


def test_loads_name_the_parameters_behind_decorators_and_methods():
    class Scaler:
        def __call__(self, x, w):
            return x * w

    for function in (sw.jit(rms_norm), Scaler(), Scaler().__call__):
        assert sw.compile(function, X, W).kernels[0].loads.keys() == {"x", "w"}


def test_compiling_runs_nothing():
    x = np.zeros(5)
    program = sw.compile(lambda x: x.__iadd__(1), x)
    assert not x.any()
    assert program(x) is x and x.all()


@pytest.mark.parametrize(
    "args", [(X[:5], W), (X.astype(float), W), (np.asfortranarray(X), W), (X,), (X, W, W), (X, 2.0)]
)
def test_a_program_checks_its_arguments(args):
    program = sw.compile(rms_norm, X, W)
    program(X, W)
    with pytest.raises(sw.LayoutError, match="rms_norm"):
        program(*args)


def test_a_program_has_a_name_and_says_how_it_travels():
    program = sw.compile(rms_norm, X, W)
    assert repr(program) == "<stridewise.Program rms_norm>"
    assert copy.copy(program) is copy.deepcopy(program) is program
    with pytest.raises(TypeError, match=r"stridewise\.load"):
        pickle.dumps(program)


def test_outputs_must_be_a_list():
    with pytest.raises(sw.StridewiseError, match="expected a list with a TensorSpec for each"):
        sw.compile(np.exp, W, outputs=sw.TensorSpec(W.shape, W.dtype))


def test_completion_offers_what_loads_on_demand():
    assert {"check", "explain", "nn", "profile"} <= set(dir(sw))


def test_source():
    program = sw.compile(rms_norm, X, W)
    assert "define" in program.source("llvm") and "sqrt" in program.source("asm")
    with pytest.raises(sw.StridewiseError, match="cobol"):
        program.source("cobol")


def test_explain_lists_kernels_calls_and_refusals():
    report = str(sw.compile(lambda x: np.sort(np.exp(x)) + np.abs(x * 1j), X).explain())
    assert all(word in report for word in ("exp", "sort", "fallback", "test_api.py"))
    with pytest.warns(sw.FallbackWarning):
        program = sw.compile(lambda x: x[x > 0], X)
    assert "test_api.py" in program.explain() and not program.kernels
    assert_equal(program(X), X[X > 0])


def test_a_library_that_rejects_the_stand_ins_still_runs():
    with pytest.warns(sw.FallbackWarning, match="test_api.py"):
        program = sw.compile(lambda x: np.ma.masked_less(x, 0).filled(9), W)
    assert_equal(program(W), np.where(W < 0, 9, W))


def test_compile_raises_numpys_error_with_the_line():
    with pytest.raises(ValueError, match="broadcast") as raised:
        sw.compile(rms_norm, X, W[:5])
    assert f"test_api.py:{rms_norm.__code__.co_firstlineno + 2}" in raised.value.__notes__[0]


def test_ml_dtypes_is_imported_only_for_bfloat16():
    script = "sw.jit(np.linalg.norm, strict=True)(np.ones(9)); sys.exit('ml_dtypes' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys, numpy as np, stridewise as sw; {script}"], check=True)
