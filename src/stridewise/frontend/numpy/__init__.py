"""The NumPy front end: runs a function on tracers, and records what NumPy would have done as a graph.

tracer, operators, selection,   what traced code holds in place of arrays, `x[mask]`, numbers
numbers, choices                and `max(a, b)`
storage, inputs, overlap        the memory behind them, and NumPy's order of copying within it
geometry, dynamic               NumPy's rules for shapes and strides
trace, operands                 the state of a trace, the table of rules, and argument conversion
ufuncs, pointwise, reductions,  the rules
views, creation, indexing,
products, einsum, helpers,
layers, special
library_calls, calls, probing   everything that has no rule
stand_ins                       what `np.<name>` means inside a trace
blanks, cupy                    the same tracer, for arguments with no data, and for CuPy's arrays
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.capture.library import Output
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.numpy import (  # noqa: F401 (rules)
    creation,
    helpers,
    indexing,
    pointwise,
    products,
    reductions,
    views,
)
from stridewise.frontend.numpy.calls import element
from stridewise.frontend.numpy.choices import Choice, call_on_choices, choose
from stridewise.frontend.numpy.geometry import Placeholder, Unsupported
from stridewise.frontend.numpy.library_calls import (
    call_library,
    call_on_constants,
    call_on_numbers,
    is_small_constant,
)
from stridewise.frontend.numpy.numbers import PythonNumber, acts_as_number, convert
from stridewise.frontend.numpy.selection import DATA_DEPENDENT_SHAPE, Selection, call_on_selections
from stridewise.frontend.numpy.special import scipy_rule
from stridewise.frontend.numpy.stand_ins import stand_in
from stridewise.frontend.numpy.storage import Storage
from stridewise.frontend.numpy.trace import MAKERS, RULES, Trace
from stridewise.frontend.numpy.tracer import Array, Scalar, Traced
from stridewise.ir.graph import Alias, Node
from stridewise.ir.layout import TensorSpec

__all__ = ["NumpyTracing", "supported_names"]

_NO_VALUE = np._NoValue


class NumpyTracing(Trace):
    """NumPy's `Library`, for one trace."""

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.session.mark_line()
        if kwargs:
            kwargs = {name: value for name, value in kwargs.items() if value is not _NO_VALUE}
        kinds = set(map(type, args))
        if Choice in kinds:
            return call_on_choices(self, function, args, kwargs)
        if Selection in kinds and function not in (operator.getitem, operator.setitem):
            return call_on_selections(self, function, args, kwargs)
        result = NotImplemented
        if Array not in kinds and function not in MAKERS and not _holds_arrays((args, kwargs)):
            result = call_on_numbers(self, function, args, kwargs)
        elif args and is_small_constant(args[0]):
            result = call_on_constants(self, function, args, kwargs)
        if result is not NotImplemented:
            return result

        if rule := RULES.get(function) or scipy_rule(function) or creation.scalar_type_rule(function):
            try:
                return rule(self, *args, **kwargs)
            except Unsupported:
                pass
            except TypeError as error:  # Unless the rule never began, as it names a parameter otherwise.
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
        return call_library(self, function, args, kwargs)

    def is_array(self, value: Any) -> bool:
        return type(value) is np.ndarray or type(value) is np.memmap

    def admit(self, array: Any, slot: int) -> Array:
        storage = self.inputs.add(array, slot)
        if type(getattr(array, "base", None)) is Placeholder:
            self.unknown.add(storage.argument)
        return Array(self, storage, storage.whole)

    def stand_in(self, original: Any) -> Any | None:
        return stand_in(self, original)

    def is_traced(self, value: Any) -> bool:
        return issubclass(type(value), Traced)

    def has_written(self) -> bool:
        return bool(self.inputs.written)

    def python_function(self, function: Callable[..., Any], *args: Any) -> Any:
        self.session.mark_line()
        for arg in args:
            if type(arg) is Choice:
                return arg.distribute(functools.partial(self.python_function, function), args)
        if not any(map(self.is_traced, args)):
            return self.script.derive(function, *args)
        if not all(type(x) is Scalar or acts_as_number(x) or (type(x) is Array and not x.ndim) for x in args):
            return function(*args)
        if isinstance(function, type) and len(args) == 1:
            return convert(self, function, args[0])
        return call_library(self, function, args, {})

    def choose(self, condition: Any, yes: Any, no: Any) -> Any:
        return choose(self, condition, yes, no)

    def type_of(self, value: Any) -> type:
        return value.__class__  # type: ignore[no-any-return]

    def rehome(self, result: Any, spec: TensorSpec) -> Any:
        if type(result) is Scalar:
            return result
        # Memory is allocated forwards, so a negative stride takes a reversed view of a reversed copy.
        layout = spec.layout_at(result.shape)
        flips = (*(slice(None, None, -1 if stride < 0 else 1) for stride in layout.strides), ...)
        whole = Alias(layout.numpy_dtype, layout.shape, tuple(map(abs, layout.strides)), 0, True)
        home = Array(self, Storage(self.graph, whole, result[flips].read()), whole)
        return home if whole.strides == layout.strides else home[flips]

    def close(self) -> None:
        self.inputs.close()
        vars(self).clear()

    def finish(self, results: Sequence[Any]) -> list[Output]:
        exported: dict[Storage, Node] = {}

        def output(result: Any) -> Output:
            if type(result) is PythonNumber:
                return Output(result.memory(), result.kind)
            if type(result) is Scalar:
                return Output(result.memory(), element)
            if type(result) is not Array:
                raise Untraceable(
                    DATA_DEPENDENT_SHAPE if type(result) is Selection else "it returns an iterator"
                )
            if result.storage not in exported:
                exported[result.storage] = result.storage.export()
            return Output(result.within(exported[result.storage]))

        outputs = [output(result) for result in results]
        self.inputs.emit_writes()
        return outputs


def _holds_arrays(tree: Any) -> bool:
    return any(issubclass(type(leaf), (Traced, np.ndarray)) for leaf in leaves(tree))


def supported_names() -> list[str]:
    """The NumPy functions and array methods that compile to kernels, in their usual uses."""
    owners = {"np": np, "np.linalg": np.linalg, "np.lib.stride_tricks": np.lib.stride_tricks}
    owners |= {"ndarray": np.ndarray, "ufunc": np.ufunc}  # type: ignore[dict-item]
    ruled = set(map(id, RULES))
    return sorted(
        f"{prefix}.{name}"
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if id(value) in ruled and not name.startswith("_")
    )
