"""The disk cache of machine code. It is only ever a shortcut: any failure reads as a miss.

An entry is a digest of its key and code, then the code. Entries are spread over 256 folders, each
with its share of the size limit, so that pruning after a write looks at few files. One more folder is lent
to PyTorch, for its traced graphs. The directory may be anyone's, so all that we delete bears our name.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import platformdirs

from stridewise.codegen import machine

MAX_BYTES = 256 << 20
_GRAPHS_SHARE = 4  # PyTorch's graphs may take one part in this many.
_DIGEST = hashlib.sha256().digest_size
_HEX, _SUFFIX, _GRAPHS = "[0-9a-f]", ".stridewise", "stridewise-graphs"
_KERNELS = f"{_HEX * (2 * _DIGEST - 2)}*{_SUFFIX}"  # What killed writers left matches too.


def directory() -> Path:
    return Path(os.environ.get("STRIDEWISE_CACHE_DIR") or platformdirs.user_cache_dir("stridewise"))


@functools.cache
def _compiler_identity() -> bytes:
    """Changes whenever LLVM, NumPy or any of our code that shapes machine code does."""
    digest = hashlib.sha256(f"{machine.VERSION} {np.__version__}".encode())
    package = Path(__file__).parent.parent
    for stage in ("ir", "targets", "schedule", "lower", "codegen", "runtime"):
        for folder, inner, names in os.walk(package / stage):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith((".py", ".pyc")):
                    digest.update(Path(folder, name).read_bytes())
    return digest.digest()


def name_of(key: str) -> str:
    """The digest of a key and of the compiler."""
    return hashlib.sha256(_compiler_identity() + key.encode()).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, which must depend only on `key` and on the compiler."""
    name = name_of(key)
    path = directory() / name[:2] / (name[2:] + _SUFFIX)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST] == _seal(name, entry[_DIGEST:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return entry[_DIGEST:]
    code = build()
    with contextlib.suppress(OSError):
        _write(path, _seal(name, code) + code)
        _prune(path.parent.glob(_KERNELS), (MAX_BYTES - MAX_BYTES // _GRAPHS_SHARE) // 256)
    return code


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _make(folder: Path) -> None:
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)  # Whoever can write here can run code as us.
    folder.mkdir(0o700, exist_ok=True)


def _write(path: Path, entry: bytes) -> None:
    _make(path.parent)
    partial = path.with_suffix(f".{os.urandom(8).hex()}{_SUFFIX}")
    try:
        partial.write_bytes(entry)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def graphs_folder() -> Iterator[Path | None]:
    """A folder for PyTorch's cache, which is pruned afterwards. None if it can't be written."""
    folder = directory() / _GRAPHS
    with contextlib.suppress(OSError):
        _make(folder)
    yield folder if folder.is_dir() and os.access(folder, os.W_OK) else None
    with contextlib.suppress(OSError):
        _prune(_graphs(), MAX_BYTES // _GRAPHS_SHARE)


def _kernels() -> Iterator[Path]:
    return directory().glob(f"{_HEX * 2}/{_KERNELS}")


def _graphs() -> Iterator[Path]:
    return directory().glob(f"{_GRAPHS}/aotautograd/*/*")


def _by_age(paths: Iterable[Path]) -> list[tuple[Path, int]]:
    """Each file and its size, the most recently used first. Other processes may be removing them."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found.append((path, path.lstat()))
    found.sort(key=lambda pair: -max(pair[1].st_mtime, pair[1].st_atime))
    return [(path, status.st_size) for path, status in found]


def _prune(paths: Iterable[Path], limit: int) -> None:
    for path, size in _by_age(paths):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
            if path.suffix != _SUFFIX:  # Each graph has a folder of its own.
                with contextlib.suppress(OSError):
                    path.parent.rmdir()


def contents() -> dict[str, list[int]]:
    """The size of each entry, by kind."""
    kinds = {"kernels": _kernels(), "PyTorch graphs": _graphs()}
    return {kind: [size for _, size in _by_age(paths)] for kind, paths in kinds.items()}


def clear() -> None:
    """Remove every entry. Running processes keep the code that they have loaded. Raises OSError."""
    _prune([*_kernels(), *_graphs()], -1)
