"""The state that a call can reach, saved so that it can be put back in place.

It follows containers, attributes, closures and the globals that a function names, but stays out of the
workings of Python's own library, NumPy, PyTorch (but for modules and optimisers) and Stridewise.
"""

from __future__ import annotations

import functools
import operator
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from stridewise.diagnostics.memory import bytes_of
from stridewise.dispatch.jitted import Jitted
from stridewise.dispatch.libraries import is_cupy, is_tensor
from stridewise.program import Program

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"numpy", "torch", "stridewise"}
Labelled = Iterator[tuple[str, Any]]


class _Saved(NamedTuple):
    has_changed: Callable[[], bool]
    put_back: Callable[[], object]


class Snapshot:
    """`arrays` has every array and tensor that was found, by a path that leads to it."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.arrays: dict[str, Any] = {}
        self._storages: dict[int, _Saved] = {}
        self._contents: dict[str, list[_Saved]] = {}  # Of each of the arrays.
        self._saved = [*_generator(np.random), *_generator(random), *_torch_generators()]
        self._volatile: dict[_Saved, None] = {}
        pending, seen = deque(roots.items()), dict[int, Any]()
        while pending:
            label, value = pending.popleft()
            if type(value) not in (int, float, str, bool) and id(value) not in seen:
                seen[id(value)] = value
                pending += self._visit(label, value)

    def restore(self, quickly: bool = False) -> None:
        """Quickly, it reads only what has changed before, and so leaves the processor's caches alone."""
        changed = [saved for saved in (self._volatile if quickly else self._saved) if saved.has_changed()]
        self._volatile |= dict.fromkeys(changed)
        for saved in changed:
            saved.put_back()

    def changes(self) -> dict[str, Any]:
        """The arrays whose contents have changed, and the gradients of the tensors."""
        changed = [
            label for label, contents in self._contents.items() if any(x.has_changed() for x in contents)
        ]
        leaves = {label: x for label, x in self.arrays.items() if is_tensor(x) and x.is_leaf}
        gradients = {f"{label}.grad": x.grad for label, x in leaves.items() if x.grad is not None}
        return {label: self.arrays[label] for label in changed} | gradients

    def _visit(self, label: str, value: Any) -> Labelled:
        """Save what the value itself holds, and yield the values that it refers to."""
        while label in self.arrays:  # Two functions may each have a variable of this name.
            label += "'"
        if isinstance(value, np.ndarray) or is_cupy(value):
            self.arrays[label] = value
            self._contents[label] = list(_array(value))
            self._saved += self._contents[label]
        elif is_tensor(value):
            self.arrays[label] = value
            yield from self._tensor(label, value)
        elif isinstance(value, dict):
            self._saved.append(_container(value))
            yield from (
                (f"{label}[{key if isinstance(key, (str, int)) else ...!r}]", x)
                for key, x in dict.items(value)
            )
        elif isinstance(value, (tuple, list, deque, set)):
            if not isinstance(value, tuple):
                self._saved.append(_container(value))
            yield from ((f"{label}[{k}]", item) for k, item in enumerate(value))
        elif callable(value) and (wrapped := _wrapped_by(value)):
            yield from ((label, part) for part in wrapped)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            for base in filter(lambda base: _is_users(base.__module__), value.__mro__):
                yield from ((f"{base.__name__}.{name}", member) for name, member in vars(base).items())
        elif not isinstance(value, ModuleType):
            self._saved += _generator(value)
            yield from self._object(label, value)

    def _tensor(self, label: str, x: Any) -> Labelled:
        torch = sys.modules["torch"]
        if x.is_leaf:
            self._saved.append(_binding(lambda: x.grad, functools.partial(setattr, x, "grad")))
            yield f"{label}.grad", x.grad
        if torch.nn.parameter.is_lazy(x) or x.is_nested or not (torch._C._has_storage(x) and x.data_ptr()):
            return
        if not x.is_inference():
            set_version = torch._C._autograd._unsafe_set_version_counter
            self._saved.append(_value(lambda: x._version, lambda version: set_version((x,), (version,))))
        alias = x.detach()
        place = _Saved(lambda: _place(x) != _place(alias), lambda: setattr(x, "data", alias))
        self._saved.append(place)
        if (storage := torch._C._storage_id(x)) not in self._storages:
            memory = bytes_of(x)
            before = memory.clone()
            self._storages[storage] = _Saved(lambda: not memory.equal(before), lambda: memory.copy_(before))
            self._saved.append(self._storages[storage])
        self._contents[label] = [place, self._storages[storage]]

    def _function(self, function: FunctionType) -> Labelled:
        if _is_library(function.__globals__.get("__name__")):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from self._attribute(name, cell, type(cell).cell_contents)
        yield from ((function.__name__, x) for x in (function.__defaults__, function.__kwdefaults__))
        names = set(_names(function.__code__))
        spaces = [function.__globals__] if _is_users(function.__globals__.get("__name__")) else []
        for space in spaces:
            for name in sorted(names & space.keys()):
                read, write = functools.partial(space.get, name), functools.partial(space.__setitem__, name)
                self._saved.append(_binding(read, write))
                yield name, (value := space[name])
                is_users = isinstance(value, ModuleType) and _is_users(value.__name__)
                if is_users and all(vars(value) is not known for known in spaces):
                    spaces.append(vars(value))

    def _object(self, label: str, value: Any) -> Labelled:
        kind, torch = type(value), sys.modules.get("torch")
        is_model = torch and isinstance(value, (torch.nn.Module, torch.optim.Optimizer))
        if _is_library(kind.__module__) and kind is not SimpleNamespace and not is_model:
            return
        attributes = vars(value) if kind.__dictoffset__ else {}
        self._saved.append(_container(attributes))
        if torch and isinstance(value, torch.nn.Module):  # First, so that these get the names users know.
            members = value._parameters | value._buffers | value._modules
            yield from ((label + f".{name}" * (name != "_orig_mod"), x) for name, x in members.items())
        yield from ((f"{label}.{name}", item) for name, item in attributes.items())
        for base in filter(lambda base: "__slots__" in vars(base), kind.__mro__):
            for name, member in vars(base).items():
                if isinstance(member, MemberDescriptorType):
                    yield from self._attribute(f"{label}.{name}", value, member)
        yield label, kind

    def _attribute(self, label: str, owner: Any, descriptor: Any) -> Labelled:
        """A cell's contents, or a slot."""
        try:
            yield label, descriptor.__get__(owner)
        except (AttributeError, ValueError):  # It is empty.
            return
        self._saved.append(
            _binding(lambda: descriptor.__get__(owner), lambda x: descriptor.__set__(owner, x))
        )


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_users(module: Any) -> bool:
    """An installed package's globals are its own business: an import may fill them, and never again."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return not _is_library(module) and "-packages" not in path


def _wrapped_by(function: Any) -> Iterable[Any]:
    if isinstance(function, (Jitted, Program)):
        return [vars(function).get(name) for name in ("function", "_function")]
    if isinstance(function, MethodType):
        return function.__self__, function.__func__
    if isinstance(function, functools.partial):
        return function.func, function.args, function.keywords
    is_wrapper = isinstance(function, FunctionType) and _is_library(function.__globals__.get("__name__"))
    return [function.__wrapped__] if is_wrapper and hasattr(function, "__wrapped__") else ()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _binding(read: Callable[[], Any], write: Callable[[Any], object]) -> _Saved:
    before = read()
    return _Saved(lambda: read() is not before, lambda: write(before))


def _value(
    read: Callable[[], Any], write: Callable[[Any], object], key: Callable[[Any], Any] = repr
) -> _Saved:
    before = read()
    return _Saved(lambda: key(read()) != key(before), lambda: write(before))


def _container(container: Any) -> _Saved:
    # A subclass may forbid changes, or give them another meaning.
    kind: Any = next(kind for kind in (OrderedDict, dict, list, deque, set) if isinstance(container, kind))
    is_mapping = isinstance(container, dict)

    def members() -> list[Any]:
        return [*kind.__iter__(container), *(kind.values(container) if is_mapping else ())]

    def put_back() -> None:
        kind.clear(container)
        if is_mapping:
            count = len(known) // 2  # The keys, and then the values.
            for key, item in zip(known[:count], known[count:], strict=True):
                kind.__setitem__(container, key, item)
        else:
            (kind.update if kind is set else kind.extend)(container, known)

    known = members()
    return _Saved(
        lambda: len(now := members()) != len(known) or any(map(operator.is_not, now, known)), put_back
    )


def _array(x: Any) -> Iterator[_Saved]:
    if is_cupy(x):
        upload = sys.modules["cupy"].asarray
        yield _value(x.get, lambda host: x.__setitem__(..., upload(host)), np.ndarray.tobytes)
    elif not x.__array_interface__["data"][1]:  # Writeable. The flag would warn of a broadcast array.
        plain, before = np.asarray(x), np.array(x)
        yield _Saved(lambda: plain.tobytes() != before.tobytes(), lambda: np.copyto(plain, before))


def _generator(source: Any) -> Iterator[_Saved]:
    torch = sys.modules.get("torch")
    if source is np.random or isinstance(source, np.random.RandomState):
        yield _value(source.get_state, source.set_state, pickle.dumps)
    elif isinstance(source, np.random.Generator):
        yield from _generator(source.bit_generator)
    elif isinstance(source, np.random.BitGenerator):
        yield _value(lambda: source.state, functools.partial(setattr, source, "state"), pickle.dumps)
    elif source is random or type(source) is random.Random:
        yield _value(source.getstate, source.setstate, tuple)
    elif torch and isinstance(source, torch.Generator):
        yield _value(source.get_state, source.set_state, lambda state: state.numpy().tobytes())


def _torch_generators() -> Iterator[_Saved]:
    if torch := sys.modules.get("torch"):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            yield from _generator(generator)
