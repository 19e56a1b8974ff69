"""Writes docs/ops.md from the tables of ops. A test fails if that page is out of date.

python tools/supported_ops.py
"""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import torch
from torch._decomp import decomposition_table

from stridewise import nn
from stridewise.frontend import numpy as numpy_frontend
from stridewise.frontend.numpy import library_calls, special
from stridewise.frontend.torch import library, rules
from stridewise.frontend.torch.decompose import decomposition
from stridewise.ir import dtypes
from stridewise.ir.ops import OPS

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
KINDS = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float"}
OWNERS = {
    "np": "Functions",
    "np.linalg": "`np.linalg`",
    "np.lib.stride_tricks": "`np.lib.stride_tricks`",
    "ndarray": "Methods of arrays",
    "ufunc": "Methods of ufuncs",
}


def listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(set(names))), 120)


def numpy_sections() -> list[str]:
    names = [name.rpartition(".") for name in numpy_frontend.supported_names()]
    names = [parts for parts in names if parts[-1] not in library_calls._DATA_DEPENDENT]
    sections = ["## NumPy", "These compile to kernels in their usual uses, as do operators and indexing."]
    for owner, title in OWNERS.items():
        sections += [f"### {title}", listed(name for prefix, _, name in names if prefix == owner)]
    modules = " and ".join(f"`{module}`" for module in library_calls._DELIBERATE_MODULES)
    return [
        *sections,
        "### `scipy.special`",
        listed([*special.UFUNCS, *special.ALONG_AXES]),
        "### Deliberate library calls",
        f"Where no kernel does them, these and the rest of {modules} run in NumPy, and `strict` allows it. "
        "[Matrix products](products.md) says which of those are generated.",
        listed(library_calls._DELIBERATE),
        "### Results whose shape depends on the data",
        "A function that calls one of these on its arrays runs uncompiled.",
        listed(library_calls._DATA_DEPENDENT),
    ]


def torch_sections() -> list[str]:
    ruled = {
        name.removeprefix("aten::").partition(".")[0] for name in rules.RULES if name.startswith("aten::")
    }
    decomposed = {op._opname for op in decomposition_table if _is_aten(op) and decomposition(op)}
    parts = ", ".join(f"`{part}`" for part in library._DELIBERATE_PARTS)
    return [
        "## PyTorch",
        "These are ATen's names, which `explain` shows too. PyTorch reduces its other functions to them.",
        "### With a rule",
        listed(ruled),
        "### Through PyTorch's decompositions",
        "Such an op compiles when all of its pieces do, and so does a `foreach` op. This list is that of "
        f"PyTorch {'.'.join(torch.__version__.split('.')[:2])}; `make conformance` says how each op runs.",
        listed(name for name in decomposed - ruled if not name.startswith("__")),
        "### Deliberate library calls",
        "Where no kernel does them, these run in PyTorch, and `strict` allows it. So does any op whose name "
        f"holds one of {parts}.",
        listed(library._DELIBERATE_NAMES),
    ]


def _is_aten(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"


def primitive_sections() -> list[str]:
    by_kinds: dict[str, list[str]] = {}
    for op in OPS.values():
        by_kinds.setdefault(", ".join(map(KINDS.get, op.kinds)), []).append(f"`{op.name}`")
    rows = [f"| {kinds} | {', '.join(names)} |" for kinds, names in by_kinds.items()]
    table = "\n".join(["| Operands | Pointwise primitives |", "| --- | --- |", *rows])
    return [
        "## Primitives",
        "Both front ends build on these, and on views, gathers, scatters and folds.",
        table,
    ]


def page() -> str:
    paragraphs = [
        "# Supported ops",
        "`python tools/supported_ops.py` writes this page from the compiler's tables.",
        "Kernels compute in these types:",
        listed(dtype.name for dtype in dtypes.ALL),
        "Any other pure op or type is a fallback: it runs in its own library between kernels. "
        "[`sw.explain`](explain.md) lists those of a call.",
        *numpy_sections(),
        "## `sw.nn`",
        listed(nn.__all__),
        *torch_sections(),
        *primitive_sections(),
    ]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
