"""A kernel uses no more threads than the process has been given."""

import os
import subprocess
import sys

import pytest

from stridewise.runtime import cgroups, threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")

COUNTING = """
import os, threading, numpy as np, stridewise as sw
f = sw.jit(lambda x: x * x + 1, strict=True)

def started_by(x):
    f(x[:8])
    before = len(os.listdir("/proc/self/task"))
    f(x)
    print(len(os.listdir("/proc/self/task")) - before)
"""


def threads_started(code, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    output = subprocess.check_output([sys.executable, "-c", COUNTING + code], env=environment | settings)
    return list(map(int, output.split()))


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A machine of 16 cores, with the files that a test writes."""
    monkeypatch.setattr(cgroups, "_SYSTEM", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    for name in ("OMP_NUM_THREADS", "STRIDEWISE_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            path = tmp_path / ("proc/self/cgroup" if name == "self" else f"sys/fs/cgroup/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")

    return write


V1 = {"self": "4:memory:/a\n2:cpu,cpuacct:/docker/1:2\n0::/", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"self": "0::/", "cpu.max": "max 100000"}, 16),
        ({"self": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"self": "0::/", "cpu.max": "1000 100000"}, 1),
        ({"self": "0::/", "cpu.max": "6400000 100000"}, 16),
        ({"self": "0::/pod/job", "pod/cpu.max": "200000 50000", "pod/job/cpu.max": "max 100000"}, 4),
        (V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 16),
        (V1 | {"cpu/cpu.cfs_quota_us": "200000"}, 2),
    ],
)
def test_container_quotas(system, files, expected):
    system(files)
    assert threads.thread_count() == threads.thread_count(borrowed=True) == expected


@pytest.mark.parametrize(("setting", "expected"), [("3", 3), (" 4,2", 4), ("99", 16), ("0", 16), ("all", 16)])
def test_omp_num_threads_is_a_ceiling_that_our_own_setting_overrides(system, monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.thread_count() == expected
    assert threads.thread_count(borrowed=True) == 16  # PyTorch may be told to use more.
    monkeypatch.setenv("STRIDEWISE_NUM_THREADS", "20")
    assert threads.thread_count() == 20


@linux_only
def test_the_pool_follows_affinity_and_the_environment():
    code = "started_by(np.ones(1 << 23))"
    assert threads_started(code, STRIDEWISE_NUM_THREADS="3") == [2]
    assert threads_started(code, OMP_NUM_THREADS="1") == [0]
    assert threads_started(f"os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {code}") == [0]


@linux_only
def test_programs_on_tensors_follow_pytorchs_count():
    code = """
import torch
x = torch.from_numpy(np.ones(1 << 23))
for count in (1, 3):
    torch.set_num_threads(count)
    started_by(x)
torch.set_num_threads(1)
threading.Thread(target=started_by, args=[x]).start()
"""
    assert threads_started(code, STRIDEWISE_NUM_THREADS="8", OMP_NUM_THREADS="2", MKL_DYNAMIC="false") == [
        0,
        2,
        0,
    ]
