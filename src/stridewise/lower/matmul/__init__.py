"""Lowers a product on tensor cores (see `schedule.matmul`).

`warps` and `warpgroups` are the two main loops. Both fill shared memory with `copies`, move `matrices`
between it and registers, and finish with the `epilogue`. `task` holds what they know of one tile.
"""

from __future__ import annotations

from stridewise.ir.kernel import Builder, Function
from stridewise.lower.matmul.warpgroups import WarpgroupKernel
from stridewise.lower.matmul.warps import multiply_in_warps
from stridewise.schedule.matmul.tree import Copying, MatmulSchedule
from stridewise.targets import Target


def lower_matmul(name: str, schedule: MatmulSchedule, target: Target) -> Function:
    assert target.gpu
    builder = Builder(name, (), target)
    builder.function.words = sum(term.op == "parameter" for term in schedule.terms)
    builder.function.tensor_maps = sum(matrix.copying is Copying.BULK for matrix in schedule.matmul.matrices)
    if target.gpu.has_warpgroups:
        WarpgroupKernel(builder, schedule).run()
    else:
        multiply_in_warps(builder, schedule)
    return builder.function
