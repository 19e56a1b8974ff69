"""The builtin that queues a segment's kernels on a stream: `enqueue(stream, arena, *inputs)`.

Like the CPU's launcher (see `runtime.entry`) it interprets a table. In words:

    a driver's Entries, its context, and the Python function that raises its errors
    the status word's address on the host, and on the device
    inputs, then an InputKind for the arena and for each of them
    launches, most parameters, most tensor maps
    for each launch: checks, each check, tensor maps, each map, a kernel, and if there are checks the
    kernel to run when one fails

    check    a slot and a number to add, and the bits of that address that must be zero
    map      a slot and a number to add, the bits to clear in the second word of its encoding, data type,
             swizzle, rank, then fastest axis first: sizes, byte strides, box
    kernel   where its handle is, the Python function that loads it, blocks, cluster size, threads,
             shared bytes, parameters, and for each a slot and a number to add

It never waits for the device. It raises CheckFailed as soon as it finds the status word set.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stridewise.ir.dtypes import I32, I64
from stridewise.ir.kernel import Builder, Function, Operand, Value
from stridewise.runtime import entry
from stridewise.runtime.gpu.driver import Entries
from stridewise.runtime.native import EntryPoints, runtime
from stridewise.runtime.words import WORD, Cursor, Words, routine
from stridewise.targets.tensor_map import MAX_RANK

FAILED_ENTRY_SHIFT = 32
"""A driver's error reaches Python as its code, plus the number of the entry shifted by this much."""
_RAISED = -1  # In place of such an error: Python has an exception already.

_CONTEXT, _RAISE = range(len(Entries._fields), len(Entries._fields) + 2)
_MAP_BYTES = 128
_NO_INTERLEAVE, _L2_128_BYTES, _ZERO_FILL = 0, 2, 0
# A CUlaunchConfig begins with 7 unsigned ints. These are the places of the words that follow them.
_STREAM, _ATTRIBUTES, _ATTRIBUTE_COUNT, _CONFIG_WORDS = range(4, 8)
_CLUSTER_DIMENSION, _ATTRIBUTE_BYTES = 4, 72  # A CUlaunchAttribute is a padded id, then a 64-byte union.
_UNSIGNED_MAX = 2**32 - 1


def _store_unsigned(b: Builder, address: Value, *numbers: Operand) -> None:
    """Consecutive C unsigned ints. One that is too large saturates, so that the driver refuses it."""
    for k, number in enumerate(numbers):
        b.store(b.op("min", b.value(number), _UNSIGNED_MAX).cast(I32), address, k * I32.size)


def _call_driver(b: Builder, driver: Words, name: str, *operands: Operand) -> Value:
    """Zero, or the error."""
    number = Entries._fields.index(name)
    code = b.call(driver[number], *operands, result=I32).cast(I64) & _UNSIGNED_MAX
    return code.eq(0).select(code, code + (number << FAILED_ENTRY_SHIFT))


def _leave_if(b: Builder, error: Value) -> None:
    with b.when(error.ne(0)):
        b.leave(error)


