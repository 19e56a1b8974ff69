import pytest

from stridewise.emulator import Module
from stridewise.schedule.matmul import tilings


@pytest.fixture
def launches(monkeypatch):
    """The emulator's statistics of each launch."""
    records, launch = [], Module.launch
    monkeypatch.setattr(Module, "launch", lambda *args, **kwargs: records.append(launch(*args, **kwargs)))
    return records


@pytest.fixture
def prefer(monkeypatch):
    """Makes products take a tiling wherever it fits, so that a small one can test a large one's code."""
    return lambda wanted: monkeypatch.setattr(
        tilings, "_cycles", lambda tiling, *_: tiling._replace(stages=wanted.stages) != wanted
    )
