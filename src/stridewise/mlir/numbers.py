"""The Python numbers of a trace, as nodes. Most are constants of the module. Those that follow from a
dynamic axis, such as `n ** -0.5`, were the script's to compute, and a module has no script."""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.errors import StridewiseError
from stridewise.frontend.capture.script import Script
from stridewise.frontend.composites import power
from stridewise.frontend.numpy.calls import Slot, fill_and_call
from stridewise.ir import dtypes
from stridewise.ir.dtypes import F64, I64, DType
from stridewise.ir.graph import Failure, Graph, Node
from stridewise.ir.ops import OPS
from stridewise.ir.sizes import Size, Symbols

_BY_NAME = {op.reference.__name__: op.name for op in OPS.values()} | {name: name for name in OPS}
_REFLECTED = {"gt": "lt", "ge": "le", "greater": "lt", "greater_equal": "le"}
_BY_NAME |= {"truediv": "div", "round": "rint", **_REFLECTED}
_SIZE_CHANGED = Failure(ValueError, "the function takes another course at these sizes")


def _dtype(number: Any) -> DType:
    if type(number) is Size:
        return I64
    if np.isscalar(number) and (dtype := dtypes.from_numpy(np.asarray(number).dtype)):
        return dtype
    raise StridewiseError(f"expected arrays and real numbers for MLIR, found a {type(number).__name__}")


class Numbers:
    """Builds in `graph`, whose effects get a check for each comparison that the script would have made."""

    def __init__(self, graph: Graph, script: Script) -> None:
        self._graph, self._formulas, symbols = graph, script.formulas, graph.symbols or Symbols()
        self._known = script.constants | {given.variable: given.example for given in script.inputs}
        self._known |= script.numbers | {name: symbols.size({(name,): 1}) for name in symbols.slots}
        for variable, formula in script.formulas.items():
            if isinstance(formula.example, (bool, np.bool_)):
                is_as_traced = graph.apply("eq", self.named(variable), self.constant(formula.example))
                graph.check(is_as_traced, _SIZE_CHANGED)

    def constant(self, number: Any) -> Node:
        return self._graph.constant(number, _dtype(number))

    def named(self, variable: str) -> Node:
        if variable not in self._formulas:
            return self.constant(self._known[variable])
        graph, (function, operands, example) = self._graph, self._formulas[variable]
        if function is fill_and_call:  # As for `np.float32(n)`.
            function, template, operands = self._known[operands[0]], self._known[operands[1]], operands[2:]
            operands = operands if template == ((Slot(0),), {}) else []
        name, is_cast = function.__name__, isinstance(function, type)
        op = OPS.get(_BY_NAME.get(name, ""))
        if len(operands) != (1 if is_cast else op.arity if op and "f" in op.kinds else None):
            raise StridewiseError(f"MLIR can't express {name} of a dynamic size. Give that axis a size.")
        args = [graph.cast(self.named(operand), F64) for operand in operands]
        if op and not is_cast:
            args = args[::-1] if name in _REFLECTED else args
            args = [power(graph, *args) if op.name == "pow" else graph.apply(op.name, *args)]
        return graph.cast(args[0], _dtype(example))
