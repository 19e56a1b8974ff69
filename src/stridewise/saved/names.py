"""The fixed list of the functions and types that a file can name. Names are only ever added."""

from __future__ import annotations

import builtins
import cmath
import collections
import functools
import math
import operator
import types
from typing import Any

import numpy as np

from stridewise.frontend.capture.script import indistinguishable
from stridewise.frontend.numpy import calls
from stridewise.frontend.numpy.numbers import fits
from stridewise.frontend.numpy.ufuncs import is_cheap_power

_LISTED: list[tuple[str, Any, str]] = [
    (
        "",
        builtins,
        "abs bool bytes complex dict divmod float frozenset id int len list max min range round "
        "set slice str tuple type",
    ),
    (
        "operator.",
        operator,
        "abs add and_ eq floordiv ge getitem gt invert le lshift lt mod mul ne neg or_ "
        "pos pow rshift setitem sub truediv xor",
    ),
    ("collections.", collections, "OrderedDict"),
    ("types.", types, "NoneType SimpleNamespace"),
    # The library is the right tool for these.
    (
        "numpy.",
        np,
        "argpartition argsort convolve corrcoef correlate cov digitize dot einsum inner interp lexsort "
        "median nanmedian nanpercentile nanquantile partition percentile quantile searchsorted sort "
        "tensordot vdot",
    ),
    ("numpy.ndarray.", np.ndarray, "argpartition argsort dot partition searchsorted sort"),
    (
        "numpy.linalg.",
        np.linalg,
        "cholesky cond det eig eigh eigvals eigvalsh inv lstsq matmul matrix_norm matrix_power matrix_rank "
        "multi_dot norm pinv qr slogdet solve svd svdvals tensordot tensorinv tensorsolve vecdot vector_norm",
    ),
    (
        "numpy.fft.",
        np.fft,
        "fft fft2 fftfreq fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn "
        "rfft rfft2 rfftfreq rfftn",
    ),
    # These carry the complex numbers of an FFT, or are called on numbers or on empty arrays.
    (
        "numpy.",
        np,
        "angle array asarray clip concatenate copy mean prod result_type round "
        "stack sum take where zeros zeros_like",
    ),
    ("numpy.ndarray.", np.ndarray, "astype copy mean sum take"),
    (
        "numpy.",
        np,
        "bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    ),
    # A dynamic size among the arguments of these can keep them from being traced.
    ("numpy.", np, "diag kron pad roll tile tril triu"),
    ("stridewise.", calls, "assigned element fill_and_call view_at"),
]


def field_names(value: Any) -> Any:
    """Those of a named tuple."""
    return getattr(type(value), "_fields", None)


@functools.cache
def by_name() -> dict[str, Any]:
    named = {
        prefix + name: getattr(owner, name) for prefix, owner, names in _LISTED for name in names.split()
    }
    for module, kind in (
        (np, np.ufunc),
        (math, types.BuiltinFunctionType),
        (cmath, types.BuiltinFunctionType),
    ):
        members = (value for value in vars(module).values() if type(value) is kind)
        named |= {f"{module.__name__}.{value.__name__}": value for value in members}
    own = (field_names, fits, indistinguishable, is_cheap_power)
    return named | {f"stridewise.{function.__name__}": function for function in own}


@functools.cache
def _by_identity() -> dict[int, str]:
    return {id(value): name for name, value in by_name().items()}


def name_of(value: Any) -> str | None:
    return _by_identity().get(id(value))
