"""Lowers a pipeline of bulk copies. The team's leader issues them, a few steps ahead of the compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stridewise.ir.dtypes import BOOL
from stridewise.ir.kernel import Value
from stridewise.lower.team import Team
from stridewise.lower.terms import Evaluator
from stridewise.schedule.tree import PIPELINE_DEPTH, Copy, Pipeline, Statement


def await_phase(barrier: Value, parity: Value) -> None:
    """Wait until an mbarrier's latest phase of this parity is complete."""
    builder = barrier.builder
    with builder.loop():
        builder.stay(~builder.emit("barrier_passed", (barrier, parity), BOOL))


def run_pipeline(
    pipeline: Pipeline, team: Team, value: Evaluator, lower_body: Callable[[Sequence[Statement]], None]
) -> None:
    builder, steps = team.builder, value(pipeline.steps)

    def copy_boxes(op: str, copies: Sequence[Copy], *barrier: Value) -> None:
        columns, boxes = value(pipeline.box_columns), value(pipeline.boxes)
        places = [(value(c.shared), value(c.box_bytes), [*map(value, c.coordinates)]) for c in copies]
        with builder.count(0, boxes) as box:
            for copy, (shared, size, (*slow, column)) in zip(copies, places, strict=True):
                builder.effect(op, (shared + box * size, *barrier, *slow, column + box * columns), copy.map)

    def fetch(step: Value) -> None:
        with value.scope(pipeline.axis, step):
            barrier, sizes = value(pipeline.barrier), [value(copy.box_bytes) for copy in pipeline.loads]
            builder.effect("barrier_expect", (barrier, sum(sizes[1:], sizes[0]) * value(pipeline.boxes)))
            copy_boxes("bulk_load", pipeline.loads, barrier)

    with builder.when(team.leads):
        for slot in range(PIPELINE_DEPTH):
            with value.scope(pipeline.axis, builder.value(slot)):
                builder.effect("barrier_init", (value(pipeline.barrier),), 1)
        builder.effect("fence_async")
        with builder.count(0, builder.op("min", steps, PIPELINE_DEPTH)) as step:
            fetch(step)
    with builder.count(0, steps) as step:
        if pipeline.stores:
            with builder.when(team.leads):
                builder.effect("bulk_wait", (), PIPELINE_DEPTH - 1)  # This step's slots have been read out.
        team.sync()
        with value.scope(pipeline.axis, step):
            lower_body(pipeline.body)
        builder.effect("fence_async")
        team.sync()
        with builder.when(team.leads):
            if pipeline.stores:
                with value.scope(pipeline.axis, step):
                    copy_boxes("bulk_store", pipeline.stores)
                builder.effect("bulk_commit")
            with builder.when(step + PIPELINE_DEPTH < steps):
                fetch(step + PIPELINE_DEPTH)
    if pipeline.stores:
        with builder.when(team.leads):
            builder.effect("bulk_wait", (), 0)
