"""The builtins through which Python enters native code: `builtin(self, args, count)`, by fast call.

`launch` interprets a table, so a new size needs a new table and no new code. In words:

    inputs, arrays, launches, arena bytes, most parameters, whether to release the GIL
    GOMP_parallel, omp_get_thread_num and omp_get_max_threads, or zeros to use our own threads
    for each input: an InputKind, or a function that describes the input as a DLTensor
    for each array to make: bytes, dtype, rank, shape..., strides...
    for each launch: kernel, tasks, threads, urgent, tasks to run between looks for a signal,
    parameters, and for each a slot and a number to add

Slots hold zero, the status word's address, the arena's, each input's, and each new array's.
A table that begins with a negative word `~n` stands for the one at word n of the first argument.
"""

from __future__ import annotations

import enum

from stridewise.ir.dtypes import F64, I32
from stridewise.ir.kernel import Builder, Function, Value
from stridewise.runtime.pool import Pool
from stridewise.runtime.words import WORD, Cursor, Words, clock, routine

ZERO_SLOT, STATUS_SLOT, ARENA_SLOT, FIRST_SLOT = range(4)
WRITEABLE, _OWNS_DATA = 0x400, 0x4
_TYPE = 1  # Of any object.
_DATA, _RANK, _SHAPE, _STRIDES, _DTYPE, _FLAGS, _HANDLER = 2, 3, 4, 5, 7, 8, 11  # Of an array, in NumPy 2.
_KIND_AND_NUMBER, _ITEMSIZE = 3, 5  # Of a dtype.
_BYTES_DATA = 4
_DLTENSOR_WORDS = 6  # The first is the data pointer, and the last a byte offset from it.
_SIGNAL_PERIOD = 100_000_000  # Nanoseconds. A look needs the GIL, which may take 5 ms to get.
_INTERRUPTED = -1  # A status: a signal's handler has raised.


class InputKind(enum.IntEnum):
    ARRAY = 0
    FLOAT = 1
    INTEGER = 2


def _int32(words: Words, index: int) -> Value:
    return words[index] << 32 >> 32


def _object(b: Builder, name: str) -> Value:
    """One of the Python objects that the loader names."""
    return b.symbol(f"stridewise_{name}")


def _leave_with(b: Builder, name: str) -> None:
    b.call("Py_IncRef", _object(b, name))
    b.leave(_object(b, name))


def _is_array(b: Builder, value: Words) -> Value:
    return value[_TYPE].eq(_object(b, "ndarray")) | value[_TYPE].eq(_object(b, "memmap"))


def signature() -> Function:
    """signature(*values): bytes that hold each value's type, and an array's dtype, layout and writeability.
    None if a value is a tuple, list or dict."""
    b = routine("signature", 3)
    args, count, size = Words(b.parameters[1]), b.parameters[2], b.variable(b.parameters[2])
    with b.count(0, count) as k:
        value = Words(args[k])
        with b.when(_is_array(b, value)):
            size.set(size.get() + 4 + 2 * _int32(value, _RANK))
        tuple_, list_, dict_ = (value[_TYPE].eq(_object(b, name)) for name in ("tuple", "list", "dict"))
        with b.when(tuple_ | list_ | dict_):
            _leave_with(b, "None")
    result = b.call("PyBytes_FromStringAndSize", 0, size.get() * WORD)
    with b.when(result.eq(0)):
        b.leave(0)
    out = Cursor(Words(result).at(_BYTES_DATA))
    with b.count(0, count) as k:
        value = Words(args[k])
        out.write(value[_TYPE])
        with b.when(_is_array(b, value)):
            dtype, rank = Words(value[_DTYPE]), _int32(value, _RANK)
            for word in (dtype[_KIND_AND_NUMBER], dtype[_ITEMSIZE], value[_FLAGS] & WRITEABLE, rank):
                out.write(word)
            with b.count(0, rank) as axis:
                out.write(Words(value[_SHAPE])[axis])
                out.write(Words(value[_STRIDES])[axis])
    b.leave(result)
    return b.function


