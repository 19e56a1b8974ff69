"""Dynamic axes: where `main` finds each size, and the assertions that the trace holds for those sizes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import cast

from stridewise.ir.layout import Shape
from stridewise.ir.sizes import Size, Symbols, is_static
from stridewise.mlir.indices import size
from stridewise.mlir.text import Block, Tensor, quoted

_PREDICATES = {"<": "slt", "<=": "sle", ">": "sgt", ">=": "sge", "==": "eq", "!=": "ne"}


class Extents:
    """`meanings` says what each size is. Those that only a broadcast axis has are `extra` arguments."""

    def __init__(
        self, block: Block, symbols: Symbols, arguments: Sequence[Tensor], logical: Sequence[Shape]
    ) -> None:
        self._block, self._symbols, self._asserted = block, symbols, set[str]()
        self.meanings: list[str] = []
        self.extra: list[str] = []
        for x in arguments:
            for axis, extent in enumerate(x.shape):
                if not is_static(extent):
                    found = block.let(f"tensor.dim {x.name}, {block.constant(axis)} : {x.type}", "n")
                    where = f"axis {axis} of {x.name}"
                    if (name := self._bind(extent, found, where)) != found:
                        self._assert(found, "==", name, f"expected {where} to be as long as {name}")
        for x, shape in zip(arguments, logical, strict=True):
            for axis, extent in enumerate(shape):
                if not is_static(extent) and repr(extent) not in block.sizes:
                    where = f"broadcast axis {axis} of {x.name}"
                    self.extra.append(self._bind(extent, block.fresh("n"), where))
        for name in block.sizes.values():
            self._assert(name, ">", block.constant(0), f"expected {name} > 0")
        self.assert_guards()

    def _bind(self, symbol: int, name: str, where: str) -> str:
        if repr(symbol) not in self._block.sizes:
            self.meanings.append(f"{name} is the extent of {where}.")
        return self._block.sizes.setdefault(repr(symbol), name)

    def assert_guards(self) -> None:
        """Those that have arisen since the last time."""
        for gap, relation in self._symbols.conditions():
            terms = cast(Size, gap).terms.items()
            left, right = (
                self._symbols.size({m: sign * f for m, f in terms if sign * f > 0}) for sign in (1, -1)
            )
            message = f"expected {self._spelled(left)} {relation} {self._spelled(right)}"
            self._assert(size(self._block, left), relation, size(self._block, right), message)

    def _spelled(self, sizes: object) -> str:
        def named(match: re.Match[str]) -> str:
            if match[0] in self._symbols.slots:
                return self._block.sizes[match[0]]
            function, args = self._symbols.definitions[match[0]]
            return function.__name__ + self._spelled(args)

        return re.sub(r"[xz]\d+", named, repr(sizes))

    def _assert(self, left: str, relation: str, right: str, message: str) -> None:
        holds = self._block.let(f"arith.cmpi {_PREDICATES[relation]}, {left}, {right} : index", "fits")
        if holds not in self._asserted:
            self._asserted.add(holds)
            self._block.lines.append(f"cf.assert {holds}, {quoted(message)}")
