"""The native runtime reads Python's objects in place, and takes the GIL for its lock."""

import sysconfig

import pytest

import stridewise as sw
from stridewise.runtime.native import Runtime


def test_a_free_threaded_build_is_refused(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(sw.StridewiseError, match="free-threaded"):
        Runtime()
