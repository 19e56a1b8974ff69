import pytest
import torch

from stridewise.diagnostics import ceilings, timing


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """No test looks at a time, so profiles need not take any."""
    torch.manual_seed(0)
    monkeypatch.setattr(timing, "_BUDGET", 0)
    monkeypatch.setattr(ceilings, "_STREAMED", 1 << 16)
    monkeypatch.setattr(ceilings, "_SIDE", 64)
