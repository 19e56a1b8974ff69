"""The code for each instruction set."""

import re

import pytest
from backend.workloads import WORKLOADS

import stridewise as sw

REGISTERS = {"avx2": r"%ymm\d", "avx512": r"%zmm\d", "neon": r"\bv\d+\.(4s|2d|16b)|\bq\d+"}


@pytest.mark.parametrize("target", REGISTERS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_kernels_are_vectorised_and_call_no_library(name, target):
    program = sw.compile(WORKLOADS[name], sw.TensorSpec((100, 200), "float32"), target=target, strict=True)
    assembly = program.source("asm")
    assert re.search(REGISTERS[target], assembly)
    assert not re.search(r"^\s+(callq?|bl)\s", assembly, re.MULTILINE)
    assert target == "avx512" or "%zmm" not in assembly


def test_user_arithmetic_is_never_contracted():
    spec = sw.TensorSpec((100,), "float32")
    for target in REGISTERS:
        assert not re.search(
            "fmadd|fmla", sw.compile(lambda a, b: a * b + a, spec, spec, target=target).source("asm")
        )
