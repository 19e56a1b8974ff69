"""The functions of `scipy.special` that compile. They are known by name, so SciPy is never imported."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.frontend import composites
from stridewise.frontend.composites import Term, formula
from stridewise.frontend.numpy.geometry import Unsupported
from stridewise.frontend.numpy.operands import asarray
from stridewise.frontend.numpy.trace import Trace
from stridewise.frontend.numpy.ufuncs import Builder, apply_ufunc
from stridewise.ir.dtypes import F64


@formula
def _normal_cdf(x: Term) -> Term:
    """The tail magnifies the rounding of erfc's operand, so float32 is not enough for it."""
    return ((x.cast(F64) * -math.sqrt(0.5)).apply("erfc") * 0.5).cast(x.dtype)


UFUNCS: dict[str, Builder] = {
    "erf": formula(lambda x: x.apply("erf")),
    "erfc": formula(lambda x: x.apply("erfc")),
    "expit": composites.sigmoid,
    "ndtr": _normal_cdf,
    "xlogy": formula(lambda x, y: (x * y.apply("log")).replace(x.equals(0) & y.equals(y), 0)),
}


def _softmax(x: Any, axis: Any = None) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    top = x.max(axis, keepdims=True)
    shifted = x - np.where(np.isfinite(top), top, 0)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """The greatest term is 1, which `log1p` adds without losing the digits of the rest."""
    top = x.max(axis, keepdims=True)
    is_top, fold = x == top, {"axis": axis, "keepdims": keepdims}
    rest = np.where(is_top, 0, np.exp(x - top)).sum(**fold) + (is_top.sum(**fold) - 1).astype(x.dtype)
    return np.log1p(rest) + x.max(**fold)


ALONG_AXES: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
}


def _along_axes(function: Callable[..., Any], trace: Trace, x: Any, /, *args: Any, **options: Any) -> Any:
    x, is_usual = asarray(trace, x), len(args) < 2 and options.keys() <= {"axis", "keepdims"}
    if not is_usual or x.dtype not in (np.float32, np.float64) or not x.ndim or 0 in x.shape:
        raise Unsupported("it takes more than an array of floats and its axes")
    return function(x, *args, **options)


def scipy_rule(function: Any) -> Callable[..., Any] | None:
    name = function.__name__
    if name in UFUNCS:
        rule = functools.partial(apply_ufunc, function, UFUNCS[name])
    elif name in ALONG_AXES:
        rule = functools.partial(_along_axes, ALONG_AXES[name])
    else:
        return None
    return rule if getattr(sys.modules.get("scipy.special"), name, None) is function else None