class _Launches:
    """Builds launch_all(driver, table, slots, status, stream), which returns zero or an error."""

    def __init__(self) -> None:
        self.b = b = routine("launch_all", 5)
        self.driver, self.table = Words(b.parameters[0]), Cursor(b.parameters[1])
        self.slots, self.stream = Words(b.parameters[2]), b.parameters[4]
        launches, most_parameters, most_maps = (self.table.read() for _ in range(3))
        self.parameters = Words(b.stack((most_parameters + 1) * WORD))
        self.maps = b.stack((most_maps + 1) * _MAP_BYTES) + (_MAP_BYTES - 1) & -_MAP_BYTES
        self.box, self.steps = b.stack(MAX_RANK * I32.size), b.stack(MAX_RANK * I32.size)
        self.config, self.cluster = Words(b.stack(_CONFIG_WORDS * WORD)), b.stack(_ATTRIBUTE_BYTES)
        self.arguments = Words(b.stack((most_maps + 1) * WORD))  # A pointer to each of a kernel's arguments.
        self.parameters[0], self.arguments[0] = 0, self.parameters.address
        _store_unsigned(b, self.steps, *[1] * MAX_RANK)
        with b.count(0, launches), b.when(b.atomic("load", b.parameters[3]).eq(0)):
            checks, misfits = self.table.read(), b.variable(0)
            with b.count(0, checks):
                misfits.set(misfits.get() | entry.read_parameter(self.table, self.slots) & self.table.read())
            aligned = misfits.get().eq(0)
            with b.count(0, self.table.read()) as k:
                self._encode(k, aligned)
            with b.count(0, b.op("min", checks, 1) + 1) as alternative:
                self._launch(alternative.eq(0).eq(aligned))
        b.leave(0)

    def _encode(self, number: Value, needed: Value) -> None:
        """Step over the next tensor map, and encode it if it is needed."""
        b, table = self.b, self.table
        address = entry.read_parameter(table, self.slots)
        cleared, data_type, swizzle, rank = (table.read() for _ in range(4))
        sizes, strides, box = (table.skip(rank) for _ in range(3))
        with b.when(needed):
            with b.count(0, rank) as axis:
                _store_unsigned(b, self.box + axis * I32.size, box[axis])
            encoded = self.arguments[number + 1] = self.maps + number * _MAP_BYTES
            modes = [b.value(mode).cast(I32) for mode in (_NO_INTERLEAVE, swizzle, _L2_128_BYTES, _ZERO_FILL)]
            tensor = data_type.cast(I32), rank.cast(I32), address, sizes.address, strides.at(1)
            operands = encoded, *tensor, self.box, self.steps, *modes
            _leave_if(b, _call_driver(b, self.driver, "encode_tensor_map", *operands))
            Words(encoded)[1] &= ~cleared

    def _launch(self, chosen: Value) -> None:
        """Step over the next kernel, and launch it if it is the chosen one."""
        b, config = self.b, self.config
        handle, load, blocks, cluster, threads, shared_bytes = (self.table.read() for _ in range(6))
        entry.read_parameters(b, self.table, self.slots, self.parameters)
        with b.when(chosen & (blocks > 0)):
            with b.when(Words(handle)[0].eq(0)):
                outcome = b.call("PyObject_CallNoArgs", load)
                with b.when(outcome.eq(0)):
                    b.leave(_RAISED)
                b.call("Py_DecRef", outcome)
            _store_unsigned(b, config.address, blocks, 1, 1, threads, 1, 1, shared_bytes)
            _store_unsigned(b, self.cluster, _CLUSTER_DIMENSION, 0, cluster, 1, 1)
            config[_STREAM], config[_ATTRIBUTES] = self.stream, self.cluster
            config[_ATTRIBUTE_COUNT] = (cluster > 1).cast(I64)
            # A launch blocks while the queue is full, and what is in the queue may need the GIL.
            thread_state = b.call("PyEval_SaveThread")
            operands = config.address, Words(handle)[0], self.arguments.address, 0
            error = _call_driver(b, self.driver, "launch", *operands)
            b.call("PyEval_RestoreThread", thread_state)
            _leave_if(b, error)


def _in_context(launch_all: Function) -> Function:
    """The same function, with the driver's context current while it runs."""
    b = routine("in_context", len(launch_all.parameters))
    driver, current = Words(b.parameters[0]), Words(b.stack(WORD))
    _leave_if(b, _call_driver(b, driver, "get_context", current.address))
    with b.when(current[0].eq(driver[_CONTEXT])):
        b.leave(b.call(launch_all, *b.parameters))
    _leave_if(b, _call_driver(b, driver, "push_context", driver[_CONTEXT]))
    error = b.call(launch_all, *b.parameters)
    raised = Words(b.stack(3 * WORD))  # A driver written in Python would lose a pending exception.
    b.call("PyErr_Fetch", *map(raised.at, range(3)))
    popped = _call_driver(b, driver, "pop_context", current.address)
    b.call("PyErr_Restore", raised[0], raised[1], raised[2])
    b.leave(error.ne(0).select(error, popped))
    return b.function


def _enqueue() -> Function:
    b = routine("enqueue", 3)
    table, args = entry.table_and_arguments(b)
    driver, status, status_on_device, inputs = table.skip(_RAISE + 1), *(table.read() for _ in range(3))
    slots = Words(b.stack((inputs + entry.FIRST_SLOT) * WORD))
    slots[entry.ZERO_SLOT], slots[entry.STATUS_SLOT] = 0, status_on_device
    entry.read_inputs(b, table, inputs + 1, Words(args.at(1)), Words(slots.at(entry.ARENA_SLOT)))
    stream = b.call("PyLong_AsUnsignedLongLongMask", args[0])
    operands = driver.address, table.position.get(), slots.address, status, stream
    error = b.call(_in_context(_Launches().b.function), *operands)
    with b.when(error.ne(0)):
        with b.when(error.ne(_RAISED)):
            number = b.call("PyLong_FromLongLong", error)
            b.call("PyObject_CallOneArg", driver[_RAISE], number)
            b.call("Py_DecRef", number)
        b.leave(0)
    with b.when(b.atomic("load", status).ne(0)):
        entry.leave_failed(b, b.atomic("xchg", status, 0))
    b.leave(b.call("PyTuple_New", 0))
    return b.function


@functools.cache
def _entry_points() -> EntryPoints:
    runtime()  # It names the Python objects that the code refers to.
    return EntryPoints("gpu runtime", lambda: [_enqueue()], ["enqueue"])


def builtin(words: list[int], needs: Any) -> Callable[..., Any]:
    """`enqueue`, bound to a table."""
    return _entry_points().builtin("enqueue", words, needs)
