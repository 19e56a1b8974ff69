"""The contract between capture, which handles Python, and the tracer of one array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from stridewise.frontend.capture.script import Script
from stridewise.ir.graph import Failure, Graph, Node
from stridewise.ir.layout import TensorSpec


class Session(Protocol):
    """What capture offers to a library's tracer, for one trace."""

    graph: Graph
    script: Script

    def mark_line(self) -> None:
        """Stamp the nodes that follow with the user's current line."""

    def raising_outcome(self) -> tuple[bool, Failure] | None:
        """If the user's code is testing a value only to raise an error, which truth value raises what."""

    def inline(self, function: FunctionType) -> Callable[..., Any]:
        """A copy of the library's own Python function whose globals are stand-ins. It adds no guards."""

    def computed(self, example: Any, expression: str, label: str) -> Any:
        """A tracer for an array that the script makes on each call. Its layout is guarded."""

    def redirected(self, owner: Any, name: str) -> Any:
        """What a tracer answers for one of the attributes in `bytecode.REDIRECTED`."""


class Output(NamedTuple):
    """How a traced value is returned: a memory node, and what to apply to its array, if anything."""

    memory: Node
    convert: Callable[[Any], Any] | None = None


class Alternatives:
    """A traced value that is `yes if condition else no`, where the two differ in type."""

    __slots__ = ()
    condition: Any
    yes: Any
    no: Any


class Library(Protocol):
    """The tracer of one array library, for one trace."""

    def is_array(self, value: Any) -> bool:
        """Whether a value is one of the library's plain arrays."""

    def admit(self, array: Any, slot: int) -> Any:
        """A tracer for a plain array, an argument or a captured one, that fills a program input."""

    def stand_in(self, original: Any) -> Any | None:
        """What traced code gets in place of one of the library's functions, types or helper objects.

        None if the object is not the library's. The answer may be the original, if that is pure and safe.
        """

    def is_traced(self, value: Any) -> bool: ...

    def has_written(self) -> bool:
        """Whether traced code has changed an argument or a captured array."""

    def python_function(self, function: Callable[..., Any], *args: Any) -> Any:
        """`bool`, `int`, `float` or a function of `math`, of numbers among which one is traced."""

    def choose(self, condition: Any, yes: Any, no: Any) -> Any:
        """`yes if condition else no`, for numbers, any of which may be traced."""

    def type_of(self, value: Any) -> type:
        """`type(value)`, as the plain function would see it, of a traced value."""

    def rehome(self, result: Any, spec: TensorSpec) -> Any:
        """A copy of a traced result that lies as `spec` says. Their shapes and dtypes agree."""

    def finish(self, results: Sequence[Any]) -> list[Output]:
        """Emit the writes to arguments, and return the traced results. One object gets one Output."""

    def close(self) -> None:
        """Let go of the traced call's arrays."""
