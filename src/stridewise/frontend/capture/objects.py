"""Python's object model, for proxies: attributes, descriptors, special methods, construction and `super`.

Every method that runs is a traced copy, and every lookup that decides which one is guarded.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from types import FunctionType, GenericAlias, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.capture.bytecode import REDIRECTED
from stridewise.frontend.capture.functions import Functions
from stridewise.frontend.capture.outside import Compiled, Outside, Wrapper
from stridewise.frontend.capture.proxies import (
    IN_PLACE,
    Instance,
    Proxy,
    Source,
    class_of,
    fields_of,
    source_of,
)
from stridewise.frontend.capture.purity import is_immutable, is_namedtuple, is_plain_enum, is_plain_namedtuple

_ABSENT: Any = object()
_ANNOTATION = object()  # Typing's own subscripts would keep stand-ins in its caches.
_CACHE = type(functools.cache(int))


def _member(kind: type, name: str) -> Any:
    """What a class holds under a name, before any descriptor has run."""
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return _ABSENT


def _is_python(member: Any) -> bool:
    return type(member) is FunctionType or issubclass(type(member), Wrapper)


def _computes(member: Any) -> bool:
    """Whether reading this member from an instance runs Python code."""
    kind = type(member)
    return kind is property or (_is_python(_member(kind, "__get__")) and not _is_python(member))


class Objects:
    def __init__(self, outside: Outside, functions: Functions) -> None:
        self.outside, self.functions, self.script = outside, functions, outside.script

    # Attributes

    def attribute(self, proxy: Proxy, name: str) -> Any:
        source, kind = source_of(proxy), class_of(proxy)
        if kind is ModuleType and name in vars(source.value):
            return self.functions.global_name(vars(source.value), name, f"{source.label}.{name}")
        if name in REDIRECTED.values():
            return self.redirected(proxy, name)
        if issubclass(kind, np.ndarray) or name.startswith("__array"):
            raise Untraceable(f"{source.label} is a {kind.__name__}, which is not a plain array")
        if _is_python(_member(kind, "__getattribute__")):
            raise Untraceable(f"{source.label} computes its attributes in __getattribute__")
        if name in ("_asdict", "_replace") and is_namedtuple(kind):
            fields = self._tuple_fields(proxy)
            return fields.copy if name == "_asdict" else lambda **new: self._instance(kind, fields | new)
        if type(proxy) is Instance:
            return self._made_attribute(proxy, name)
        return self._outside_attribute(proxy, name)

    def _made_attribute(self, proxy: Instance, name: str) -> Any:
        fields, kind = fields_of(proxy), class_of(proxy)
        if name in fields or name == "__dict__":
            return fields.get(name, fields)
        if _member(kind, name) is _ABSENT and _member(kind, "__getattr__") is not _ABSENT:
            return self.special_method(proxy, "__getattr__", name)
        return self.inherited(proxy, name, kind.__mro__)

    def _outside_attribute(self, proxy: Proxy, name: str) -> Any:
        value, variable, label = source = source_of(proxy)
        kind, script = type(value), self.script
        if not issubclass(kind, (type, ModuleType)):
            member = _member(kind, name)
            intercepted = member is _ABSENT and _member(kind, "__getattr__") is not _ABSENT
            if intercepted or _computes(member):
                if inspect.isdatadescriptor(member):
                    return self.inherited(proxy, name, kind.__mro__)
                if name not in getattr(value, "__dict__", ()):
                    script.require(f"{script.spell(name)} not in getattr({variable}, '__dict__', ())", label)
                    if intercepted:
                        return self.special_method(proxy, "__getattr__", name)
                    return self.inherited(proxy, name, kind.__mro__)
        if not hasattr(value, name):
            script.require(f"not hasattr({variable}, {script.spell(name)})", f"{label}.{name}")
        return self.outside.field(source, name)

    def redirected(self, owner: Any, name: str) -> Any:
        """`owner.__class__`, or the first half of `owner.dtype.type`."""
        if name == REDIRECTED["__class__"]:
            return self.admit_class(owner.__class__)
        dtype = owner.dtype
        return SimpleNamespace(type=self.admit_class(dtype.type)) if isinstance(dtype, np.dtype) else dtype

    def admit_class(self, kind: type) -> Any:
        return self.outside.fixed(kind, kind.__name__)

    def _lookup(self, name: str, bases: Sequence[type]) -> Source:
        """The member of the first class that has one."""
        script = self.script
        for base in bases:
            members, key, label = script.constant(vars(base)), script.spell(name), f"{base.__name__}.{name}"
            if name in vars(base):
                return Source(vars(base)[name], script.let(f"{members}[{key}]"), label)
            script.require(f"{key} not in {members}", label)
        raise AttributeError(name)

    def inherited(self, proxy: Proxy, name: str, bases: Sequence[type]) -> Any:
        """A member of one of the classes of an object, bound to that object."""
        outside, source = self.outside, self._lookup(name, bases)
        member, kind = source.value, type(source.value)
        if _is_python(member):
            return MethodType(outside.admit(source), proxy)
        if member is object.__init__:
            return lambda: None
        if member is object.__setattr__:
            return functools.partial(self._store, proxy)
        if _member(kind, "__get__") is _ABSENT:
            return outside.admit(source)
        self.script.require_type(source.variable, member, source.label)
        if kind is property:
            return outside.field(source, "fget")(proxy)
        if kind is staticmethod:
            return outside.field(source, "__func__")
        owner = proxy if isinstance(proxy, type) else self.admit_class(class_of(proxy))
        if kind is classmethod:
            return MethodType(outside.field(source, "__func__"), owner)
        if _computes(member) and owner is not proxy:
            return self.special_method(outside.admit(source), "__get__", proxy, owner)
        raise Untraceable(f"it uses {source.label}, which is not written in Python")

    def assign(self, proxy: Proxy, name: str, value: Any) -> None:
        kind = class_of(proxy)
        if _is_python(_member(kind, "__setattr__")):
            self.special_method(proxy, "__setattr__", name, value)
        else:
            self._store(proxy, name, value)

    def _store(self, proxy: Proxy, name: str, value: Any) -> None:
        source, kind = source_of(proxy), class_of(proxy)
        member = _member(kind, name)
        is_slot = type(member) is MemberDescriptorType
        if type(member) is property:
            self.outside.field(self._lookup(name, kind.__mro__), "fset")(proxy, value)
        elif inspect.isdatadescriptor(member) and not is_slot:
            raise Untraceable(f"it sets {source.label}.{name} through a {type(member).__name__}")
        elif type(proxy) is Instance and (is_slot or kind.__dictoffset__) and not issubclass(kind, tuple):
            fields_of(proxy)[name] = value
        # `self.w -= step` changes the array, and then stores back what was there already.
        elif (
            not (is_slot or name in getattr(source.value, "__dict__", ()))
            or getattr(proxy, name) is not value
        ):
            raise Untraceable(f"it changes {source.label}.{name}")

    # Special methods

    def special_method(self, proxy: Proxy, name: str, /, *args: Any, **kwargs: Any) -> Any:
        source, kind = source_of(proxy), class_of(proxy)
        if name == "__call__" and kind is FunctionType:
            return self.functions.copy(source)(*args, **kwargs)
        if name == "__call__" and kind is _CACHE:
            return self.functions.cached_call(source, *args, **kwargs)
        if name == "__call__" and issubclass(kind, Compiled):
            raise Untraceable(f"it calls {source.label}, a Program; call its function instead")
        if name == "__getitem__" and (kind.__module__ == "typing" or kind is GenericAlias):
            return self.outside.fixed(_ANNOTATION, "a type annotation")
        method = _member(kind, name)
        if name == "__call__" and issubclass(kind, type):
            if not _is_python(method):
                return self._construct(self.pinned(proxy), *args, **kwargs)
            if is_plain_enum(source.value) and is_immutable(args) and not kwargs:
                return self.pinned(proxy)(*args)
        if _is_python(method) and not issubclass(kind, np.ndarray):
            return self.inherited(proxy, name, kind.__mro__)(*args, **kwargs)
        if is_namedtuple(kind) and name in vars(tuple) and method is vars(tuple)[name]:
            return method(tuple(self._tuple_fields(proxy).values()), *args)
        if method is _ABSENT and name in IN_PLACE:
            return NotImplemented
        if method is _ABSENT and name == "__bool__":
            return _member(kind, "__len__") is _ABSENT or self.special_method(proxy, "__len__") != 0
        if method is object.__ne__:
            equal = self.special_method(proxy, "__eq__", *args)
            return equal if equal is NotImplemented else not equal
        if method is object.__eq__:
            self.outside.compares_identity = True
            return NotImplemented
        if method is object.__hash__:
            return hash(id(proxy) if type(proxy) is Instance else self.pinned(proxy))
        if name == "__call__":
            raise Untraceable(f"it calls {source.label}, which is not known to be free of side effects")
        raise Untraceable(f"it computes with {source.label}, a {kind.__name__}")

    def pinned(self, proxy: Proxy) -> Any:
        """The outside object itself. Another in its place will trace again."""
        value, variable, label = source_of(proxy)
        self.script.require_same(variable, value, label)
        return value

    # Objects that traced code makes

    def _construct(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_plain_namedtuple(kind):
            return kind(*args, **kwargs)
        if is_namedtuple(kind) and kind.__new__.__module__.startswith("namedtuple_"):
            fields = dict(zip(kind._fields, tuple.__iter__(kind.__new__(kind, *args, **kwargs)), strict=True))
        elif kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not inspect.isabstract(kind):
            fields = {}
        else:
            raise Untraceable(f"it makes a {kind.__name__}, which is not known to be free of side effects")
        instance = self._instance(kind, fields)
        if not fields or _is_python(kind.__init__):
            self.inherited(instance, "__init__", kind.__mro__)(*args, **kwargs)
        return instance

    def _instance(self, kind: Any, fields: dict[str, Any]) -> Instance:
        if is_namedtuple(kind) and tuple(fields) != kind._fields:
            raise ValueError(f"expected the fields {kind._fields}, found {tuple(fields)}")
        instance = Instance(self, Source(kind, self.script.constant(kind), f"a new {kind.__name__}"))
        fields_of(instance).update(fields)
        return instance

    def _tuple_fields(self, proxy: Any) -> dict[str, Any]:
        return {name: self.attribute(proxy, name) for name in class_of(proxy)._fields}


class Super:
    """`super(start, proxy)`."""

    def __init__(self, objects: Objects, start: type, proxy: Proxy) -> None:
        order = (objects.pinned(proxy) if isinstance(proxy, type) else class_of(proxy)).__mro__
        self.find = functools.partial(objects.inherited, proxy, bases=order[order.index(start) + 1 :])

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "find")(name)


def assemble(kind: Any, fields: dict[str, Any]) -> Any:
    """The real object for an Instance. Its `__init__` has run already, in the trace."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    instance = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
