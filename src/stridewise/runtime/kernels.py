"""From a schedule to code that can be called, through the caches in memory and on disk."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from stridewise.codegen import machine
from stridewise.codegen.emitter import emit
from stridewise.lower import lower
from stridewise.runtime import disk
from stridewise.schedule.tree import Schedule
from stridewise.targets import Target

MAX_LOADED = 1024
_NAME = "kernel"
_shipped: dict[str, bytes] = {}


def llvm_text(schedules: Mapping[str, Schedule], target: Target) -> str:
    """A module with a kernel of each name."""
    return emit([lower(name, schedule, target) for name, schedule in schedules.items()], target)


def code_name(schedule: Schedule, target: Target) -> str:
    """It changes with the schedule, the CPU, LLVM and this compiler."""
    return f"code/{disk.name_of(repr(target) + schedule.key)}"


def object_code(schedule: Schedule, target: Target) -> bytes:
    if _shipped and (code := _shipped.get(code_name(schedule, target))):
        return code
    return disk.cached(
        repr(target) + schedule.key, lambda: machine.object_code(llvm_text({_NAME: schedule}, target), target)
    )


def ship(code: Mapping[str, bytes]) -> None:
    """Offer this process the machine code from a saved program, by `code_name`. It never reaches the disk."""
    if len(_shipped) > MAX_LOADED:
        _shipped.clear()
    _shipped.update(code)


@functools.lru_cache(maxsize=MAX_LOADED)
def load(schedule: Schedule, target: Target) -> tuple[int, machine.LoadedCode]:
    """A kernel's address, and the object that keeps it there."""
    loaded = machine.LoadedCode(object_code(schedule, target))
    return loaded.address(_NAME), loaded
