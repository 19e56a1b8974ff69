"""Runs a program beside its plain function, at many sizes of its dynamic axes."""

import tempfile
import warnings

import numpy as np
import pytest
from harness import _sharing, assert_equal, flatten, twin

import stridewise as sw

SIZES = (7, 1, 2, 3, 0, 40, 33, 130)


def array_like(spec, *sizes, seed=0):
    """Small whole numbers, laid out as a spec says. `sizes` fill its Nones."""
    remaining = iter(sizes)
    layout = spec.layout_at([next(remaining) if n is None else n for n in spec.shape])
    count = layout.span // layout.dtype.size + 1
    memory = np.random.default_rng([seed, *sizes]).integers(-5, 6, count).astype(layout.dtype.numpy)
    start = -layout.address().low if layout.span else 0
    return np.ndarray(layout.shape, memory.dtype, memory, start, layout.strides)


def arrays_like(specs, *sizes):
    """Each spec takes as many of the leading `sizes` as it has Nones."""
    return [array_like(x, *sizes, seed=k) if type(x) is sw.TensorSpec else x for k, x in enumerate(specs)]


def reloaded(program):
    with tempfile.TemporaryDirectory() as folder:
        program.save(f"{folder}/program")
        return sw.load(f"{folder}/program")


def assert_runs_as(program, function, *args, exact=False, scale=1.0):
    """The same results, aliasing and changes to the arguments; or the same type of error."""
    plain_args, args = twin(args), twin(args)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.simplefilter("error", sw.FallbackWarning)
        try:
            want = function(*plain_args)
        except Exception as error:
            with pytest.raises(next(k for k in type(error).__mro__ if k.__module__ == "builtins")):
                program(*args)
            return
        got = program(*args)
    try:
        assert_equal((got, args), (want, plain_args), exact, scale)
        assert _sharing(got, args) == _sharing(want, plain_args)
    except AssertionError as error:
        error.add_note(f"at shapes {[np.shape(leaf) for leaf in flatten(args)]}")
        raise
