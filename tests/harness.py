"""Runs a function plainly and compiled, on twin arguments, and compares all that a caller can see."""

import contextlib
import warnings
from unittest import mock

import numpy as np

import stridewise as sw
from stridewise import targets
from stridewise.fusion import plan
from stridewise.ir.graph import Alias
from stridewise.ir.interpret import array_view
from stridewise.schedule import build, prefetch

TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2, "complex128": 1e-12}


def flatten(value):
    if isinstance(value, dict):
        return [leaf for item in value.values() for leaf in flatten(item)]
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, (tuple, list)) else [value]


def twin(args):
    """A copy of nested arguments that keeps every stride, misalignment and overlap."""
    arrays = [
        leaf for leaf in flatten(args) if type(leaf) is np.ndarray and leaf.size and not leaf.dtype.hasobject
    ]
    clusters = []
    for array in sorted(arrays, key=np.lib.array_utils.byte_bounds):
        low, high = np.lib.array_utils.byte_bounds(array)
        if clusters and low < clusters[-1][1]:
            clusters[-1][1] = max(clusters[-1][1], high)
            clusters[-1][2].append(array)
        else:
            clusters.append([low, high, [array]])
    copies = {}
    for low, high, members in clusters:
        first = members[0]
        memory = np.empty(high - low + 16, np.uint8)[low % 16 :][: high - low]
        memory[:] = array_view(first, Alias(memory.dtype, memory.shape, (1,), low - first.ctypes.data, False))
        for a in members:
            copies[id(a)] = array_view(
                memory, Alias(a.dtype, a.shape, a.strides, a.ctypes.data - low, a.flags.writeable)
            )

    def rebuild(value):
        if type(value) is dict:
            return {key: rebuild(item) for key, item in value.items()}
        return (
            type(value)(map(rebuild, value)) if type(value) in (tuple, list) else copies.get(id(value), value)
        )

    return rebuild(args)


def meaningful_strides(array):
    return [
        stride for extent, stride in zip(array.shape, array.strides, strict=True) if extent > 1 and array.size
    ]


def assert_equal(got, want, exact=False, scale=1.0):
    assert type(got) is type(want)
    if isinstance(want, (tuple, list, dict)):
        assert len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_equal(got[key], want[key], exact, scale)
    elif isinstance(want, (np.ndarray, np.generic, float)):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert meaningful_strides(got) == meaningful_strides(want)
        tolerance = TOLERANCE.get(want.dtype.name)
        if tolerance and want.dtype.kind != "c":
            got, want = got.astype(np.float64), want.astype(np.float64)
        if tolerance and not exact:
            np.testing.assert_allclose(got, want, rtol=tolerance * scale, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)
    else:
        assert got == want


def target_options(target):
    """ "sm_90a+tma" is that GPU, emulated, with TMA wherever it is legal."""
    name, _, tma = target.partition("+")
    return {"target": name, "emulate": name in targets.GPUS, "tma": "always" if tma else "auto"}


@contextlib.contextmanager
def without_caches():
    """Small arrays are scheduled as vast ones are: columns split, loads are prefetched and stores stream."""
    with (
        mock.patch.multiple(build, LAST_LEVEL_CACHE=1, _STREAMING_BYTES=1),
        mock.patch.multiple(prefetch, LAST_LEVEL_CACHE=1, CORE_CACHE=1),
        mock.patch.object(plan, "CORE_CACHE", 0),
    ):
        yield


def _sharing(results, args):
    arrays = [leaf for leaf in flatten((results, args)) if isinstance(leaf, np.ndarray)]
    return [[(a is b, np.may_share_memory(a, b)) for b in arrays] for a in arrays]


def assert_same(function, *args, strict=True, exact=False, scale=1.0, target="cpu", **kwargs):
    """`exact` demands NumPy's bits; `scale` widens the tolerance otherwise. Returns the compiled result."""
    (plain_args, plain_kwargs), (args, kwargs) = twin((args, kwargs)), twin((args, kwargs))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        want = function(*plain_args, **plain_kwargs)
        got = sw.jit(function, strict=strict, **target_options(target))(*args, **kwargs)
    assert_equal(got, want, exact, scale)
    assert_equal((args, kwargs), (plain_args, plain_kwargs), exact, scale)
    assert _sharing(got, (args, kwargs)) == _sharing(want, (plain_args, plain_kwargs))
    return got
