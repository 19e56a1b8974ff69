"""The state of one trace, and the table of rules that turn NumPy calls into graph nodes."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from stridewise.errors import NeedsSize, Untraceable
from stridewise.frontend.capture.library import Session
from stridewise.frontend.capture.proxies import TypeStandIn
from stridewise.frontend.capture.script import Symbol, with_sizes
from stridewise.frontend.capture.trees import map_leaves
from stridewise.frontend.numpy.calls import Dialect
from stridewise.frontend.numpy.geometry import NumpyArray, NumpyDType, Order, dense_alias, is_dynamic
from stridewise.frontend.numpy.inputs import Inputs
from stridewise.frontend.numpy.storage import Literal, Storage
from stridewise.frontend.numpy.tracer import Array, Scalar, Traced, Tracer
from stridewise.frontend.products import Products
from stridewise.ir import sizes
from stridewise.ir.dtypes import BOOL, DType
from stridewise.ir.graph import Failure, Node, reachable
from stridewise.ir.interpret import Interpreter, array_view
from stridewise.ir.resize import is_sized

Rule = TypeVar("Rule", bound=Callable[..., Any])

DYNAMIC_AXIS = "a dynamic axis"
"""The label of every number that is computed from one."""

RULES: dict[Any, Callable[..., Any]] = {}
"""For a NumPy function or method, its traced version, which takes the Trace as an extra first argument.
A rule that raises `Unsupported` before it has written anything leaves the call to NumPy."""

MAKERS: set[Any] = set()
"""The functions that are traced even when no argument is, since their result is a formula of its index."""


def rule(*functions: Any, maker: bool = False) -> Callable[[Rule], Rule]:
    def register(implementation: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, implementation))
        MAKERS.update(functions if maker else ())
        return implementation

    return register


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class FunctionStandIn:
    """What traced code holds in place of a NumPy function."""

    def __init__(self, trace: Trace, original: Any) -> None:
        self.trace, self.original = trace, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace.call(self.original, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.original, name)
        if not callable(attribute):
            return attribute
        method = getattr(type(self.original), name)
        return lambda *args, **kwargs: self.trace.call(method, self.original, *args, **kwargs)


class Trace(abc.ABC):
    # These are for a library that only mirrors NumPy to override.
    dialect = Dialect()
    array_type: type = np.ndarray
    device = "cpu"
    wraps_indices = False  # Whether index arrays wrap around, where NumPy raises IndexError.

    def __init__(self, session: Session, products: Products) -> None:
        self.session, self.graph, self.script = session, session.graph, session.script
        self.products = products
        self.inputs = Inputs(self.graph)
        self.examples = Interpreter(_Examples(session))  # type: ignore[arg-type]
        self.outer_errstate: Any = np.geterr()
        self.raising_branch: Failure | None = None  # What a true branch on data is known to raise.
        self.raised_by_user: set[Failure] = set()
        self.sees_layouts = False  # Whether values may depend on strides, or on what is a view.
        self.unknown: set[Node] = set()  # The nodes that have no example to compute them from.
        self._symbols: dict[Node, Symbol] = {}
        self._literals: set[Node] = set()
        self._placed: dict[int, str] = {}
        self._varying: set[Node] = set()  # The nodes that depend on array data...
        self._classified = 0  # ...among the first this many.

    @abc.abstractmethod
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Trace one call of a NumPy function, ufunc or unbound method."""

    @abc.abstractmethod
    def python_function(self, function: Callable[..., Any], *args: Any) -> Any:
        """Trace one of Python's own functions of numbers."""

    # Making tracers

    def new(self, value: Node, order: Order | None = None, dtype: NumpyDType | None = None) -> Array:
        """A fresh array. `dtype` may ask for the other byte order."""
        whole = dense_alias(value.dtype.numpy if dtype is None else dtype, value.shape, order)
        return Array(self, Storage(self.graph, whole, value), whole)

    def scalar(self, value: Node) -> Any:
        """A NumPy scalar; a real one if its value is known."""
        if value.op == "constant":
            return value.dtype.numpy.type(value.attr)
        whole = dense_alias(value.dtype.numpy, ())
        return Scalar(self, Storage(self.graph, whole, value), whole)

    def result(self, value: Node, order: Order | None = None) -> Any:
        """What a ufunc returns: an array, or a scalar where there are no axes."""
        return self.new(value, order) if value.shape else self.scalar(value)

    def literal(self, known: NumpyArray) -> Array:
        """An array that nothing outside the trace refers to."""
        storage = Literal(self.graph, known, self._bind_literal)
        return Array(self, storage, storage.whole)

    def _bind_literal(self, known: NumpyArray) -> Node:
        if id(known) not in self._placed:  # The script keeps it alive, as an example.
            self._placed[id(known)] = self.script.constant(self.dialect.placed(known))
        node = self.graph.argument(self.script.slot(self._placed[id(known)], known, "a constant"))
        self._literals.add(node)
        return node

    def parameter(self, symbol: Symbol, dtype: DType) -> Node:
        """A number that is passed on each call."""
        node = self.graph.scalar(symbol.slot(), dtype)
        self._symbols[node] = symbol
        return node

    # Leaving the trace

    def depends_on_data(self, node: Node) -> bool:
        """Or on a dynamic axis."""
        varying, unknown = self._varying, self.unknown
        for fresh in self.graph.nodes[self._classified : node.id + 1]:
            if not unknown.isdisjoint(fresh.args) or (self.graph.symbols and is_sized(fresh)):
                unknown.add(fresh)
            if (fresh.op == "argument" and fresh not in self._literals) or not varying.isdisjoint(fresh.args):
                varying.add(fresh)
        self._classified = max(self._classified, node.id + 1)
        return node in varying or node in unknown

    def has_example(self, node: Node) -> bool:
        return not (self.depends_on_data(node) and node in self.unknown)

    def depends_on_numbers(self, node: Node) -> list[Symbol]:
        return [self._symbols[x] for x in reachable([node]) if x in self._symbols] if self._symbols else []

    def evaluate(self, node: Node, reason: str) -> Any:
        """The value of a node that no array input affects. The numbers that do are pinned."""
        if self.depends_on_data(node):
            raise Untraceable(reason) if node in self._varying else NeedsSize
        for symbol in self.depends_on_numbers(node):
            symbol.pin()
        return self.examples.value(node)

    def truth(self, value: Node) -> bool:
        """The outcome of a branch on one element. A branch that only raises becomes a check."""
        graph, holds = self.graph, self.graph.cast(value, BOOL)
        failure, raising = self.raising_branch, True
        # The plain function then starts afresh, to raise its own error, so nothing may be written yet.
        may_check = not failure and not self.inputs.spoil_a_rerun
        if may_check and (outcome := self.session.raising_outcome()) is not None:
            raising, failure = outcome
            self.raised_by_user.add(failure)
        if failure:
            graph.check(graph.apply("not", holds) if raising else holds, failure)
            return not raising
        return bool(self.evaluate(holds, "it branches on array data").item())

    def known_array(self, tracer: Tracer, reason: str) -> NumpyArray:
        """The contents of a tracer, read-only, since a change to them would not reach the trace."""
        storage, frozen = tracer.storage, tracer.alias._replace(writeable=False)
        is_known = type(storage) is Literal and not storage.version
        memory = storage.known if is_known else self.evaluate(storage.array(), reason)  # type: ignore[attr-defined]
        if is_dynamic(frozen):
            raise NeedsSize
        return array_view(memory, frozen)

    def concrete(self, tree: Any) -> Any:
        """Shapes, axes, dtypes and the like, as NumPy itself can take them."""
        return tree if tree is None or type(tree) is int else map_leaves(self._concrete, tree)

    def sized(self, tree: Any) -> Any:
        """The same, but where a rule can take a Size for a dynamic extent."""
        return self.concrete(with_sizes(tree) if self.graph.symbols else tree)

    def shown(self, value: Any) -> Any:
        """A size, or a tuple of them, as traced code may have it."""
        if sizes.is_static(value):
            return value
        if type(value) is tuple:
            return tuple(map(self.shown, value))
        script, symbols, label = self.script, value.symbols, DYNAMIC_AXIS
        inputs = {name: Symbol(script, name, symbols.hints[name], label) for name in symbols.slots}
        variable = sizes.Binding(symbols, inputs, script.derive)(value).variable
        return Symbol(script, variable, value.hint, label, True, value)

    def _concrete(self, value: Any) -> Any:
        kind = type(value)
        if kind is Symbol:
            return value.pin()
        if kind is TypeStandIn or kind is FunctionStandIn:
            return value.original
        if kind is slice:
            return slice(*map(self._concrete, (value.start, value.stop, value.step)))
        if issubclass(kind, Traced):
            return value.concrete("a shape, axis or option depends on array data")
        return value

    def dtype(self, spelling: Any, default: Any = None) -> NumpyDType:
        dtype: NumpyDType = np.dtype(default if spelling is None else self.concrete(spelling))
        return dtype


class _Examples:
    """The inputs of the call being traced, which grow as captured arrays are found."""

    def __init__(self, session: Session) -> None:
        self._inputs = session.script.inputs

    def __getitem__(self, slot: int) -> Any:
        return self._inputs[slot].example
