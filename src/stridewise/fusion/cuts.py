"""Which nodes are computed once and kept, by weighing recomputation against a store and a load.

A kept node need not reach memory: if its users join its group, it lives in a register or in scratch.
"""

from __future__ import annotations

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from stridewise.fusion.nest import cost_of
from stridewise.ir.graph import Node
from stridewise.ir.index import divisions
from stridewise.ir.layout import Layout
from stridewise.ir.sizes import gcd, hint

# Thresholds on the cost of computing one element from kept nodes, in the units of the op table.
_WORTH_SHARING = 10
_WORTH_HOISTING = 6
_WORTH_NOT_SHIFTING = 24
_WORTH_BRANCHING = 64
# Limits that keep each nest, and so compile time, bounded.
_MAX_DEPTH = 96
_MAX_NEST_COST = 1200
_MAX_USES = 16
_MAX_DIVISIONS = 64
_MAX_MASKED_PIECES = 4
_MAX_COMPARED_PIECES = 32

FOLDS = ("reduce", "contract", "scan")
LEAVES = frozenset({"constant", "undefined", "scalar", "iota", "read"})
MEMORY = frozenset({"argument", "buffer", "result", "alias", "call"})
_SINKS = frozenset({"buffer", "write", "check"})

Use = tuple[int, ...]  # The node whose nest uses a value, then the index maps between them.


class Cut(enum.Enum):
    """Why a node is kept."""

    FOLD = "it is a reduction or a scan"
    STORED = "it is stored anyway"
    PIECES = "it is assembled from pieces"
    SHARED = "several loops use it"
    REPEATED = "each element is used many times"
    SNAPSHOT = "an argument that it reads is overwritten"
    FACTOR = "a matrix product reads it from memory"
    LIMIT = "the expression is too large for one kernel"


class Cuts:
    """`kept` maps nodes to their reasons. A `piecewise` node stores its pieces into a buffer; if it
    is not kept itself, into that of its only user."""

    def __init__(
        self, nodes: Sequence[Node], snapshots: Collection[Node], recomputed: Collection[Node]
    ) -> None:
        self.kept: dict[Node, Cut] = {}
        self.piecewise: set[Node] = set()
        self._snapshots, self._recomputed = snapshots, recomputed
        self._cost = _costs(nodes)
        self._volatile = _volatile(nodes)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        self._uses: dict[Node, dict[Use, int]] = defaultdict(dict)  # How many elements each use evaluates.
        self._depth: Counter[Node] = Counter()
        self._divisions: Counter[Node] = Counter()  # At worst, in the indices that it is used at.
        self._nest_cost: Counter[int] = Counter()
        for node in reversed(nodes):
            if node.op in _SINKS or node.op not in MEMORY:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        uses = self._uses.pop(node, {})
        if reason := self._reason(node, uses):
            self.kept[node] = reason
        if node.op in ("place", "scatter") and self._is_piecewise(node, reason):
            self.piecewise.add(node)
        if reason or node.op in _SINKS or node in self.piecewise:
            uses, self._depth[node], self._divisions[node] = {(node.id,): _size(node)}, 0, 0
        own = divisions(node.attr) if node.op == "view" else 0
        divided = (self._divisions[node] + 1) * (own + 1) - 1
        for use in uses:
            self._nest_cost[use[0]] += cost_of((node,))
        for number, arg in enumerate(node.args):
            self._users[arg].append(node)
            self._depth[arg] = max(self._depth[arg], self._depth[node] + 1)
            self._divisions[arg] = max(self._divisions[arg], divided)
            remaps = node.op in ("view", "gather") and number == 0
            inherited = self._uses[arg]
            for use, count in uses.items():
                if remaps:
                    inherited[*use, node.id] = count
                else:
                    inherited[use] = count * _size(arg) // max(_size(node), 1)

    def _reason(self, node: Node, uses: dict[Use, int]) -> Cut | None:
        users, cost = self._users[node], self._cost[node]
        if node in self._snapshots or (node in self._volatile and any(u.epoch > node.epoch for u in users)):
            return Cut.SNAPSHOT
        if node.op in FOLDS or node.op == "strided":
            return Cut.FOLD if node.op in FOLDS else Cut.FACTOR
        if node.op in ("view", "cast") and self._feeds_product(node):
            return None  # Its kernel follows strides, and widens 16-bit floats as it loads them.
        if node.op in LEAVES or node.op in _SINKS or (node.op == "view" and node.args[0].op in LEAVES):
            return None
        if node.op != "view" and any(user.op == "buffer" for user in users):
            return Cut.STORED
        if node.op in ("place", "scatter"):
            if self._continues_chain(node) or (len(users) == 1 and scatters_in_place(users[0])):
                return None
            if node.op == "scatter" or cost > _WORTH_BRANCHING or self._is_stored_reshaped(node):
                return Cut.PIECES
        if self._divisions[node] > _MAX_DIVISIONS:
            return Cut.LIMIT
        if node.op == "view" and _size(node) != _size(node.args[0]) and self._depth[node] <= _MAX_DEPTH:
            return None  # Keep the operand, not its broadcast or each of its slices.
        return self._reason_by_cost(node, uses)

    def _reason_by_cost(self, node: Node, uses: dict[Use, int]) -> Cut | None:
        cost, nests = self._cost[node], Counter(use[0] for use in uses)
        too_large = any(self._nest_cost[nest] > _MAX_NEST_COST for nest in nests)
        if too_large or self._depth[node] > _MAX_DEPTH or len(uses) > _MAX_USES:
            return Cut.LIMIT
        if _size(node) == 1:  # Hoisted out of every loop.
            return Cut.SHARED if len(nests) > 1 and cost > _WORTH_BRANCHING else None
        if cost >= _WORTH_HOISTING and any(count >= 2 * _size(node) for count in uses.values()):
            return Cut.REPEATED
        if 2 * sum(uses.values()) > 3 * _size(node):
            if (max(nests.values()) - 1) * cost > _WORTH_NOT_SHIFTING:
                return Cut.REPEATED
            if len(nests) > 1 and cost >= _WORTH_SHARING and node not in self._recomputed:
                return Cut.SHARED if cost <= _WORTH_BRANCHING else Cut.REPEATED
        scanned = any(user.op == "scan" for user in self._users[node])  # A scan may run one lane wide.
        return Cut.REPEATED if scanned and cost >= _WORTH_HOISTING else None

    @staticmethod
    def _feeds_product(node: Node) -> bool:
        while node.op in ("view", "cast"):
            node = node.args[0]
        return node.op == "strided"

    def _is_stored_reshaped(self, node: Node) -> bool:
        """Whether its pieces can go straight into a result of another shape, as those of a stack can."""
        view, *others = self._users[node]
        if others or view.op != "view" or view.size != node.size:
            return False
        address = Layout.dense(node.dtype, node.shape).address(view.attr)
        return any(user.op == "buffer" and user.attr.address() == address for user in self._users[view])

    def _continues_chain(self, node: Node) -> bool:
        user, *others = self._users[node]
        return not others and user in self.piecewise and user.args[0] is node

    def _is_piecewise(self, node: Node, reason: Cut | None) -> bool:
        if node.op == "scatter":
            return True
        if not reason:
            return self._continues_chain(node)
        chain = [node]
        while len(chain) <= _MAX_MASKED_PIECES and chain[-1].args[0].op == "place":
            chain.append(chain[-1].args[0])
        if len(chain) > _MAX_MASKED_PIECES or chain[-1].args[0].op == "undefined" or covers(chain):
            return True
        # Masks let one pass fill the border too, but evaluate every piece everywhere.
        return any(
            2 * _size(link.args[1]) < _size(link) and self._cost[link.args[1]] > _WORTH_SHARING
            for link in chain
        )


