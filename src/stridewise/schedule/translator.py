"""Rewrites a nest's terms as a schedule's, and classifies each access by how its lanes walk memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import cast

from stridewise.fusion.nest import Access, Buffer, axes_of, lookup_axes, mask_of
from stridewise.ir.dtypes import BOOL, I32, I64
from stridewise.ir.graph import Node
from stridewise.ir.index import Atom, Axis, Index, Lookup, Quotient
from stridewise.ir.kernel import ANY_MEMORY, Memory, Space
from stridewise.ir.sizes import is_static
from stridewise.schedule.operands import Operands, Parameter, Window
from stridewise.schedule.permutes import rows_of, table_of
from stridewise.schedule.tree import GPU_VECTOR_BYTES, MAX_RUN, Site, Walk
from stridewise.targets import BUFFER_WORD

_MAX_SPARSE_RUN = 4  # Beyond this, a wide load pays only if most of each run is wanted.
_NEAR = 4  # Elements. Addresses this close share a pointer.
_BY_LITERAL = frozenset({"floordiv", "mod", "fmod", "shl", "shr", "pow"})  # Far cheaper with a known operand.


Masked = tuple[Access, Node | None]
"""An access, and the nest's term that masks it, if one does."""


class Translator:
    """Translates the terms of one stage, whose loops are `loops`, outermost first."""

    def __init__(
        self, operands: Operands, loops: list[Axis], lane: Axis | None, windows: Mapping[Buffer, Window]
    ) -> None:
        self.operands, self.loops, self.lane, self.windows = operands, loops, lane, windows
        self.done: dict[Node, Node] = {}
        self.redirected: dict[Access, Node | Access] = {}  # What to use in place of a load.
        self.walks: dict[Access, Walk] = {}
        self._runs: dict[Masked, tuple[Access, int]] = {}  # The first of its run, and how many are used.

    def find_runs(self, accesses: Iterable[Masked]) -> None:
        """Find the accesses, all loads or all stores, whose lanes interleave. Those of a run have one mask,
        since each touches all that lies between the first and the last."""
        families: dict[tuple[Access, int, Node | None], list[Access]] = {}
        for access, mask in accesses:
            address, size, stride = access.address, access.dtype.size, self._stride(access.address)
            run, left = divmod(stride, size) if is_static((stride, address.constant)) else (0, 0)
            if 1 < run <= MAX_RUN and not left and not self._is_indexed(address):
                aligned = access._replace(address=Index(address.terms, address.constant % size))
                families.setdefault((aligned, run, mask), []).append(access)
        self._runs = {}
        for (aligned, run, mask), family in families.items():
            size = aligned.dtype.size
            pending = sorted(set(family), key=lambda access: access.address.constant)
            while pending:
                first = pending[0].address.constant
                members = [access for access in pending if access.address.constant < first + run * size]
                if run <= _MAX_SPARSE_RUN or 2 * len(members) >= run:
                    used = (members[-1].address.constant - first) // size + 1
                    self._runs |= {(member, mask): (pending[0], used) for member in members}
                pending = pending[len(members) :]

    def translate(self, terms: Iterable[Node]) -> None:
        """Fill `done`, for terms given operands first."""
        operands, done = self.operands, self.done
        for term in terms:
            if term in done:
                continue
            if term.op == "load":
                done[term] = self._load(term)
            elif term.op == "constant":
                continue  # Translated by its user, which knows whether to keep it.
            elif term.op == "scalar":
                done[term] = operands.parameter(term, Parameter(0, term), term.dtype)
            elif term.op in ("index", "inside"):
                done[term] = self._index(term.attr, term.op == "inside")
            elif term.op == "cast" and done.get(term.args[0], term).op == "ramp" and _counts_in_32_bits(term):
                done[term] = operands.term("cast", self._narrowed(done[term.args[0]]), dtype=term.dtype)
            else:
                *args, last = term.args
                if term.op in _BY_LITERAL and last.op == "constant":
                    final = operands.graph.constant(last.attr, last.dtype)
                else:
                    final = self.get(last)
                done[term] = operands.term(term.op, *map(self.get, args), final, dtype=term.dtype)

    def get(self, term: Node) -> Node:
        if term.op == "constant":
            return self.operands.constant(term, term.attr, term.dtype)
        return self.done[term]

    def _load(self, term: Node) -> Node:
        source = self.redirected.get(term.attr, term.attr)
        if isinstance(source, Node):
            return source
        return self.load(source, mask_of(term))

    def load(self, access: Access, mask: Node | None = None) -> Node:
        if not mask and self._is_indexed(access.address) and (permuted := self._permuted(access)):
            return permuted
        site, member = self.site(access, mask)
        if site.attr.run == 1:
            return site
        return self.operands.term("member", site, dtype=access.dtype, attr=member)

    def _permuted(self, access: Access) -> Node | None:
        operands, address, lane = self.operands, access.address, self.lane
        if not operands.permuting or not lane:
            return None
        site = Site(Walk.PERMUTED, operands.number(lane), access.swapped)
        if rows := rows_of(access, lane, operands.permuting):
            lowest = address.substitute({lane: Index.of(0)}) - rows.lead * access.dtype.size
            extent = (lane.extent // rows.length - 1) * rows.pitch + abs(rows.step) * (rows.length - 1) + 1
            base = operands.add(*self.pointer(access._replace(address=lowest)))
            site = site._replace(rows=rows)
            args = base, operands.counter(lane), operands.parameter((lane, rows), extent)
        elif lane not in address.terms and (span := table_of(access, operands.permuting)):
            site = site._replace(walk=Walk.TABULATED, used=span)
            args = *self.pointer(access, per_lane=True), operands.integer(0)
        else:
            return None
        self.walks[access] = site.walk
        return operands.term("load", operands.true, *args, dtype=access.dtype, attr=site)

    def site(self, access: Access, mask: Node | None = None) -> tuple[Node, int]:
        """The load term for an access, and which member of each lane's run the access is."""
        operands, address, dtype = self.operands, access.address, access.dtype
        stride = self._stride(address)
        first, used = access, 1
        step = operands.integer(0)
        if self._is_indexed(address):
            walk = Walk.INDEXED
        elif (access, mask) in self._runs:
            walk, (first, used) = Walk.INTERLEAVED, self._runs[access, mask]
        else:
            simple = {0: Walk.FIXED, dtype.size: Walk.FORWARD, -dtype.size: Walk.BACKWARD}
            walk = simple.get(stride, Walk.STRIDED)
        if walk is Walk.STRIDED:
            step = operands.parameter((self.lane, stride), stride)
        self.walks[access] = walk
        lane = None if walk is Walk.FIXED or self.lane is None else operands.number(self.lane)
        run = stride // dtype.size if walk is Walk.INTERLEAVED else 1
        site = Site(walk, lane, access.swapped, run, used, self.memory(first, walk))
        base, offset = self.pointer(first, walk is Walk.INDEXED)
        member = (address.constant - first.address.constant) // dtype.size
        live = self.get(mask) if mask else operands.true
        return operands.term("load", live, base, offset, step, dtype=dtype, attr=site), member

    def memory(self, access: Access, walk: Walk) -> Memory:
        if not self.operands.spaces:
            return ANY_MEMORY
        address, dtype, window = access.address, access.dtype, self.windows.get(access.buffer)
        space = Space.SHARED if window and window.on_chip else self.operands.spaces(access.buffer)
        steps = [address.constant, *(step for atom, step in address.terms.items() if atom is not self.lane)]
        bounded = self.operands.bounded and space is not Space.SHARED
        bounds = self.operands.bounds(access.buffer) if bounded else None
        enough = max(BUFFER_WORD, dtype.size) if bounded else GPU_VECTOR_BYTES  # For a vector to move as one.
        if walk in (Walk.FORWARD, Walk.INTERLEAVED) and all(step % enough == 0 for step in steps):
            return Memory(space, enough, bounds=bounds)
        natural = all(step % dtype.size == 0 for step in (*steps, self._stride(address)))
        return Memory(space, dtype.size if natural else 1, bounds=bounds)

    def pointer(self, access: Access, per_lane: bool = False) -> tuple[Node, Node]:
        """A base address that all lanes share, and an offset: of the first lane, or of each."""
        operands, buffer, address, size = self.operands, access.buffer, access.address, access.dtype.size
        near, origins = 0, dict[Atom, Node | None]()
        if window := self.windows.get(buffer):
            base, origins = window.base, dict(window.origins.items())
            if address.constant:
                base = operands.add(base, operands.parameter((buffer, address.constant), address.constant))
        else:
            base, near = self._shared_base(access)
        for axis, origin in origins.items():
            if origin and (factor := address.terms.get(axis, 0)):
                base = operands.sub(base, operands.mul(origin, self._factor(axis, factor, size)))
        steady, moving = dict[Atom, int](), dict[Atom, int]()
        for atom, factor in address.terms.items():
            if atom is not self.lane and (isinstance(atom, Axis) or not per_lane):
                steady[atom] = factor
            elif origins.get(atom, True):
                moving[atom] = factor
        offset = self._sum(operands.integer(0), moving, size, per_lane)
        if near and per_lane:
            base = operands.add(base, operands.integer(near))
        elif near:
            offset = operands.add(offset, operands.integer(near))
        return self._sum(base, steady, size, False), offset

    def _shared_base(self, access: Access) -> tuple[Node, int]:
        """A parameter that serves neighbouring accesses too, and how many bytes from it this one lies."""
        operands, buffer, address, size = self.operands, access.buffer, access.address, access.dtype.size
        starts = operands.starts.setdefault((buffer, frozenset(address.terms.items())), [])
        gaps = (address.constant - start for start in starts)
        near = next((gap for gap in gaps if is_static(gap) and abs(gap) <= _NEAR * size), 0)
        if not near:
            starts.append(address.constant)
        return operands.parameter((buffer, address - near), Parameter(address.constant - near, buffer)), near

    # Indices

    def _stride(self, index: Index) -> int:
        return index.terms.get(self.lane, 0) if self.lane else 0

    def _is_indexed(self, index: Index) -> bool:
        """Whether an index differs between lanes by anything but a fixed step."""
        if self.lane is None or index.is_affine:
            return False
        in_quotient = any(isinstance(a, Quotient) and self.lane in axes_of(a.numerator) for a in index.terms)
        return in_quotient or self.lane in lookup_axes(index)

    def _index(self, index: Index, test: bool) -> Node:
        operands, indexed = self.operands, self._is_indexed(index)
        start = self._sum(operands.integer(0), index.terms, 1, indexed)
        if index.constant or test:
            start = operands.add(start, operands.parameter(index, index.constant))
        stride = 0 if indexed else self._stride(index)
        if not stride or self.lane is None:
            return operands.term("le", operands.integer(0), start, dtype=BOOL) if test else start
        step = self._factor(self.lane, stride, 1)
        op, dtype = ("inside", BOOL) if test else ("ramp", I64)
        return operands.term(op, start, step, dtype=dtype, attr=operands.number(self.lane))

    def _narrowed(self, ramp: Node) -> Node:
        start, step = (self.operands.term("cast", arg, dtype=I32) for arg in ramp.args)
        return self.operands.term("ramp", start, step, dtype=I32, attr=ramp.attr)

    def _sum(self, total: Node, parts: Mapping[Atom, int], unit: int, per_lane: bool) -> Node:
        """Outer loops are added first, so that partial sums hoist."""
        operands = self.operands
        depth: dict[Atom, int] = {axis: k for k, axis in enumerate(self.loops)}
        for atom in sorted(parts, key=lambda atom: depth.get(atom, len(depth))):
            product = operands.mul(self._atom(atom, per_lane), self._factor(atom, parts[atom], unit))
            total = operands.add(total, product)
        return total

    def _factor(self, atom: Atom, factor: int, unit: int) -> Node:
        longest = MAX_RUN * unit if atom is self.lane and unit > 1 else unit
        if is_static(factor) and unit <= abs(factor) <= longest:
            return self.operands.integer(factor)
        return self.operands.parameter((atom, factor), factor)

    def _atom(self, atom: Atom, per_lane: bool) -> Node:
        operands = self.operands
        if isinstance(atom, Lookup):
            return self.get(cast(Node, atom.value))
        if isinstance(atom, Quotient):
            numerator, divisor = self._index(atom.numerator, False), atom.divisor
            small = is_static(divisor) and divisor <= MAX_RUN
            by = operands.integer(divisor) if small else operands.parameter(atom, divisor)
            return operands.quotient(numerator, by, atom.numerator.low >= 0)
        counter = operands.counter(atom)
        if per_lane and atom is self.lane:
            return operands.term("ramp", counter, operands.integer(1), attr=operands.number(atom))
        return counter


def _counts_in_32_bits(cast: Node) -> bool:
    """Whether a cast of an index gives the same from 32 bits, of which a vector holds twice as many."""
    (index,) = cast.args
    if index.op != "index":
        return False
    ends = index.attr.low, index.attr.high
    return cast.dtype is I32 or (is_static(ends) and max(map(abs, ends)) < 2**31)
