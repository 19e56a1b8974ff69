"""From a schedule to kernel IR."""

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
