"""Tracing on arguments that have no data, and whose axes may be dynamic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.frontend.capture.library import Output, Session
from stridewise.frontend.numpy import NumpyTracing
from stridewise.frontend.numpy.geometry import Blank
from stridewise.frontend.numpy.trace import DYNAMIC_AXIS
from stridewise.frontend.numpy.tracer import Array
from stridewise.frontend.products import Products
from stridewise.ir.sizes import Symbols, is_static


class BlankTracing(NumpyTracing):
    """The program's first inputs are the sizes of the dynamic axes, x0, x1... which are `sizes` in this
    trace. Those that are not among `symbols` are the same on every call that the trace serves."""

    def __init__(self, session: Session, products: Products, symbols: Symbols, sizes: Sequence[int]) -> None:
        super().__init__(session, products)
        self.graph.symbols = symbols if symbols.slots else None
        for slot, size in enumerate(sizes):
            self.script.slot(f"x{slot}", size, DYNAMIC_AXIS)
            if f"x{slot}" not in symbols.slots:
                self.script.define(f"x{slot}", str(size))

    def is_array(self, value: Any) -> bool:
        return type(value) is Blank or super().is_array(value)

    def admit(self, array: Any, slot: int) -> Array:
        tracer = super().admit(array, slot)
        if type(array) is Blank:
            self.unknown.add(self.graph.argument(slot))
            for axis, extent in enumerate(array.alias.shape):
                if not is_static(extent):
                    self.script.define(repr(extent), f"{self.script.inputs[slot].variable}.shape[{axis}]")
        return tracer

    def finish(self, results: Sequence[Any]) -> list[Output]:
        outputs = super().finish(results)
        if self.graph.symbols and self.sees_layouts:
            self.graph.symbols.guards = dict.fromkeys(self.graph.symbols.guards, True)
        return outputs
