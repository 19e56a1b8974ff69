"""What the emulator reports, and how its checks raise it."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from typing import Any

import numpy.typing as npt

from stridewise.errors import StridewiseError

Array = npt.NDArray[Any]


class Kind(StrEnum):
    OUT_OF_BOUNDS = "out-of-bounds access"
    MISALIGNED = "misaligned access"
    READ_ONLY = "write to read-only memory"
    UNWRITTEN = "read of unwritten memory"
    UNDEFINED = "undefined value"
    RACE = "shared-memory race"
    GLOBAL_RACE = "global-memory race"
    MISSING_WAIT = "missing wait"
    MISSING_FENCE = "missing fence"
    TRANSACTION_COUNT = "wrong transaction count"
    BARRIER = "misused barrier"
    MEMBER_MASK = "wrong member mask"
    DEADLOCK = "deadlock"
    TRAP = "trap"
    TENSOR_MAP = "invalid tensor map"
    MATRIX_DESCRIPTOR = "invalid matrix descriptor"
    REGISTER_COUNT = "wrong register count"
    LAUNCH = "invalid launch"
    UNKNOWN_OPCODE = "unknown opcode"
    MALFORMED = "malformed code"


class EmulatorError(StridewiseError):
    """A kernel, or its launch, did something that a GPU refuses or leaves undefined."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Fault(Exception):
    """A failed check on one thread of a batch, on its way up to code that knows the source line."""

    def __init__(self, kind: Kind, detail: str, thread: int) -> None:
        self.kind, self.detail, self.thread = kind, detail, thread


def require(holds: Array, threads: Array, kind: Kind, detail: str | Callable[[int], str]) -> None:
    """Fault on the first thread for which a condition fails. `detail` may be a function of its position."""
    if not holds.all():
        first = int(holds.argmin())
        raise Fault(kind, detail if isinstance(detail, str) else detail(first), int(threads[first]))
