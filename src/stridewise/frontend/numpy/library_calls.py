"""Calls that stay in NumPy: between kernels, once while tracing, or in the script if only numbers go in."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import NeedsSize, Untraceable
from stridewise.frontend.capture.proxies import TypeStandIn
from stridewise.frontend.capture.purity import is_immutable
from stridewise.frontend.capture.script import Symbol, is_size
from stridewise.frontend.capture.trees import leaves, map_leaves
from stridewise.frontend.numpy import geometry, probing
from stridewise.frontend.numpy.calls import LibraryCall, Slot, element, fill_and_call
from stridewise.frontend.numpy.geometry import Unsupported, alias_of
from stridewise.frontend.numpy.numbers import PythonNumber, acts_as_number, is_numeric, python_number
from stridewise.frontend.numpy.operands import asarray, destination
from stridewise.frontend.numpy.selection import DATA_DEPENDENT_SHAPE
from stridewise.frontend.numpy.storage import Literal, Storage
from stridewise.frontend.numpy.trace import Trace, names
from stridewise.frontend.numpy.tracer import Array, Flat, Scalar, Tracer
from stridewise.ir.dtypes import F64
from stridewise.ir.graph import Alias, Node
from stridewise.ir.interpret import array_view
from stridewise.ir.sizes import Size

_SMALL = 256
_DELIBERATE_MODULES = ("numpy.linalg", "numpy.fft")
_PYTHON_MODULES = ("math", "_operator", "builtins")
_DELIBERATE = names(
    "matmul matvec vecmat vecdot dot vdot inner tensordot einsum cov corrcoef convolve correlate sort "
    "argsort lexsort partition argpartition searchsorted median percentile quantile nanmedian nanpercentile "
    "nanquantile interp digitize"
)
_DATA_DEPENDENT = names(
    "nonzero flatnonzero argwhere compress extract trim_zeros unique unique_all unique_counts "
    "unique_inverse unique_values intersect1d union1d setdiff1d setxor1d roots real_if_close"
)
_MAY_DEVIATE = names("bincount delete eig eigvals getitem histogram insert lstsq polyfit repeat")
_COMPARE_EXTENTS = names("convolve correlate pinv qr svd svdvals")  # Their shapes depend on which is longer.
_MUTATORS: dict[Any, int] = {np.ufunc.at: 1}  # With the position of the argument that they change.
_MUTATORS |= dict.fromkeys((np.ndarray.sort, np.ndarray.partition, np.ndarray.put, np.ndarray.fill), 0)
_MUTATORS[operator.setitem] = 0
_MUTATORS |= dict.fromkeys((np.put, np.place, np.putmask, np.copyto, np.fill_diagonal, np.put_along_axis), 0)


def name_of(function: Any, args: Sequence[Any] = ()) -> str:
    if getattr(function, "__objclass__", None) is np.ufunc:
        return f"{args[0].__name__}.{function.__name__}"
    return str(function.__name__)


def _static(trace: Trace, value: Any) -> Any:
    """An argument that is the same on every call, and whose use runs no code of the user's."""
    value = trace.concrete(value)
    is_type = isinstance(value, type) and value.__module__.split(".")[0] in ("numpy", "builtins", "ml_dtypes")
    if not (is_immutable(value) or is_type or type(value) is np.ufunc or value is np._NoValue):
        raise Untraceable(f"it passes a {value.__class__.__name__} to a NumPy function that is not traced")
    return value


def _known(trace: Trace, value: Any) -> Any:
    """What traced code gets for a result that is the same on every call."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return trace.literal(value)
    if not (is_immutable(value) or isinstance(value, type)):
        raise Untraceable(f"NumPy returns a {type(value).__name__} to it")
    return value


def call_on_numbers(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call with no array among its arguments. NotImplemented if it makes an array of numbers that vary."""
    if not kwargs and type(function) is np.ufunc and all(map(acts_as_number, args)):
        return trace.script.derive(function, *args)
    symbols = [leaf for leaf in leaves((args, kwargs)) if type(leaf) is Symbol]
    if not kwargs and any(map(is_size, symbols)):
        if function is np.prod and len(args) == 1 and all(x.__class__ is int for x in args[0]):
            return trace.script.derive(np.int64, math.prod(args[0]))
        if function is np.broadcast_shapes:
            return trace.shown(geometry.broadcast_shapes(*map(geometry.checked_shape, trace.sized(args))))
    slots = itertools.count()
    template = map_leaves(
        lambda x: Slot(next(slots)) if type(x) is Symbol else _static(trace, x), (args, kwargs)
    )
    result = fill_and_call(function, template, *(symbol.example for symbol in symbols))
    if not symbols:
        return map_leaves(functools.partial(_known, trace), result)
    return (
        trace.script.derive(fill_and_call, function, template, *symbols)
        if is_immutable(result)
        else NotImplemented
    )


