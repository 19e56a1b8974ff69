"""Runs a scenario in a process of its own, where a hang or a crash fails one test."""

import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

LONG = os.environ.get("STRIDEWISE_LONG_TESTS") == "1"
long = pytest.mark.skipif(not LONG, reason="STRIDEWISE_LONG_TESTS is not 1")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
HANG_SECONDS = 1200 if LONG else 240
_MAIN = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with Ctrl-C ignored.
runpy.run_path({!r})[{!r}](*{!r})
"""


def start(scenario, *args, **settings):
    """Begin `scenario(*args)`, a function of a test module. Settings are STRIDEWISE_ variables."""
    code = _MAIN.format(scenario.__code__.co_filename, scenario.__name__, args)
    folders = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {f"STRIDEWISE_{name}": str(value) for name, value in settings.items()}
    environment["PYTHONPATH"] = os.pathsep.join(folders)
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(child, status=0):
    try:
        output, errors = child.communicate(timeout=HANG_SECONDS)
    finally:
        child.kill()
    if (child.returncode, errors) != (status, ""):
        pytest.fail(f"status {child.returncode}\n{errors}", pytrace=False)
    return output


def run(scenario, *args, **settings):
    return finish(start(scenario, *args, **settings))


def in_fork(work):
    """The exit status of a forked child that does some work."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.alarm(HANG_SECONDS // 2)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
