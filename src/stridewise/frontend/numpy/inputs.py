"""Arguments and captured arrays: the only storages that are really written, and as late as possible."""

from __future__ import annotations

from stridewise.errors import Untraceable
from stridewise.frontend.numpy.geometry import (
    Blank,
    NumpyArray,
    alias_of,
    layout_of,
    may_overlap,
    may_share_memory,
)
from stridewise.frontend.numpy.storage import Storage
from stridewise.ir import dtypes
from stridewise.ir.graph import Alias, Graph, Node

_MAX_DIRTY_VIEWS = 16


class Input(Storage):
    """An argument or a captured array."""

    def __init__(self, inputs: Inputs, example: NumpyArray | Blank, slot: int) -> None:
        self.argument = inputs.graph.argument(slot)
        super().__init__(inputs.graph, alias_of(example), memory=self.argument)
        self.inputs, self.example = inputs, example
        self.dirty: dict[Alias, None] = {}
        self.first_write = self.last_access = 0  # By the clock of `inputs`.

    def array(self) -> Node:
        self.inputs.access(self)
        if self.dirty:
            self.inputs.flush()
        return self.argument

    def export(self) -> Node:
        return self.argument

    def expose_bytes(self) -> None:
        self.array()
        self.raw = True

    def read(self, alias: Alias) -> Node:
        self.inputs.access(self)
        return super().read(alias)

    def write(self, alias: Alias, value: Node) -> None:
        self.inputs.access(self)
        self.inputs.note_write(self)
        whole = self.whole
        if may_overlap(whole):
            raise Untraceable("it writes to a self-overlapping argument")
        if self.raw or not dtypes.from_numpy(whole.dtype):  # No one value holds all the fields of a record.
            self.graph.write(self.argument, layout_of(alias), value)
            self.version += 1
            self.inputs.flush()
            return
        super().write(alias, value)
        self.dirty[alias] = None
        if whole in self.dirty or len(self.dirty) > _MAX_DIRTY_VIEWS:
            self.dirty = {whole: None}

    def overwrite(self, alias: Alias, source: Node) -> None:
        raise Untraceable(f"it writes to a {alias.dtype} argument")

    def emit_writes(self) -> None:
        for alias in self.dirty:
            self.graph.write(self.argument, layout_of(alias), super().read(alias))
        self.dirty, self.value, self.frame, self.memory = {}, None, None, self.argument


class Inputs:
    """The arrays of the outside world, which may overlap one another."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._all: list[Input] = []
        self.written: list[Input] = []
        self._tangled: list[Input] = []  # Written, and free to overlap any other input.
        self._clock = 0
        self.stands_alone = False

    def stand_alone(self) -> None:
        """The program will have no plain function to run afresh when it fails."""
        self.stands_alone, self.graph.before_fallible = True, self._catch_up

    @property
    def spoil_a_rerun(self) -> bool:
        """Whether the plain function, run afresh after a failure here, would find its arguments changed."""
        return bool(self.graph.epoch) and not self.stands_alone

    def add(self, example: NumpyArray | Blank, slot: int) -> Input:
        for written in self.written:
            if written not in self._tangled and may_share_memory(written.example, example):
                # Tangling lifts the guard on which earlier accesses to other inputs relied.
                if any(x is not written and x.last_access > written.first_write for x in self._all):
                    raise Untraceable("it reads a captured array that overlaps one it has changed")
                self._tangle(written)
        self._all.append(Input(self, example, slot))
        return self._all[-1]

    def access(self, storage: Input) -> None:
        """Make every write that might show through `storage` take place."""
        storage.last_access = self._clock = self._clock + 1
        if self._tangled and any(other.dirty and other is not storage for other in self._tangled):
            self.flush()

    def note_write(self, storage: Input) -> None:
        if not storage.first_write:
            storage.first_write = self._clock
            self.written.append(storage)
            if any(x is not storage and may_share_memory(x.example, storage.example) for x in self._all):
                self._tangle(storage)

    def _tangle(self, storage: Input) -> None:
        self._tangled.append(storage)
        self.graph.tangled.add(storage.argument)

    def admits_views_of(self, storage: Input) -> bool:
        """Whether a view of an input can become an input of its own, and still see every write."""
        return type(storage.example) is not Blank and (not storage.first_write or storage in self._tangled)

    def close(self) -> None:
        self.graph.before_fallible = None
        for storage in self._all:
            del storage.example

    def emit_writes(self) -> None:
        for storage in self.written:
            storage.emit_writes()

    def flush(self) -> None:
        """Emit the pending writes, so that what follows finds them in memory."""
        self.emit_writes()
        self.graph.end_epoch()
        self.graph.before_fallible = self._catch_up

    def _catch_up(self) -> None:
        """Where the plain function can't start afresh, a failure must find earlier writes made."""
        if any(storage.dirty for storage in self.written):
            self.flush()
