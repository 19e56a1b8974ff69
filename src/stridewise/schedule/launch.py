"""What scheduling hands to the runtime for each kernel."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.fusion.nest import Buffer
from stridewise.schedule.bulk import MapOperand
from stridewise.schedule.operands import Parameter
from stridewise.schedule.teams import Block
from stridewise.schedule.tree import Schedule, Walk


@dataclass(frozen=True)
class Launch:
    """A schedule, and the numbers to run it with."""

    schedule: Schedule
    parameters: list[Parameter]
    tasks: int
    scratch: int  # Bytes for each thread.
    work: int  # Roughly, scalar instructions.
    template: str
    loads: dict[Buffer, dict[Walk, None]]
    traffic: int  # The bytes that it must move at least.
    bulk_refusals: dict[Buffer, str]
    block: Block | None = None  # On a GPU, where `tasks` counts blocks, or clusters of them.
    maps: tuple[MapOperand, ...] = ()
    fallback: Launch | None = None  # What to run instead when a map or one of `aligned` is misaligned.
    aligned: tuple[tuple[Parameter, int], ...] = ()  # Addresses, and what each must be a multiple of.
    persistent: bool = False  # Blocks loop over the tasks, so one for each multiprocessor is enough.
    overwrites: bool = False  # Whether it writes to an argument.
