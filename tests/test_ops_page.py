"""docs/ops.md is what the op tables say."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_page_is_current():
    # In a process of its own, since other tests register ops, and parts of PyTorch add decompositions.
    code = "import supported_ops; print(supported_ops.page(), end='')"
    page = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tools", text=True)
    assert (ROOT / "docs" / "ops.md").read_text() == page, "run python tools/supported_ops.py"
