"""How much CPU time Linux's control groups allow this process, as they do in a container."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from stridewise.ir.sizes import ceil_div

_SYSTEM = Path("/")
_VERSION_1, _VERSION_2 = ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")), ("", ("cpu.max",))


def quotas() -> Iterator[int]:
    """The cores' worth of time that each of the process's control groups allows, and each above those."""
    for line in _text(_SYSTEM / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, names = _VERSION_1 if controllers else _VERSION_2
        for group in (Path(path), *Path(path).parents):  # In a container, the mount may start part way down.
            folder = _SYSTEM / "sys/fs/cgroup" / mount / group.relative_to("/")
            match " ".join(_text(folder / name) for name in names).split():
                case [quota, period] if quota.isdecimal():  # With no limit, it is "max" or -1.
                    yield ceil_div(int(quota), int(period))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
