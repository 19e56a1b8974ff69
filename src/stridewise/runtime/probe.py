"""What sees a program run. Linked with a probe, a program makes each launch and library call apart."""

from __future__ import annotations

import contextlib
from typing import Any

from stridewise.runtime.segments import Key


class Probe:
    """Steps are numbered as in the plan. These methods do nothing."""

    def begin(self, *inputs: Any) -> None:
        """A call has passed its guards."""

    def step(self, number: int) -> contextlib.AbstractContextManager[Any]:
        """The context in which a step makes its arrays and runs."""
        return contextlib.nullcontext()

    def saw(self, number: int, values: dict[Key, Any]) -> None:
        """A step is over. It used or made these arrays and numbers."""
