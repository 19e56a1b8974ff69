"""What every Program can do, whether it came from a function or from a file."""

from __future__ import annotations

import abc
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from stridewise.codegen import machine
from stridewise.dispatch.cases import Case
from stridewise.dispatch.entry import MISS, PLAIN
from stridewise.errors import StridewiseError
from stridewise.explanation.parts import Explanation, Kernel
from stridewise.explanation.text import Report, report
from stridewise.explanation.watch import WATCHERS
from stridewise.frontend.capture.outside import Compiled
from stridewise.runtime.kernels import llvm_text
from stridewise.schedule.launch import Launch

if TYPE_CHECKING:
    from stridewise.saved.contents import Contents

_NO_KEYWORDS: dict[str, Any] = {}


class Program(Compiled, abc.ABC):
    """Call it as the function, with its arguments by position."""

    __name__: str
    _explanation: Explanation | None = None  # Of the plan for typical sizes.
    _refusal = ""  # Why there is none.

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any: ...

    @abc.abstractmethod
    def _mlir(self) -> str: ...

    @abc.abstractmethod
    def _contents(self) -> Iterator[Contents]:
        """What a file could hold of it, best first."""

    def __repr__(self) -> str:
        return f"<stridewise.Program {self.__name__}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} can't be pickled. Save it, and call stridewise.load in the other process; or send "
            "stridewise.jit(function), which can be."
        )

    def __deepcopy__(self, memo: object) -> Program:
        """As for a function."""
        return self

    def __copy__(self) -> Program:
        return self

    @property
    def kernels(self) -> list[Kernel]:
        """A record for each generated kernel, in the order they run."""
        return self._explanation.kernels if self._explanation else []

    def source(self, language: str) -> str:
        """The text of the kernels, as "llvm" or "asm"; or of the whole function, as "mlir"."""
        if language == "mlir":
            return self._mlir()
        if language not in ("llvm", "asm"):
            raise StridewiseError(f'expected "llvm", "asm" or "mlir", found {language!r}')
        if self._explanation is None:
            return ""
        parts, target = self._explanation.parts, self._explanation.compilation.target
        with self._explanation.compilation.reproducing():
            text = llvm_text({x.name: x.work.schedule for x in parts if isinstance(x.work, Launch)}, target)
            return text if language == "llvm" else machine.assembly(text, target)

    def explain(self) -> Report:
        """What fused, what did not, and why. Nothing runs."""
        if self._explanation is None:
            return Report(f"{self.__name__} runs uncompiled: {self._refusal}")
        return report(self._explanation)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `stridewise.load` can run without the function. It holds the present values of
        the globals and arrays that the function captures. If this fails, `path` is left as it was."""
        from stridewise.ir.encoding import Unencodable
        from stridewise.saved import contents

        fault = f"{self._refusal}, so it runs uncompiled"
        for each in self._contents() if self._explanation else ():
            try:
                return contents.write(path, each, self._mlir)
            except Unencodable as error:
                fault = str(error)
        raise StridewiseError(
            f"{self.__name__} can't be saved: {fault}. Move that part out of the function, and pass it only "
            "arrays, numbers, strings, tuples, lists and dicts."
        )


class OfCases(Program):
    """Each case is a trace on blanks. A call runs the first that serves it."""

    _cases: tuple[Case, ...] = ()

    def __call__(self, *args: Any) -> Any:
        for case in self._cases:
            result = (case.watched_entry() if WATCHERS else case.entry)(args, _NO_KEYWORDS)
            if result is not MISS:
                break
        else:
            result = self._missed(args)
        return self._plainly(args) if result is PLAIN else result

    @abc.abstractmethod
    def _missed(self, args: tuple[Any, ...]) -> Any:
        """The result of a call that no case serves, or PLAIN."""

    def _plainly(self, args: tuple[Any, ...]) -> Any:
        """Only the cases of a program that has its function ask for this."""
        raise NotImplementedError
