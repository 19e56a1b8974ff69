"""A contender's long-lived worker process, as the driver sees it."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.harness.records import Record

# A malloc that keeps its pages, so that the peers don't pay page faults on every large result.
_PEER_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}
# Inductor's pool of compiler processes would start up in the background of everyone's timings.
PEER_SETTINGS = _PEER_MALLOC | {"JAX_PLATFORMS": "cpu", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# Some of these would hold a peer to older instructions than the CPU has.
_NOT_INHERITED = ("MALLOC_", "GLIBC_TUNABLES", "JAX_COMPILATION_CACHE_DIR", "OPENBLAS_", "MKL_", "OMP_WAIT")


class Process(AbstractContextManager["Process"]):
    """Starts at its first request, and idles between requests. If it dies, the next request restarts it."""

    def __init__(self, module: str, settings: Mapping[str, str]) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self._module = module
        self._environment = inherited | dict(settings)
        self._child: subprocess.Popen[str] | None = None

    def ask(self, request: Record) -> Record:
        """The request with its figures or its error, once the worker has fallen idle again."""
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],
            env=self._environment,
        )
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(request)), file=child.stdin, flush=True)
        if line := child.stdout.readline():
            return Record(**json.loads(line))
        self._close()
        return replace(request, error=f"died with status {child.returncode}")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self._child:
            self._child.kill()
        self._close()

    def _close(self) -> None:
        if self._child:
            self._child.communicate()
            self._child = None
