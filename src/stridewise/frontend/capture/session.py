"""One trace: call a copy of the function on stand-ins, and collect its graph, script and result."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, cast

from stridewise.errors import LayoutError, Untraceable
from stridewise.exclusive import exclusive
from stridewise.frontend.capture.bytecode import raising_branches
from stridewise.frontend.capture.functions import Functions
from stridewise.frontend.capture.inline import Inliner
from stridewise.frontend.capture.library import Library, Output, Session
from stridewise.frontend.capture.objects import Objects
from stridewise.frontend.capture.outside import History, Outside
from stridewise.frontend.capture.proxies import Globals, Source, is_traced_code
from stridewise.frontend.capture.results import Results
from stridewise.frontend.capture.script import Script
from stridewise.frontend.capture.stand_ins import StandIns
from stridewise.ir.graph import Alias, Failure, Graph, Origin
from stridewise.ir.layout import TensorSpec

MAX_NODES = 250_000


@dataclasses.dataclass
class Trace:
    """The script reads positional arguments as a0, a1... and keyword arguments from `kwargs`."""

    graph: Graph
    script: Script
    outputs: list[Output]
    result: str  # The expression that builds the result from the converted outputs r0, r1...
    arrays: list[Source]  # Every outside array. The caller guards their layouts and overlap.
    layouts: dict[int, Alias] = dataclasses.field(default_factory=dict)  # By slot, if traced on blanks.
    place: str | None = None  # The device of the tensors that it was traced on, if it was.

    def forget_examples(self) -> None:
        """Let go of the traced call's arrays, once their guards are written."""
        self.script.inputs[:] = [given._replace(example=None) for given in self.script.inputs]
        self.arrays.clear()


class Refusal(Exception):
    """A function can't be traced. If the user's code `raised`, as it may plainly too, that is the cause."""

    def __init__(self, reason: str, origin: Origin | None, script: Script, raised: bool = False) -> None:
        super().__init__(f"{origin}: {reason}" if origin else reason)
        self.origin, self.script, self.raised = origin, script, raised

    def error(self) -> BaseException:
        """What the traced code raised, with a note of the user's line."""
        assert self.__cause__
        self.__cause__.add_note(f"while tracing {self.origin}")
        return self.__cause__


@exclusive
def trace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    library_factory: Callable[[Session], Library],
    history: History | None = None,
    layouts: Sequence[TensorSpec] | None = None,
) -> Trace:
    """Trace one call, with no effect on the outside. Raises Refusal, or LayoutError for wrong `layouts`."""
    session = _Session(library_factory, history or History())
    try:
        # An error skips the exit of a `with np.errstate(...)`, so that state must not be the caller's.
        return contextvars.copy_context().run(session.run, function, args, kwargs, layouts)
    except (Untraceable, Exception) as error:
        line = session.functions.refused_at or _user_line(_frames(error))
        if isinstance(error, LayoutError) and not line:
            raise
        reason = str(error) if isinstance(error, Untraceable) else f"tracing raised {error!r}"
        raised = _raised_by_user(error)
        raise Refusal(reason, line or definition_of(function), session.script, raised) from error
    finally:
        session.close()


def definition_of(function: Callable[..., Any]) -> Origin | None:
    code = _code_of(function)
    return Origin(code.co_filename, code.co_firstlineno) if code else None


def _code_of(function: Any) -> CodeType | None:
    """The code that the user wrote for a callable, behind its decorators."""
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _parameter_names(function: Any) -> tuple[str, ...]:
    """Those that a call's positional arguments fill."""
    code = _code_of(function)
    if isinstance(function, functools.partial):
        return _parameter_names(function.func)[len(function.args) :]
    takes_self = inspect.ismethod(function) or not inspect.isfunction(inspect.unwrap(function))
    return code.co_varnames[takes_self : code.co_argcount] if code else ()


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames that an exception passed through, innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def _is_users(frame: FrameType) -> bool:
    return type(frame.f_globals) is Globals and frame.f_globals.of_user


def _user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame and not _is_users(frame):
        frame = frame.f_back
    return frame


def _raised_by_user(error: BaseException) -> bool:
    """An error inside a copy of another library's function is more likely due to the stand-ins."""
    copies = [frame for frame, _ in _frames(error) if is_traced_code(frame)]
    return not isinstance(error, Untraceable) and all(map(_is_users, copies[:1]))


def _user_line(frames: Iterable[tuple[FrameType, int]]) -> Origin | None:
    return next((Origin(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)), None)


class _Session:
    def __init__(self, library_factory: Callable[[Session], Library], history: History) -> None:
        self.graph, self.script = Graph(), Script()
        self.graph.limit = MAX_NODES
        self.outside = outside = Outside(self.script, history)
        self.functions = Functions(outside)
        outside.resolver = objects = Objects(outside, self.functions)
        outside.stand_in = StandIns(objects)
        self._objects, self._inliner = objects, Inliner(outside.stand_in)
        outside.library = self.library = library_factory(self)

    def mark_line(self) -> None:
        if frame := _user_frame():
            origin = Origin(frame.f_code.co_filename, frame.f_lineno)
            if self.graph.symbols and origin != self.graph.origin:
                self.graph.symbols.unequal.clear()  # The function has lived with those.
            self.graph.origin = origin

    def raising_outcome(self) -> tuple[bool, Failure] | None:
        frame = _user_frame()
        if not frame or not (branch := raising_branches(frame.f_code).get(frame.f_lasti)):
            return None
        return branch.outcome, branch.failure(cast(Globals, frame.f_globals).original)

    def inline(self, function: FunctionType) -> Callable[..., Any]:
        return self._inliner.copy(function)

    def computed(self, example: Any, expression: str, label: str) -> Any:
        return self.outside.part(example, expression, label)

    def redirected(self, owner: Any, name: str) -> Any:
        return self._objects.redirected(owner, name)

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        layouts: Sequence[TensorSpec] | None,
    ) -> Trace:
        script, outside, names = self.script, self.outside, _parameter_names(function)
        labels = [*names, *(f"args[{k}]" for k in range(len(args) - len(names)))]
        positional = [outside.admit(Source(x, f"a{k}", labels[k]), argument=True) for k, x in enumerate(args)]
        if kwargs:
            script.require(f"(*kwargs,) == {script.constant(tuple(kwargs))}", "the keyword arguments")
        keywords = {
            name: outside.part(value, f"kwargs[{script.constant(name)}]", name, argument=True)
            for name, value in kwargs.items()
        }
        returned = outside.fixed(function, getattr(function, "__name__", "the function"))(
            *positional, **keywords
        )
        outside.finish()
        results = Results(outside, returned, layouts)
        outputs = self.library.finish(results.traced)
        can_fail = any(node.op != "write" for node in self.graph.effects)
        if self.functions.handles_errors and self.graph.epoch and can_fail:  # It could not start afresh.
            raise Untraceable("it handles exceptions that may arise after it has changed an argument")
        return Trace(self.graph, script, outputs, results.expression, outside.arrays)

    def close(self) -> None:
        """Break the cycles among the parts, which would keep the caller's arrays until a collection."""
        self.library.close()
        for part in (self.outside.stand_in, self.outside, self.functions, self):
            vars(part).clear()
