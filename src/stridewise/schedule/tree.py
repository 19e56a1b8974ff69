"""The schedule: loops and statements over terms. It is all that lowering sees, so it is the cache key.

Loop axes are numbered. Besides constants and pointwise ops, terms are:

    parameter         the kernel's run-time parameter number `attr`
    task, worker      the numbers of this task and of the thread, or team in its block, that runs it
    rank              the number of this block in its cluster
    counter           the index of loop `attr`; of a vector loop, the index of its first lane
    ramp              (start, step): `start + step * lane`, in vector loop `attr`
    inside            (start, step): whether that is >= 0
    quotient          floor division by a positive number; `attr` says that the numerator is not negative
    load              (mask, base, offset, step): the Site `attr`
    member            element `attr` of each lane's run, of a load whose Site has several
    folded            the result of a Fold; `attr` holds a number of its own and the enclosing loop
    across            the fold, by `attr[0]`, of the operand's lanes in vector loop `attr[1]`
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.ir.dtypes import DType
from stridewise.ir.graph import Node
from stridewise.ir.kernel import ANY_MEMORY, Memory

MAX_VECTOR_BYTES = 256
"""No vector of a kernel is wider than this."""
MAX_RUN = 16
"""The most elements that interleaved lanes may lie apart."""
TRANSPOSE_BLOCK, TRANSPOSE_PIECE = 16, 16
"""The rows that a CPU transposes at a time, and the bytes of a column that it loads at once."""
LINE = 64
LAST_LEVEL_CACHE = 32 << 20
GPU_VECTOR_BYTES, MAX_GPU_LANES = 16, 8
"""The most that one thread of a GPU moves at a step."""
TEAM_HEADER = 384
"""The bytes at the start of a block's shared memory through which a team folds."""
PIPELINE_DEPTH = 2
BULK_ALIGNMENT = 128


class Walk(enum.Enum):
    """How the lanes of a vector move through memory."""

    FIXED = "every lane has the same address"
    FORWARD = "contiguous"
    BACKWARD = "contiguous, reversed in registers"
    INTERLEAVED = "interleaved, separated in registers"
    PERMUTED = "short rows, rearranged in registers"
    TABULATED = "a small table, looked up in registers"
    STRIDED = "strided, so gathered lane by lane"
    INDEXED = "indexed, so gathered lane by lane"
    # These only describe an operand to the user. No Site has one.
    TRANSPOSED = "transposed, a tile at a time"
    REPEATED = "a short row, repeated in the cache"
    FACTOR = "streamed through a matrix product"
    BULK = "copied to shared memory by TMA"


class Rows(NamedTuple):
    """Lanes run through rows of `length` elements, which lie `step` apart, in rows that lie `pitch` apart."""

    length: int
    pitch: int
    step: int

    @property
    def lead(self) -> int:
        """How far a row's first element lies above its lowest."""
        return max(-self.step, 0) * (self.length - 1)

    def places(self, lanes: int) -> list[int]:
        """Where each lane is, from the first row's lowest element, for a vector that starts in that row."""
        positions = (divmod(lane, self.length) for lane in range(self.length - 1 + lanes))
        return [self.lead + row * self.pitch + column * self.step for row, column in positions]


class Site(NamedTuple):
    """A place in memory, for each lane of loop `lane`. An interleaved lane owns a run of `run` elements,
    of which the first `used` may be touched. A table spans `used` elements. For permuted `rows`, a load's
    offset is the number of its first lane, and its step is the elements that all the rows span."""

    walk: Walk
    lane: int | None
    swapped: bool
    run: int = 1
    used: int = 1
    memory: Memory = ANY_MEMORY  # Its alignment is that of a vector, given an aligned array.
    rows: Rows | None = None


class For(NamedTuple):
    """A vector loop is short if it has a `most`: its length, rounded up to the lanes of the widest type.
    Its steps are unrolled, and their values are still there for a later loop along the same axis.

    Any other loop takes so many indices `together`, with their instructions interleaved. Where too few are
    left, it takes the last more than once."""

    axis: int
    start: Node
    stop: Node
    vector: bool
    body: tuple[Statement, ...]
    most: int = 0
    is_full: bool = False  # Its length is `most` itself.
    together: int = 1


class Store(NamedTuple):
    """Stores to where the load term `site` reads; one value for each element of a run, or None to skip it."""

    site: Node
    values: tuple[Node | None, ...]
    combiner: str | None = None  # Fold the value into what is there.
    stream: Node | None = None  # Where this is nonzero, bypass the cache.


class Fold(NamedTuple):
    """Folds a value over the loops from `scope` inward. A running fold's result is there at each step."""

    result: Node
    combiner: str
    value: Node
    scope: int
    running: bool = False


