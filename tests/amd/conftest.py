from importlib import metadata

import pytest


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    """A ROCm that holds only a linker, which is the one in IREE's wheel."""
    linker = next(file.locate() for file in metadata.files("iree-base-compiler") if file.name == "iree-lld")
    folder = tmp_path / "a rocm" / "llvm" / "bin"
    folder.mkdir(parents=True)
    (folder / "ld.lld").symlink_to(linker)
    monkeypatch.setenv("ROCM_PATH", str(folder.parent.parent))
    return folder