def is_small_constant(value: Any) -> bool:
    if type(value) is not Array or type(value.storage) is not Literal:
        return False
    return not value.storage.version and not geometry.is_dynamic(value.alias) and value.size <= _SMALL


def call_on_constants(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Fold a call on small constant arrays, so that their elements can become a kernel's own constants.

    NotImplemented if it involves anything else, writes, or makes a view.
    """
    given = leaves((args, kwargs))
    if not all(is_small_constant(x) or is_immutable(x) or type(x) is TypeStandIn for x in given):
        return NotImplemented
    if _written_by(function, args, kwargs):
        return NotImplemented
    args, kwargs = trace.concrete((args, kwargs))
    known = [x for x in leaves((args, kwargs)) if type(x) is np.ndarray]
    with np.errstate(all="ignore"):
        result = function(*args, **kwargs)
    arrays = [x for x in leaves(result) if isinstance(x, (np.ndarray, np.void))]
    if any(not x.size or np.may_share_memory(x, y) for x in arrays for y in known):
        return NotImplemented
    return map_leaves(functools.partial(_known, trace), result)


class _Operand(NamedTuple):
    traced: Any
    node: Node
    restore: Callable[[Any], Any] | None


def _operand(trace: Trace, value: Any, written: bool) -> _Operand:
    if type(value) is Symbol:
        return _Operand(value, trace.parameter(value, F64), type(value.example))
    if type(value) is PythonNumber:
        return _Operand(value, value.memory(), value.kind)
    if type(value) is Scalar:
        return _Operand(value, value.memory(), element)
    array = asarray(trace, value)
    return _Operand(array, array.memory(), np.copy if written else None)


def _is_passed(value: Any) -> bool:
    """Whether an argument is a run-time value. Ints are not, since they tend to decide shapes."""
    if type(value) is Symbol:
        return isinstance(value.example, (float, np.float32, np.float16))
    return type(value) in (Array, Scalar, PythonNumber, Flat, np.ndarray)


def _written_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
    outs = [kwargs.get("out"), *(args[function.nin :] if type(function) is np.ufunc else ())]
    if function in _MUTATORS:
        outs.append(args[_MUTATORS[function]])
    return [destination(out) for out in leaves(outs) if out is not None and out is not ...]


class _Call:
    """A call and its operands. Arrays that it changes are copied first, and become extra results."""

    def __init__(self, trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.trace, self.name = trace, name_of(function, args)
        self.module = getattr(function, "__module__", "")
        self.deliberate = self.name in _DELIBERATE or self.module in _DELIBERATE_MODULES
        # Only Python has Python's arithmetic, and on single numbers there is nothing to fuse.
        self.deliberate |= self.module in _PYTHON_MODULES and not any(type(x) is Array for x in args)
        self.written = _written_by(function, args, kwargs)
        self.operands: list[_Operand] = []
        self._slots: dict[int, Slot] = {}
        args, kwargs = map_leaves(self._admit, (args, kwargs))
        restores = {k: operand.restore for k, operand in enumerate(self.operands) if operand.restore}
        changes = tuple(self._slots[id(array)].number for array in self.written)
        self.described = LibraryCall(function, args, kwargs, restores, changes)

    def _admit(self, value: Any) -> Any:
        if is_size(value):
            return value.extent
        if not _is_passed(value):
            return value if type(value) is Size else _static(self.trace, value)
        if id(value) not in self._slots:
            self._slots[id(value)] = Slot(len(self.operands))
            self.operands.append(_operand(self.trace, value, any(value is x for x in self.written)))
        return self._slots[id(value)]

    def extents(self) -> list[int]:
        shapes = (x.traced.shape for x in self.operands if type(x.traced) is Array)
        return list(dict.fromkeys(n for shape in shapes for n in shape if n not in (0, 1)))

    def varying_extents(self) -> list[int]:
        """Those to try the call at, if it involves a dynamic axis."""
        extents = self.extents()
        symbolic: list[Any] = [
            n for n in (*extents, *leaves((self.described.args, self.described.kwargs))) if type(n) is Size
        ]
        return list(dict.fromkeys(extents if symbolic and self.name in _COMPARE_EXTENTS else symbolic))

    def _example(self, operand: _Operand, trial: probing.Trial) -> Any:
        """Read-only, so that an unforeseen write is an error."""
        traced, node = operand.traced, operand.node
        is_resized = type(traced) is Array and any(n in trial for n in traced.shape)
        if self.trace.has_example(node) and not is_resized:
            value = self.trace.examples.value(node)
        else:
            alias = traced.alias if isinstance(traced, Tracer) else geometry.dense_alias(node.dtype.numpy, ())
            value = probing.invented(alias, trial if is_resized else {}, self.module == "numpy.linalg")
        if value.dtype.hasobject:
            raise Untraceable("it computes with an array of Python objects")
        return array_view(value, alias_of(value)._replace(writeable=False))

    def run(self, trial: probing.Trial) -> tuple[list[Any], tuple[Any, list[Any]]]:
        """The examples for the operands, and the outcome."""
        call, examples = self.described, [self._example(operand, trial) for operand in self.operands]
        args, kwargs = map_leaves(lambda x: trial[x] if type(x) is Size else x, (call.args, call.kwargs))  # type: ignore[index]
        has_data = all(self.trace.has_example(operand.node) for operand in self.operands)
        with (
            np.errstate(all="ignore"),
            nullcontext() if has_data else warnings.catch_warnings(action="ignore"),
        ):
            return examples, replace(call, args=args, kwargs=kwargs).outcome(self.trace.dialect)(*examples)


def call_library(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a pure call to learn what it returns, and arrange for it to be made between kernels."""
    call = _Call(trace, function, args, kwargs)
    nodes, extents = [operand.node for operand in call.operands], call.varying_extents()
    on_data = any(map(trace.depends_on_data, nodes)) or bool(extents)
    if on_data and (call.name in _DATA_DEPENDENT or (function is np.where and len(args) == 1)):
        raise Untraceable(DATA_DEPENDENT_SHAPE)
    may_deviate = call.name in _MAY_DEVIATE or call.module == "numpy.lib.scimath"
    if on_data and may_deviate and trace.inputs.spoil_a_rerun:
        raise Untraceable(f"it changes an argument, and then what {call.name} returns depends on array data")
    if nodes and all(type(x.traced) is Symbol and x.traced.is_dynamic for x in call.operands):
        raise NeedsSize  # As for `np.hanning(n / 2)`, a float decides the result's shape.
    tried = (
        probing.trials(call.run, extents, [n for n in call.extents() if n not in extents])
        if extents
        else [{}]
    )
    examples, outcome = call.run(tried[0])
    found, (result, copies) = leaves(outcome), outcome
    traced = {id(copy): array for copy, array in zip(copies, call.written, strict=True)}
    traced |= _views_of_operands(call, examples, found)
    fresh = {id(x): k for k, x in enumerate(found) if id(x) not in traced and x is not None}
    wanted = [*fresh.values(), *range(len(found) - len(copies), len(found))]
    if on_data or any(map(trace.depends_on_numbers, nodes)):
        made = _emit(call, found, wanted, tried)
    else:
        made = [_known(trace, found[k]) for k in wanted]
    traced |= zip(fresh, made, strict=False)
    for array, new in zip(call.written, made[len(fresh) :], strict=True):
        _write_back(array, new)
    return map_leaves(lambda x: traced.get(id(x)), result)


def _views_of_operands(call: _Call, examples: list[Any], found: list[Any]) -> dict[int, Any]:
    arrays = list({id(x): x for x in found if type(x) is np.ndarray}.values())
    if any(np.may_share_memory(*pair) for pair in itertools.combinations(arrays, 2)):
        raise Untraceable(f"the results of {call.name} share memory")
    views = {}
    for array, (operand, example) in itertools.product(arrays, zip(call.operands, examples, strict=True)):
        if np.may_share_memory(array, example):
            source = operand.traced
            if len(examples) > 1 or type(source) is not Array or array.dtype != source.dtype:
                raise Untraceable(f"{call.name} returns a view that may depend on array data")
            if array is not example and (geometry.is_dynamic(source.alias) or call.varying_extents()):
                raise NeedsSize
            offset = source.alias.offset + geometry.address_of(array) - geometry.address_of(example)
            alias = alias_of(array, offset)._replace(writeable=source.alias.writeable)
            views[id(array)] = source if array is example else source.viewed(alias)
    return views


def _emit(call: _Call, found: list[Any], wanted: list[int], tried: list[probing.Trial]) -> list[Any]:
    """Add the call to the graph; returns tracers for the `wanted` among the leaves of its outcome."""
    trace = call.trace
    for k in wanted:
        if type(found[k]) not in (np.ndarray, bool, int, float) and not is_numeric(type(found[k])):
            raise Untraceable(f"{call.name} returns a {type(found[k]).__name__}")
    examples = [np.asarray(found[k]) for k in wanted]
    aliases = _fitted(call, examples, wanted, tried) if tried[0] else list(map(alias_of, examples))
    described = replace(call.described, count=len(found), wanted=tuple(wanted), expected=tuple(aliases))
    storages = _emit_call(trace, described, [x.node for x in call.operands], call.name, call.deliberate)
    trace.examples.values.update({storage.array(): x for storage, x in zip(storages, examples, strict=True)})
    return [as_kind(trace, storage, type(found[k])) for k, storage in zip(wanted, storages, strict=True)]


def _fitted(call: _Call, examples: list[Any], wanted: list[int], tried: list[probing.Trial]) -> list[Alias]:
    """The symbolic layouts of a call's results, of which `examples` are from the first trial."""
    outcomes, aliases = [leaves(call.run(trial)[1]) for trial in tried], []
    if len({tuple(map(np.ndim, outcome)) for outcome in outcomes}) > 1:
        raise NeedsSize
    for k, example in zip(wanted, examples, strict=True):
        columns = zip(*(np.shape(outcome[k]) for outcome in outcomes), strict=True)
        shape = tuple(probing.fitted_extent(call.name, tried, column) for column in columns)
        aliases.append(geometry.dense_alias(example.dtype, shape, geometry.order_of(example)))
    return aliases


def call_known(
    trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Alias, why: str = ""
) -> Storage:
    """A deliberate call whose one result a rule has worked out, so that it need not run while tracing."""
    call = _Call(trace, function, args, kwargs)
    described = replace(call.described, expected=(expected,))
    return _emit_call(trace, described, [x.node for x in call.operands], call.name, True, why)[0]


def _emit_call(
    trace: Trace, call: LibraryCall, operands: list[Node], name: str, deliberate: bool, why: str = ""
) -> list[Storage]:
    if any(alias.dtype.hasobject for alias in call.expected):
        raise Untraceable(f"{name} returns Python objects")
    # An `errstate` block inside the function silences the call on every run.
    silenced = {kind: mode for kind, mode in np.geterr().items() if mode != trace.outer_errstate[kind]}
    memories = replace(call, silenced=silenced).emit(
        trace.graph, operands, name, deliberate, why, trace.dialect
    )
    return [Storage(trace.graph, alias, memory=x) for alias, x in zip(call.expected, memories, strict=True)]


def as_kind(trace: Trace, storage: Storage, kind: type) -> Any:
    if kind in (bool, int, float):
        return python_number(trace, storage.read(storage.whole), kind)
    return (Array if kind is np.ndarray else Scalar)(trace, storage, storage.whole)


def _write_back(target: Array, new: Tracer) -> None:
    try:
        target.write(new.read())
    except Unsupported:
        target.require_writeable()
        target.storage.overwrite(target.alias, new.memory())
