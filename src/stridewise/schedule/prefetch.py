"""Which loads a CPU fetches ahead of their use, to keep memory busy, and how far ahead.

A single pass fetches a little way along its row. The last of several passes over a row works from the cache,
so it fetches a later row; and so do a strip of a stencil, and a row that is read backwards.
"""

from __future__ import annotations

from stridewise.fusion.nest import Buffer, is_masked
from stridewise.fusion.order import CORE_CACHE
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index
from stridewise.ir.sizes import hint
from stridewise.schedule.outline import Outline
from stridewise.schedule.stages import Stage
from stridewise.schedule.translator import Translator
from stridewise.schedule.tree import LAST_LEVEL_CACHE, Walk

_AHEAD = 4096  # Bytes.
_HEAVY = 80


def worthwhile_bytes(outline: Outline) -> int:
    """The traffic from which to prefetch. It slows a light pass that the last-level cache feeds, but work
    that leaves that cache idle gains much sooner."""
    several = sum(bool(stage.inner) for stage in outline.stages) > 1
    is_heavy = sum(nest.cost for nest in outline.group.nests) >= _HEAVY
    return CORE_CACHE if several or is_heavy else LAST_LEVEL_CACHE


def loads_to_prefetch(outline: Outline, stage: Stage, translator: Translator) -> list[tuple[Node, int]]:
    """For a stage that has been translated: at most one load of each buffer, with a distance in bytes."""
    lane, passes = translator.lane, [other for other in outline.stages if other.inner] or [stage]
    if stage is not passes[-1] or not lane or (outline.lane and stage.inner):
        return []
    leading: dict[Buffer, Node] = {}
    for load in sorted((load for each in passes for load in each.loads), key=_lead):
        strides, size = load.attr.address.terms, load.dtype.size
        dense = strides.get(lane) in (size, -size) or translator.walks.get(load.attr) is Walk.INTERLEAVED
        if dense and set(strides) == set(translator.loops) and load.attr not in translator.redirected:
            leading[load.attr.buffer] = load
    loops, revisits = translator.loops, len(passes) > 1
    return [(load, _distance(outline, load.attr.address, loops, revisits)) for load in leading.values()]


def _lead(load: Node) -> tuple[bool, int]:
    """Of a buffer's loads, the greatest by this meets new memory first. A masked one that lies far off, like
    the end that a roll brings around, is seldom live."""
    address = load.attr.address
    offset, span = hint(address.constant), hint(address.high - address.low)
    return not is_masked(load) or 4 * abs(offset) < span, offset


def _distance(outline: Outline, address: Index, loops: list[Axis], revisits: bool) -> int:
    backward = hint(address.terms[loops[-1]]) < 0
    if revisits and outline.outer:
        pitch = address.terms[outline.outer[-1]]
    elif len(loops) > 1 and (outline.rereads_rows or backward):
        pitch = address.terms[loops[-2]]
    else:
        return _AHEAD // (4 if outline.transposed else 1) * (-1 if backward else 1)
    return pitch * max(_AHEAD // 2 // abs(hint(pitch)), 1)