def scatters_in_place(write: Node) -> bool:
    """Whether a node writes back a scatter into the very elements that the scatter began with."""
    if write.op != "write" or write.args[0].op != "scatter":
        return False
    base = write.args[0].args[0]
    same_elements = base.op == "read" and base.args[0] is write.args[1] and base.attr == write.attr
    return same_elements and base.epoch == write.epoch


def disjoint(chain: Sequence[Node]) -> bool:
    """Whether the pieces of a chain provably share no element."""
    if len(chain) > _MAX_COMPARED_PIECES or any(link.op != "place" for link in chain):
        return False
    return all(any(map(_apart, _ranges(a), _ranges(b))) for a, b in combinations(chain, 2))


def covers(chain: Sequence[Node]) -> bool:
    """Whether the pieces of a chain leave nothing of its base."""
    return sum(link.args[1].size for link in chain) == chain[0].size and disjoint(chain)


def _ranges(place: Node) -> Iterator[tuple[int, int, int]]:
    """The first index, the last and the step, along each axis."""
    for start, step, count in zip(*place.attr, place.args[1].shape, strict=True):
        yield start, start + step * (count - 1), step


def _apart(a: tuple[int, int, int], b: tuple[int, int, int]) -> bool:
    shift = (a[0] - b[0]) % gcd(a[2], b[2])
    return a[1] < b[0] or b[1] < a[0] or shift > 0


def _size(node: Node) -> int:
    return math.prod(map(hint, node.shape))


def _costs(nodes: Sequence[Node]) -> dict[Node, int]:
    """For each node, the cost of one element if only folds were kept. Shared operands count twice."""
    costs: dict[Node, int] = {}
    for node in nodes:
        if node.op in (*FOLDS, "scatter", "strided") or node.op in MEMORY:
            costs[node] = int(node.op not in MEMORY)
        elif node.op == "view":
            operand = node.args[0]
            costs[node] = min(costs[operand], 1) if _size(node) >= 2 * _size(operand) else costs[operand]
        else:
            own = 6 if node.op in ("place", "gather") else cost_of((node,))
            costs[node] = min(own + sum([costs[arg] for arg in set(node.args)]), 10_000)
    return costs


def _volatile(nodes: Sequence[Node]) -> set[Node]:
    """The tensors that read an argument, in a graph where writes take place before the end."""
    volatile: set[Node] = set()
    if nodes and nodes[-1].epoch:
        for node in nodes:
            reads = node.op == "read" and node.args[0].op == "argument"
            if reads or (node.op not in MEMORY and not volatile.isdisjoint(node.args)):
                volatile.add(node)
    return volatile