def overlaps() -> Function:
    """overlaps(array, *others): whether the bounds of the array meet those of any other."""
    b = routine("overlaps", 3)
    args, ours = Words(b.parameters[1]), (b.variable(0), b.variable(0))
    with b.count(0, b.parameters[2]) as k:
        array = Words(args[k])
        low, high = b.variable(array[_DATA]), b.variable(array[_DATA] + Words(array[_DTYPE])[_ITEMSIZE])
        empty = b.variable(k.ne(k))
        with b.count(0, _int32(array, _RANK)) as axis:
            extent = Words(array[_SHAPE])[axis]
            reach = (extent - 1) * Words(array[_STRIDES])[axis]
            low.set(low.get() + b.op("min", reach, 0))
            high.set(high.get() + b.op("max", reach, 0))
            empty.set(empty.get() | extent.eq(0))
        with b.when(~empty.get()):
            with b.when((low.get() < ours[1].get()) & (ours[0].get() < high.get())):
                _leave_with(b, "True")
            with b.when(k.eq(0)):
                ours[0].set(low.get())
                ours[1].set(high.get())
    _leave_with(b, "False")
    return b.function


def _new_array(b: Builder, table: Cursor, data: Value, flags: Value) -> Value:
    """Make an array over `data` from the dtype, rank, shape and strides that come next in a table."""
    dtype, rank = table.read(), table.read()
    shape, strides = table.skip(rank).address, table.skip(rank).address
    b.call("Py_IncRef", dtype)
    return b.call(
        "stridewise_NewFromDescr", _object(b, "ndarray"), dtype, rank, shape, strides, data, flags, 0
    )


def view() -> Function:
    """view(base), where self is a table: offset, flags, dtype, rank, shape..., strides..."""
    b = routine("view", 3)
    table, base = Cursor(Words(b.parameters[0])[_DATA]), Words(b.parameters[1])[0]
    array = _new_array(b, table, Words(base)[_DATA] + table.read(), table.read() & Words(base)[_FLAGS])
    with b.when(array.ne(0)):
        b.call("Py_IncRef", base)
        b.call("stridewise_SetBaseObject", array, base)
    b.leave(array)
    return b.function


def launch(pool: Pool, run: Function) -> Function:
    """launch(*inputs): a tuple of the new arrays. Raises the failure type with a nonzero status."""
    b = routine("launch", 3)
    table, args = table_and_arguments(b)
    inputs, arrays, launches, arena_size, most_parameters, release_gil = (table.read() for _ in range(6))
    openmp = table.skip(3).address
    slots, status = Words(b.stack((inputs + arrays + FIRST_SLOT) * WORD)), Words(b.stack(WORD))
    status[0], slots[ZERO_SLOT], slots[STATUS_SLOT], slots[ARENA_SLOT] = 0, 0, status.address, 0
    read_inputs(b, table, inputs, args, Words(slots.at(FIRST_SLOT)))
    results = b.call("PyTuple_New", arrays)
    with b.when(results.eq(0)):
        b.leave(0)

    def require(allocated: Value) -> Value:
        with b.when(allocated.eq(0)):
            b.call("Py_DecRef", results)
            b.leave(b.call("PyErr_NoMemory"))
        return allocated

    with b.count(0, arrays) as k:
        data = slots[k + inputs + FIRST_SLOT] = require(b.call(pool.malloc, 0, table.read()))
        array = Words(_new_array(b, table, data, b.value(WRITEABLE)))
        with b.when(array.address.eq(0)):
            b.call(pool.free, 0, data, 0)
        b.call("PyTuple_SetItem", results, k, require(array.address))
        b.call("Py_IncRef", _object(b, "handler"))
        array[_HANDLER] = _object(b, "handler")
        b.store(b.load(I32, array.at(_FLAGS)) | _OWNS_DATA, array.at(_FLAGS))
    with b.when(arena_size.ne(0)):
        slots[ARENA_SLOT] = require(b.call(pool.malloc, 0, arena_size))
    gil = _Gil(b, release_gil.ne(0))
    parameters = Words(b.stack(most_parameters * WORD))
    with b.count(0, launches), b.when(status[0].eq(0)):
        kernel, tasks, threads, urgent, burst = (table.read() for _ in range(5))
        read_parameters(b, table, slots, parameters)
        with b.count(0, tasks, burst) as first, b.when(status[0].ne(_INTERRUPTED)):
            end = b.op("min", first + burst, tasks)
            b.call(run, kernel, parameters.address, first, end, threads, urgent, openmp)
            gil.handle_signals(status)
    gil.regain()
    b.call(pool.free, 0, slots[ARENA_SLOT], 0)
    with b.when(status[0].ne(0)):
        b.call("Py_DecRef", results)
        with b.when(status[0].eq(_INTERRUPTED)):
            b.leave(0)
        leave_failed(b, status[0])
    b.leave(results)
    return b.function


