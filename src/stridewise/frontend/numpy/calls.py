"""A call of NumPy's between kernels, as data: it can be saved, and made again for another array library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stridewise.errors import Deviation
from stridewise.frontend.capture.trees import leaves, map_leaves
from stridewise.frontend.numpy.geometry import NumpyArray, order_of, significant_strides
from stridewise.ir.graph import Alias, Callee, Graph, Node
from stridewise.ir.interpret import array_view
from stridewise.ir.sizes import Size

_MAX_REMEMBERED_SIZES = 64


class Dialect:
    """How a program calls NumPy. A library that only mirrors NumPy has another."""

    as_array: Callable[[Any], Any] = staticmethod(np.asarray)

    def placed(self, known: NumpyArray) -> Any:
        """A constant, as an array that kernels can read."""
        return known

    def runnable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of NumPy's, for the arrays that a program runs on."""
        return function

    def layout_of(self, result: Any) -> Alias:
        return Alias(result.dtype, result.shape, result.strides, 0, True)

    def conformed(self, result: Any, expected: Alias) -> Any:
        """A result with the strides that the trace gave it. Another shape is for the caller to report."""
        if _layout(result) == _layout(expected) or result.shape != expected.shape:
            return result
        order = order_of(expected)
        copy = np.empty([result.shape[axis] for axis in order], result.dtype).transpose(np.argsort(order))
        copy[...] = result
        return copy


@dataclass(frozen=True)
class Slot:
    """The place of a run-time value among a call's arguments."""

    number: int


def filled(template: Any, values: Sequence[Any]) -> Any:
    return map_leaves(lambda x: values[x.number] if type(x) is Slot else x, template)


def fill_and_call(function: Any, template: Any, *values: Any) -> Any:
    args, kwargs = filled(template, values)
    return function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """Its outcome is the leaves of what `function` returns, and then the operands that it `changes`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # By operand, from what the run time passes to what the plain function would. Arrays need none.
    restores: dict[int, Callable[[Any], Any]] = field(default_factory=dict)
    changes: tuple[int, ...] = ()
    count: int = 1  # Of the leaves in the outcome...
    wanted: tuple[int, ...] = (0,)  # ...of which these are the call's results.
    expected: tuple[Alias, ...] = ()  # Their layouts, unless those are certain.
    silenced: dict[str, Any] = field(default_factory=dict)  # What an `np.errstate` around the call changed.
    before_writes: bool = False  # No argument has changed yet, which its errors then say.

    def emit(
        self,
        graph: Graph,
        operands: Sequence[Node],
        name: str,
        deliberate: bool = True,
        why: str = "",
        dialect: Dialect = Dialect(),  # noqa: B008 (it has no state)
    ) -> list[Node]:
        """Add the call to a graph. Each Size in it becomes one more operand."""
        call = replace(self, before_writes=not graph.epoch)
        described = (self.args, self.kwargs, self.expected)
        if graph.symbols and (
            symbolic := list(dict.fromkeys(x for x in leaves(described) if type(x) is Size))
        ):
            slots = {size: Slot(len(operands) + k) for k, size in enumerate(symbolic)}
            args, kwargs, expected = map_leaves(lambda x: slots[x] if type(x) is Size else x, described)
            restores = self.restores | {slot.number: int for slot in slots.values()}
            call = replace(call, args=args, kwargs=kwargs, expected=expected, restores=restores)
            operands = [*operands, *map(graph.size, symbolic)]  # type: ignore[arg-type]
        callee = NumpyCallee(name, call.bind(name, dialect), deliberate, why, call=call)
        return graph.call(callee, operands, len(self.wanted))

    def outcome(self, dialect: Dialect) -> Callable[..., tuple[Any, list[Any]]]:
        """A function from the operands to the call's own result, and the operands that it changed."""
        function, template = dialect.runnable(self.function), (self.args, self.kwargs)
        restore, as_array, changes = self.restores.get, dialect.as_array, self.changes

        def run(*values: Any) -> tuple[Any, list[Any]]:
            given = [restore(k, as_array)(value) for k, value in enumerate(values)]
            return fill_and_call(function, template, *given), [given[k] for k in changes]

        return run

    def bind(self, name: str, dialect: Dialect) -> Callable[..., Sequence[Any]]:
        """The function of a Callee."""
        results = self._results(name, dialect)
        slots = [x.number for x in leaves(self.expected) if type(x) is Slot]
        first, expected = min(slots, default=0), self.expected

        @functools.lru_cache(maxsize=_MAX_REMEMBERED_SIZES)
        def expected_at(numbers: tuple[int, ...]) -> Any:
            return filled(expected, (*[0] * first, *numbers))

        conform, layout_of, always = dialect.conformed, dialect.layout_of, type(dialect) is not Dialect

        def checked(*values: Any) -> Sequence[Any]:
            try:
                return conformed(results(*values), values)
            except Exception as error:
                vars(error)["before_writes"] = self.before_writes
                raise

        def conformed(found: list[Any], values: tuple[Any, ...]) -> Sequence[Any]:
            for k, alias in enumerate(expected_at(values[first:]) if slots else expected):
                x = found[k]
                if always or (x.dtype, x.shape, x.strides) != alias[:3]:
                    found[k] = conform(x, alias) if always or slots else x
                    if (layout := _layout(layout_of(found[k]))) != _layout(alias):
                        raise Deviation(f"{name} returned {layout}, where the trace has {_layout(alias)}")
            return found

        return np.errstate(**self.silenced)(checked) if self.silenced else checked

    def _results(self, name: str, dialect: Dialect) -> Callable[..., list[Any]]:
        run, as_array, count, wanted = self.outcome(dialect), dialect.as_array, self.count, self.wanted
        function, arity = dialect.runnable(self.function), len(self.args)

        def results(*values: Any) -> list[Any]:
            found = leaves(run(*values))
            if len(found) != count:
                raise Deviation(f"{name} returned another number of results")
            return [as_array(found[k]) for k in wanted]

        def product(*values: Any) -> list[Any]:
            return [as_array(function(*values[:arity]))]

        is_direct = self.args == tuple(map(Slot, range(arity))) and min(self.restores, default=arity) >= arity
        return product if self.function in (np.matmul, np.dot) and is_direct and not self.kwargs else results


@dataclass(frozen=True, eq=False, kw_only=True)
class NumpyCallee(Callee):
    call: LibraryCall


def _layout(array: Alias | NumpyArray) -> tuple[Any, ...]:
    return array.dtype, array.shape, significant_strides(array)


# What a program calls that is no function of NumPy's.


def element(array: Any) -> Any:
    return array[()]


def assigned(old: NumpyArray, new: NumpyArray, place: Alias) -> NumpyArray:
    copy = old.copy("K")
    array_view(copy, place)[...] = new
    return copy


def view_at(base: NumpyArray, offset: Any, alias: Alias) -> NumpyArray:
    writeable = alias.writeable and base.flags.writeable
    return array_view(base, alias._replace(offset=int(offset), writeable=writeable))