class Evaluate(NamedTuple):
    """Computes a term now, and not at its first use, by when a store may have changed what it loads."""

    term: Node


class Check(NamedTuple):
    """Stores `code` at the address `status` unless `valid` holds."""

    valid: Node
    status: Node
    code: Node


class Prefetch(NamedTuple):
    """Hints at `step` bytes for each lane. Unmasked steps do so only where `wanted` is nonzero."""

    base: Node
    offset: Node
    step: int
    wanted: Node


class Element(NamedTuple):
    dtype: DType
    source: Memory
    scratch: Memory


class Transpose(NamedTuple):
    """Copies a tile whose rows are contiguous down the columns of scratch.

    Element (r, c) goes from `source + r*size + c*source_pitch` to `scratch + r*scratch_pitch + c*size`.
    On a CPU a ragged block moves back to end with the tile, so scratch needs room before it; and after
    each row, as a narrow tile repeats its last column.
    """

    element: Element
    rows: Node
    columns: Node
    source: Node
    source_pitch: Node
    scratch: Node
    scratch_pitch: Node
    prefetch: Node  # Where this is nonzero, fetch the tile that is two below.
    block: int = TRANSPOSE_BLOCK  # Fewer, if the array has fewer rows.


class Packing(enum.Enum):
    """How a block of a factor reaches its panel in scratch."""

    COPIED = enum.auto()
    TRANSPOSED = enum.auto()
    GATHERED = enum.auto()


class Matrix(NamedTuple):
    """A factor's tile. `step` is its stride along the depth, and `pitch` along its other axis."""

    dtype: DType
    start: Node
    pitch: Node
    step: Node
    packing: Packing | None = None
    panel: Node | None = None
    panel_step: Node | None = None


class Blocking(NamedTuple):
    """Registers hold `rows` by `width` vectors of sums, over `depth` terms at a time. With `dots`, each
    vector is one dot product. Each step `prefetches` that many lines of weights that are not packed."""

    dots: bool
    rows: int
    width: int
    depth: int
    prefetches: int = 0


class Product(NamedTuple):
    """Puts a tile of a matrix product in scratch, which has room for whole blocks of rows and columns."""

    dtype: DType
    blocking: Blocking
    rows: Node
    columns: Node
    depth: Node
    left: Matrix
    right: Matrix
    scratch: Node
    scratch_pitch: Node


class Copy(NamedTuple):
    """One step's boxes of tensor map `map`, from `coordinates` on along the last axis."""

    map: int
    shared: Node
    box_bytes: Node
    coordinates: tuple[Node, ...]


class Pipeline(NamedTuple):
    """Runs `steps` times, counted by `axis`, with the loads of later steps under way."""

    axis: int
    steps: Node
    boxes: Node
    box_columns: Node
    barrier: Node
    loads: tuple[Copy, ...]
    stores: tuple[Copy, ...]
    body: tuple[Statement, ...]


class Await(NamedTuple):
    """Waits for this step's bulk loads, after starting the ordinary loads `first`."""

    barrier: Node
    parity: Node
    first: tuple[Node, ...]


class Team(NamedTuple):
    width: Node
    tasks: Node
    cluster: int
    tensor_maps: int


Statement = For | Store | Fold | Evaluate | Check | Prefetch | Transpose | Product | Pipeline | Await


@dataclass(frozen=True, eq=False)
class Schedule:
    body: tuple[Statement, ...]
    terms: tuple[Node, ...]
    team: Team | None = None

    @functools.cached_property
    def key(self) -> str:
        """Equal for schedules that lower to the same kernel."""
        return repr((self.terms, self.body, self.team))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.key == other.key


def walk(body: tuple[Statement, ...]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, (For, Pipeline)):
            yield from walk(statement.body)


def operands(statement: Statement) -> list[Node]:
    """The terms that a statement, apart from any body, needs."""
    if isinstance(statement, Store):
        return [term for term in (statement.site, *statement.values, statement.stream) if term]
    if isinstance(statement, Fold):
        return [statement.value]
    if isinstance(statement, (Prefetch, Await)):
        return []
    return [field for field in statement if isinstance(field, Node)]


def loops_of(root: Node, known: dict[Node, frozenset[int]]) -> frozenset[int]:
    """The loops within which a schedule's term changes. `known` remembers answers."""
    pending = [root]
    while root not in known:
        term = pending[-1]
        if missing := [arg for arg in term.args if arg not in known]:
            pending += missing
            continue
        own = term.attr if term.op in ("counter", "ramp", "inside") else None
        if term.op in ("load", "folded", "across"):
            own = term.attr[1]
        inherited = (known[arg] for arg in term.args)
        known[pending.pop()] = frozenset(() if own is None else (own,)).union(*inherited)
    return known[root]
