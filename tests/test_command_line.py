"""`stridewise info` and `stridewise cache`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from stridewise import targets
from stridewise.__main__ import main
from stridewise.runtime import disk
from stridewise.runtime.gpu import cuda


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    return tmp_path


def rows(capsys, *arguments):
    assert main(arguments) == 0
    return {line[:16].strip(): line[16:] for line in capsys.readouterr().out.splitlines()}


def write(path, size=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return path


def test_info_reports_a_bad_setting_among_the_rest():
    command = [sys.executable, "-m", "stridewise", "info"]
    text = subprocess.check_output(command, env=os.environ | {"STRIDEWISE_NUM_THREADS": "many"}, text=True)
    expected = [np.__version__, *targets.NAMES, targets.lookup("cpu").cpu, "NVIDIA driver", "found 'many'"]
    assert [part for part in expected if part not in text] == []


def test_info_lists_the_gpus(capsys, monkeypatch):
    bindings = pytest.importorskip("cuda.bindings.driver")
    api = SimpleNamespace(
        CUdevice_attribute=bindings.CUdevice_attribute,
        cuDriverGetVersion=lambda: (0, 12080),
        cuDeviceGetCount=lambda: (0, 1),
        cuDeviceGet=lambda ordinal: (0, ordinal),
        cuDeviceGetName=lambda size, device: (0, b"H100\0".ljust(size)),
        cuDeviceGetAttribute=lambda attribute, device: (0, 9 * attribute.name.endswith("MAJOR")),
    )
    monkeypatch.setattr(cuda, "_api", lambda: api)
    assert (
        rows(capsys, "info")["NVIDIA driver"] == "driver for CUDA 12.8; cuda:0 H100, compute capability 9.0"
    )


def test_clear_removes_our_entries_and_nothing_else(cache, capsys):
    others = [
        "notes.txt",
        "0a/notes.txt",
        f"0a/{'1' * 62}",
        f"0a/{'1' * 64}-d",
        "torch/aotautograd/key/entry",
    ]
    theirs = {write(cache / name, 5000) for name in others}
    for key in "abc":
        disk.cached(key, lambda: bytes(992))
    with disk.graphs_folder() as folder:
        write(folder / "aotautograd/key/entry", 2048)
    assert (
        rows(capsys, "cache")
        == rows(capsys, "cache", "size")
        == {
            "cache": str(cache),
            "kernels": "3, in 3.0 KiB",
            "PyTorch graphs": "1, in 2.0 KiB",
            "size": "5.0 KiB of at most 256.0 MiB",
        }
    )
    assert rows(capsys, "cache", "clear")["removed"] == "4 entries, 5.0 KiB"
    assert {path for path in cache.rglob("*") if path.is_file()} == theirs
    assert disk.cached("a", lambda: b"again") == b"again"


def test_a_missing_cache_is_empty_and_stays_missing(cache, capsys):
    cache.rmdir()
    assert rows(capsys, "cache", "clear")["removed"] == "0 entries, 0.0 KiB"
    assert not cache.exists()


def test_what_cannot_be_removed_is_an_error(cache, capsys):
    write(cache / "stridewise-graphs/aotautograd/key/folder/inside")
    with pytest.raises(SystemExit, match="1"):
        main(["cache", "clear"])
    assert "key/folder" in capsys.readouterr().err


def test_pytorchs_graphs_are_bounded_and_the_newest_stay(cache, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 10_000)
    for age in range(9):
        with disk.graphs_folder() as folder:
            os.utime(write(folder / f"aotautograd/{age}/entry", 1000), (100 - age, 100 - age))
    assert sorted(path.name for path in (folder / "aotautograd").iterdir()) == ["0", "1"]
