"""A program from a file. With no function to fall back on, it raises every error by itself."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NoReturn

from stridewise.dispatch.entry import Form, unguarded_entry
from stridewise.dispatch.libraries import is_array, is_plain_array
from stridewise.errors import LayoutError, StridewiseError
from stridewise.explanation.causes import Assumptions
from stridewise.frontend.capture.session import Refusal, Trace
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.numpy.trace import DYNAMIC_AXIS
from stridewise.program.base import OfCases
from stridewise.runtime import kernels
from stridewise.saved import contents


class Loaded(OfCases):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._held, self._extras = contents.read(path)
        self.__name__ = self._held.name
        self._cases, self._explanation = self._held.cases(), self._held.explanation()
        kernels.ship(self._extras)

    def _mlir(self) -> str:
        if contents.MLIR not in self._extras:
            raise StridewiseError(
                f"the file of {self.__name__} has no MLIR: the function has none, or captures more than "
                f"{contents.MAX_BYTES_FOR_MLIR:,} bytes of arrays. Export it from the program that "
                "compile returns."
            )
        return self._extras[contents.MLIR].decode()

    def _contents(self) -> Iterator[contents.Contents]:
        yield self._held

    def _missed(self, args: tuple[Any, ...]) -> NoReturn:
        held, name = self._held, self.__name__
        sizes = held.arguments.sizes_in(args, name)
        if len(args) != held.arity:
            raise TypeError(f"{name} was compiled for {held.arity} arguments, but got {len(args)}")
        if unusual := [x for x in leaves(args) if is_array(x) and not is_plain_array(x)]:
            raise LayoutError(f"{name} expects plain, strided arrays, found a {type(unusual[0]).__name__}")
        outcomes = [each.outcome for each in held.attempts if each.has_sizes(sizes)]
        traces = [outcome for outcome in outcomes if isinstance(outcome, Trace)]
        changes = [_change(trace, args) for trace in traces or [held.principal]]
        if all(changes) and DYNAMIC_AXIS not in changes[0]:
            raise StridewiseError(
                f"{name} was saved for other arguments: {changes[0]}. Only arrays, floats, and ints that "
                "serve as numbers may change between calls. Compile and save it for these arguments too."
            )
        for refusal in outcomes:
            if isinstance(refusal, Refusal) and refusal.__cause__:
                error = type(refusal.__cause__)(*refusal.__cause__.args)
                if legend := held.arguments.legend():
                    error.add_note(f"where {legend}")
                raise error
        if traces and not all(changes):
            raise LayoutError(f"{name} changes an array that overlaps another argument. Pass a copy of one.")
        raise StridewiseError(
            f"{name} takes another course at the sizes {sizes}, where {held.arguments.legend()}, and the "
            "file has no trace for it. Compile and save it with those sizes in its specs."
        )


def _change(trace: Trace, args: tuple[Any, ...]) -> str:
    """Which of a script's guards fails; empty if none does. If its arithmetic raises, so does this."""
    if unguarded_entry(trace.script, Form(len(args), False, True))(args, {}):
        return ""
    assumptions = Assumptions(trace.script, {})
    return assumptions.broken_by(assumptions, args, {})
