"""Turns a failure of the compiler itself into an error that points to a script which repeats it.

The script needs Stridewise, and neither the user's code nor their arrays. `diagnostics.replay` runs it.
"""

from __future__ import annotations

import contextlib
import functools
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

from stridewise.errors import StridewiseError
from stridewise.ir.encoding import Encoder, Unencodable
from stridewise.ir.graph import Graph, Node
from stridewise.ir.sizes import Definition, Size, Symbols
from stridewise.runtime.arrays import Arrays, are_tensors
from stridewise.targets import Target

_SCRIPT = '''"""Repeats an internal error of Stridewise. Run it with Python."""

from stridewise.diagnostics import replay

ERROR = {error!a}
VERSIONS = {versions!a}

replay.{function}(**{arguments!a})
'''

Call = tuple[str, dict[str, Any]]
"""A function of `diagnostics.replay`, and its arguments as literals."""


@contextlib.contextmanager
def reproducing(describe: Callable[[], Call], expected: type[Exception] | None = None) -> Iterator[None]:
    """Run a part of the compiler in this. Errors that it raises on purpose, such as `expected`, pass."""
    try:
        yield
    except (StridewiseError, MemoryError, OSError):
        raise
    except Exception as error:
        if type(error) is expected:
            raise
        summary = f"{type(error).__name__}: {error}"
        try:
            where = f"Run {_save(summary, *describe())} to reproduce it, and send that file with a report"
        except Exception as failure:  # Whatever is wrong must not hide the first error.
            where = f"No reproducer could be saved ({failure})"
        raise StridewiseError(
            f"internal compiler error ({summary}). {where}. Meanwhile, the function can be called uncompiled."
        ) from error


def _save(summary: str, function: str, arguments: dict[str, Any]) -> str:
    versions = {name: metadata.version(name) for name in ("stridewise", "llvmlite", "numpy")}
    versions["python"] = platform.python_version()
    return _write(_SCRIPT.format(error=summary, versions=versions, function=function, arguments=arguments))


@functools.lru_cache(maxsize=16)  # A call that fails again and again leaves one file.
def _write(script: str) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="stridewise_error_", suffix=".py", delete=False) as file:
        file.write(script)
    return file.name


def of_graph(graph: Graph, outputs: Sequence[Node], target: Target, tma: str, arrays: Arrays) -> Call:
    """For any pass from fusion on. A CPU is described in full, since "cpu" means another one elsewhere."""
    encoder = _Encoder()
    return "graph", {
        "data": encoder.graph(graph, outputs),
        "symbols": encoder.symbols(graph.symbols or Symbols()),
        "target": target.name if target.gpu else asdict(target),
        "tma": tma,
        "on_tensors": are_tensors(arrays),
    }


class _Encoder(Encoder):
    """It writes the symbols as they were before planning, which has since defined more of them."""

    def __init__(self) -> None:
        self._used: set[str] = set()

    def value(self, value: Any) -> Any:
        if type(value) is Size:
            self._used.update(*value.terms)
        return super().value(value)

    def symbols(self, symbols: Symbols) -> dict[str, Any]:
        """Call it after `graph`. A size that has no plain form is fixed at its value in the failing call."""
        used = Symbols(symbols.are_axes)
        used.slots, used.hints = symbols.slots, symbols.hints
        for name, definition in reversed(symbols.definitions.items()):
            if name in self._used:
                used.definitions = {name: definition} | used.definitions
                try:
                    super().symbols(used)  # This notes the sizes that it is defined by.
                except Unencodable:
                    used.definitions[name] = Definition(max, (symbols.hints[name],) * 2)
        return super().symbols(used)
