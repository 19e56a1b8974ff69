"""Installed from a wheel or a git URL, in a clean environment with no compiler, the README's example runs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
CHECK = """
import shutil, sys
assert sw.__file__.startswith(sys.prefix) and not any(map(shutil.which, ["cc", "gcc", "clang", "as", "ld"]))
np.testing.assert_allclose(y, rms_norm.__wrapped__(x, w), rtol=1e-6)
assert "linalg.generic" in sw.compile(rms_norm, x, w).source("mlir")
"""
needs_the_index = pytest.mark.skipif(
    not os.environ.get("STRIDEWISE_LONG_TESTS"), reason="it downloads packages: run `make test-install`"
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_nothing_that_a_first_call_does_not_need():
    loaded = run(sys.executable, "-c", "import sys, stridewise; print(*sys.modules)").split()
    heavy = {"torch", "cuda", "cupy", "ml_dtypes", "scipy", "iree"}
    heavy |= {f"stridewise.{part}" for part in ("pytorch", "emulator", "mlir", "runtime.gpu", "nn")}
    assert "stridewise" in loaded and heavy.isdisjoint(loaded)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("stridewise-*-py3-none-any.whl")
    return built


def assert_installs(python, requirement, folder):
    run(python, "-m", "venv", folder / "venv")
    tools = folder / "venv" / "bin"
    (tools / "git").symlink_to(shutil.which("git"))  # pip needs it to clone.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "STRIDE"))
    }
    clean = {
        "cwd": folder,
        "env": environment | {"PATH": str(tools), "STRIDEWISE_CACHE_DIR": str(folder / "cache")},
    }
    run(tools / "pip", "install", requirement, **clean)
    (folder / "example.py").write_text(EXAMPLE + CHECK)
    assert "1 kernel" in run(tools / "python", "-W", "error", "example.py", **clean)
    assert re.search(
        r"torch +not installed.*kernels +[1-9]", run(tools / "stridewise", "info", **clean), re.DOTALL
    )


@needs_the_index
@pytest.mark.parametrize("name", ["python3.11", "python3.12", "python3.13"])
def test_from_a_wheel(name, wheel, tmp_path):
    python = shutil.which(name)
    if not python or subprocess.run([python, "-V"], capture_output=True).returncode:  # It may be only a shim.
        pytest.skip(f"there is no {name}")
    assert_installs(python, wheel, tmp_path)


@needs_the_index
def test_from_a_git_url(tmp_path):
    """It installs what is committed."""
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    assert_installs(sys.executable, f"git+{ROOT.as_uri()}@{commit}", tmp_path)