class _Gil:
    """Releases the GIL if the work is long enough, and takes it back now and then for Python's handlers."""

    def __init__(self, b: Builder, is_long: Value) -> None:
        self._b, self._is_long, self._timespec = b, is_long, Words(b.stack(2 * WORD))
        self._thread, self._due = b.variable(0), b.variable(0)
        with b.when(is_long):
            self._release()

    def _release(self) -> None:
        self._thread.set(self._b.call("PyEval_SaveThread"))
        self._due.set(clock(self._b, self._timespec) + _SIGNAL_PERIOD)

    def regain(self) -> None:
        with self._b.when(self._is_long):
            self._b.call("PyEval_RestoreThread", self._thread.get())

    def handle_signals(self, status: Words) -> None:
        b = self._b
        with b.when(self._is_long), b.when(clock(b, self._timespec) > self._due.get()):
            self.regain()
            with b.when(b.call("PyErr_CheckSignals", result=I32).ne(0)):
                status[0] = _INTERRUPTED
            self._release()


# The parts that the GPU's launcher shares.


def leave_failed(b: Builder, status: Value) -> None:
    code = b.call("PyLong_FromLongLong", status)
    b.call("PyErr_SetObject", _object(b, "failure"), code)
    b.call("Py_DecRef", code)
    b.leave(0)


def read_parameter(table: Cursor, slots: Words) -> Value:
    return slots[table.read()] + table.read()


def read_parameters(b: Builder, table: Cursor, slots: Words, parameters: Words) -> None:
    with b.count(0, table.read()) as k:
        parameters[k] = read_parameter(table, slots)


def read_inputs(b: Builder, table: Cursor, count: Value, args: Words, slots: Words) -> None:
    described = Words(b.stack(_DLTENSOR_WORDS * WORD))
    with b.count(0, count) as k:
        slots[k] = _input_word(b, table.read(), args[k], described)


def table_and_arguments(b: Builder) -> tuple[Cursor, Words]:
    table, args = Cursor(Words(b.parameters[0])[_DATA]), b.variable(b.parameters[1])
    first = Words(table.position.get())[0]
    with b.when(first < 0):
        table.position.set(Words(Words(args.get())[0])[_DATA] + ~first * WORD)
        args.set(args.get() + WORD)
    return table, Words(args.get())


def _input_word(b: Builder, kind: Value, value: Value, described: Words) -> Value:
    word = b.variable(0)
    with b.when(kind > max(InputKind)):
        with b.when(b.call(kind, value, described.address, result=I32).ne(0)):
            b.leave(0)
        word.set(described[0] + described[_DLTENSOR_WORDS - 1])
    with b.when(kind.eq(InputKind.ARRAY)):
        word.set(Words(value)[_DATA])
    with b.when(kind.eq(InputKind.FLOAT)):
        word.set(b.call("PyFloat_AsDouble", value, result=F64).bits())
    with b.when(kind.eq(InputKind.INTEGER)):
        word.set(b.call("PyLong_AsUnsignedLongLongMask", value))
    return word.get()
