"""From a schedule to kernel IR.

loops       a schedule's statements, with `simd` for a CPU's vector loops and `simt` for a GPU's
widths      how many lanes a step of those takes
terms       evaluates each term once, in the outermost loop that can hold it
memory      loads and stores, with `masks` for the masked ones, and `shuffles` and `permutes` to move lanes
folds       the accumulators of reductions and scans
math        every pointwise op and cast
product     the inner kernels of a matrix product on a CPU
team        what a GPU's threads do together
bulk        the pipeline of TMA copies
matmul      a matrix product on tensor cores
"""

from __future__ import annotations

from stridewise.ir.kernel import Function
from stridewise.lower.matmul import lower_matmul
from stridewise.lower.simd import SimdLowering
from stridewise.lower.simt import SimtLowering
from stridewise.schedule.matmul.tree import MatmulSchedule
from stridewise.schedule.tree import Schedule
from stridewise.targets import Target


def lower(name: str, schedule: Schedule, target: Target) -> Function:
    if isinstance(schedule, MatmulSchedule):
        return lower_matmul(name, schedule, target)
    return (SimtLowering if target.gpu else SimdLowering)(name, schedule, target).finish()
