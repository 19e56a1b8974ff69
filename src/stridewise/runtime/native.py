"""Compiles and loads the native runtime, once, and wraps its entry points as Python builtins."""

from __future__ import annotations

import ctypes
import functools
import os
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stridewise.codegen import machine
from stridewise.codegen.emitter import emit
from stridewise.errors import StridewiseError
from stridewise.exclusive import exclusive
from stridewise.ir.kernel import Function
from stridewise.runtime import disk, entry, pool, threads
from stridewise.runtime.words import WORD
from stridewise.schedule.tree import LINE
from stridewise.targets import lookup

_FAST_CALL = 0x80
_NUMPY_FUNCTIONS = {"NewFromDescr": 94, "SetBaseObject": 282}  # Their places in NumPy's C API table.
_ALLOCATOR = ("pool_malloc", "pool_calloc", "pool_realloc", "pool_free")
_Pointer, _Object = ctypes.c_void_p, ctypes.py_object


class CheckFailed(Exception):
    """A kernel set the status word, which is the only argument."""


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", _Pointer), ("flags", ctypes.c_int), ("doc", _Pointer))


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", _Pointer),
        ("code", _Pointer * 4),
    )


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def capsule_words(capsule: Any, name: bytes | None) -> Any:
    """The table of pointers in a capsule."""
    get_pointer = _python_api("PyCapsule_GetPointer", ctypes.POINTER(_Pointer), _Object, ctypes.c_char_p)
    return get_pointer(capsule, name)


def as_words(numbers: list[int]) -> np.ndarray[Any, Any]:
    return np.array([number & (1 << 64) - 1 for number in numbers], np.uint64).view(np.int64)


class EntryPoints:
    """A module of native code, some of whose functions Python can call. It stays loaded for good."""

    def __init__(
        self,
        key: str,
        functions: Callable[[], list[Function]],
        names: Iterable[str],
        symbols: Mapping[str, int] | None = None,
    ) -> None:
        target = lookup("cpu")
        # This code does little but call, so the quick code generator loses nothing.
        code = disk.cached(
            f"{key} {target}", lambda: machine.object_code(emit(functions(), target), target, level=0)
        )
        self._code = machine.LoadedCode(code, symbols)
        self._methods = {
            name: _MethodDef(name.encode(), self._code.address(name), _FAST_CALL) for name in names
        }
        self._new_builtin = _python_api("PyCFunction_NewEx", _Object, _Pointer, _Object, _Pointer)
        _python_api("Py_IncRef", None, _Object)(self)  # Workers and arrays outlive the interpreter's modules.

    def builtin(self, name: str, words: list[int], needs: Any = None) -> Callable[..., Any]:
        """An entry point bound to a table of words. It keeps alive what the table `needs`."""
        table = as_words(words).view(_Table)
        table.needs = needs
        builtin: Callable[..., Any] = self._new_builtin(ctypes.byref(self._methods[name]), table, None)
        return builtin


def _functions() -> list[Function]:
    allocator = pool.Pool()
    functions = [
        entry.signature(),
        entry.overlaps(),
        entry.view(),
        entry.launch(allocator, threads.build_run()),
    ]
    return [*functions, allocator.malloc, allocator.calloc, allocator.realloc, allocator.free]


class Runtime(EntryPoints):
    def __init__(self) -> None:
        if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Its objects are laid out otherwise.
            raise StridewiseError(
                "expected a standard build of Python, found a free-threaded one. Install one with the GIL."
            )
        self.threads, self.borrowed_threads = threads.thread_count(), threads.thread_count(borrowed=True)
        self.pool_state = np.zeros(pool.STATE_WORDS, np.int64)
        self.pool_state[pool.LIMIT] = pool.limit()
        self._thread_state = np.zeros(threads.STATE_WORDS + 2 * LINE // WORD, np.int64)
        os.register_at_fork(after_in_child=lambda: self._thread_state.fill(0))  # Workers don't survive one.
        self._handler = _Handler(b"stridewise", 1)
        self._capsule_name = ctypes.create_string_buffer(b"mem_handler")
        new_capsule = _python_api("PyCapsule_New", _Object, _Pointer, _Pointer, _Pointer)
        self._capsule = new_capsule(ctypes.byref(self._handler), self._capsule_name, None)
        super().__init__("runtime", _functions, ("signature", "overlaps", "view", "launch"), self._symbols())
        self._handler.code[:] = [self._code.address(name) for name in _ALLOCATOR]
        self.signature, self.overlaps = self.builtin("signature", []), self.builtin("overlaps", [])

    def _symbols(self) -> dict[str, int]:
        objects: dict[str, object] = {
            kind.__name__: kind for kind in (np.ndarray, np.memmap, tuple, list, dict)
        }
        objects |= {repr(value): value for value in (None, True, False)}
        objects |= {"handler": self._capsule, "failure": CheckFailed}
        symbols = {f"stridewise_{name}": id(value) for name, value in objects.items()}
        table = capsule_words(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
        symbols |= {f"stridewise_{name}": table[place] for name, place in _NUMPY_FUNCTIONS.items()}
        aligned_threads = self._thread_state.ctypes.data + 2 * LINE & -2 * LINE
        return symbols | {pool.SYMBOL: self.pool_state.ctypes.data, threads.SYMBOL: aligned_threads}


class _Table(np.ndarray[Any, Any]):
    needs: Any


_create = exclusive(functools.cache(Runtime))  # A cache alone would let racing threads make one each.


@functools.cache
def runtime() -> Runtime:
    """The one runtime of this process."""
    return _create()
