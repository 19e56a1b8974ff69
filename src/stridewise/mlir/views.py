"""Finds the structure in a view's index map, so that consumers can analyse it.

Most views are some of these steps, in this order: transpose, merge axes, slice, split axes, and then an
indexing map, which permutes and broadcasts. For `qkv[:, 64:128].reshape(n, 4, 16).swapaxes(0, 1)`:

    (i1, 16*i0 + i2 + 64)   is   a slice [0, 64] [n, 64], split into (n, 4, 16), and read at (d1, d0, d2)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from stridewise.ir.index import Index, Position, dot
from stridewise.ir.layout import Shape, dense_strides
from stridewise.ir.sizes import hint
from stridewise.mlir import tensors
from stridewise.mlir.text import Block, Tensor

_MAX_ORDERS = 120


class _Run(NamedTuple):
    """Axes of the operand that merge into one, which a slice of the view's `positions` runs along."""

    axes: tuple[int, ...]
    start: int
    step: int
    positions: tuple[Position, ...]  # Slowest first.

    @property
    def extents(self) -> Shape:
        return tuple(position.extent for position in self.positions) or (1,)


class Steps(NamedTuple):
    runs: list[_Run]

    @property
    def axes(self) -> tuple[int | None, ...]:
        """For each axis of what `apply` returns, the view's axis that runs along it. None for a unit axis."""
        return tuple(k for run in self.runs for k in [p.number for p in run.positions] or (None,))

    def apply(self, block: Block, x: Tensor) -> Tensor:
        runs = self.runs
        merged = tuple(math.prod(x.shape[axis] for axis in run.axes) for run in runs)
        x = tensors.transpose(block, x, [axis for run in runs for axis in run.axes])
        sizes = tuple(math.prod(run.extents) for run in runs)
        if sizes != merged:
            starts, strides = [run.start for run in runs], tuple(run.step for run in runs)
            x = tensors.extract_slice(block, tensors.reshape(block, x, merged), starts, sizes, strides)
        return tensors.reshape(block, x, tuple(extent for run in runs for extent in run.extents))


def steps(shape: Shape, index: Sequence[Index]) -> Steps | None:
    """How to read a tensor of `shape` at `index`. None if that reverses, repeats or overlaps elements."""
    groups: list[tuple[list[int], set[Position]]] = []  # Axes that share a position must merge.
    for axis, i in enumerate(index):
        axes, used = [axis], {atom for atom in i.atoms() if isinstance(atom, Position)}
        for group in [group for group in groups if group[1] & used]:
            groups.remove(group)
            axes, used = axes + group[0], used | group[1]
        groups.append((sorted(axes), used))
    runs = []
    for axes, _ in sorted(groups, key=lambda group: group[0]):
        orders = itertools.islice(itertools.permutations(axes), _MAX_ORDERS)
        if not (run := next(filter(None, (_run(order, shape, index) for order in orders)), None)):
            return None
        runs.append(run)
    order = [axis for run in runs for axis in run.axes]
    if order != sorted(order):  # One transpose can do it all.
        runs.sort(key=lambda run: [position.number for position in run.positions])
    return Steps(runs)


def _run(axes: tuple[int, ...], shape: Shape, index: Sequence[Index]) -> _Run | None:
    flat = dot([index[axis] for axis in axes], dense_strides([shape[axis] for axis in axes]))
    rising = sorted(flat.terms.items(), key=lambda term: hint(term[1]))
    step = expected = rising[0][1] if rising else 1
    positions = []
    for atom, factor in rising:
        if not isinstance(atom, Position) or factor != expected or hint(factor) < 0:
            return None
        positions.append(atom)
        expected = factor * atom.extent
    return _Run(axes, flat.constant, step, tuple(reversed(positions)))
