"""The code for each instruction set."""

import re

import numpy as np
import pytest
from backend.workloads import WORKLOADS
from harness import assert_same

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


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_vectors_of_long_integers_are_divided_by_any_constant(dtype):
    def divide(x):
        return [np.divmod(x, divisor) for divisor in (1, 3, 1000, 2**31 + 1, 2**62 + 1, 2**63 - 1)]

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.random.default_rng(0).integers(low, high, 500, dtype, endpoint=True)
    x[:4] = low, high, 0, 2**62
    assert_same(divide, x, exact=True)
