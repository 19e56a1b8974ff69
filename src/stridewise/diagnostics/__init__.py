"""`explain`, `profile` and `check`: each runs a call a few times, watches it, and undoes what it changed.

rehearsal, snapshot          running a call compiled, watched or plainly, and putting its state back
timing, work, ceilings       the profile: the time of each step, its bytes and operations, the machine's best
table, page                  the profile as text, and as a web page
checking, audit              the check: of whole results, and of each kernel
rounding, differences        what rounding may change, and what it does not explain
replay                       what the reproducer of an internal error calls
memory                       any library's arrays as NumPy's
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise.diagnostics.checking import Verdict, compare
from stridewise.diagnostics.rehearsal import Rehearsal
from stridewise.diagnostics.table import Profile
from stridewise.diagnostics.timing import measure
from stridewise.explanation.parts import Explanation
from stridewise.explanation.text import Report, report
from stridewise.explanation.watch import Watcher
from stridewise.runtime.probe import Probe


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Say what `function(*args, **kwargs)` runs: which kernels, what did not fuse, and why.

    The function is jitted, a Program, a model from `torch.compile`, or any code that calls those, such as
    a training step. Its arguments and the random state are left as they were.
    """
    ran: dict[Explanation, None] = {}

    class Noting(Probe):
        def __init__(self, explanation: Explanation) -> None:
            self.explanation = explanation

        def begin(self, *inputs: Any) -> None:
            ran[self.explanation] = None

    with Rehearsal(function, args, kwargs) as rehearsal:
        rehearsal.run()
        rehearsal.run(watcher := Watcher(Noting))
    rehearsal.require_compiled(ran, watcher)
    return Report("\n\n".join(filter(None, ["\n".join(watcher.notes), *map(report, ran)])))


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel and library call of `function(*args, **kwargs)`. It takes what `explain` takes."""
    return measure(Rehearsal(function, args, kwargs))


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verdict:
    """Compare `function(*args, **kwargs)` with its uncompiled self. It takes what `explain` takes.

    The verdict is true if they agree. Otherwise its text names the first kernel that differs.
    """
    return compare(Rehearsal(function, args, kwargs))
