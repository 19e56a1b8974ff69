"""NVIDIA's own assembler accepts the kernels, with no spills and with the wide loads intact."""

import itertools
import random
import re
import subprocess
from importlib import metadata

import numpy as np
import pytest
from backend.workloads import WORKLOADS
from programs import NAMESPACE, random_program
from stress.children import LONG

import stridewise as sw
from stridewise import targets
from stridewise.codegen.emitter import emit
from stridewise.ir.kernel import Builder

PTXAS = next(file.locate() for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
CONTIGUOUS = {"softmax", "layer_norm", "cross_entropy", "layer_norm_backward", "rope", "pointwise", "whole"}


def run_ptxas(ptx, target, folder):
    """What it says of the kernels."""
    (folder / "kernel.ptx").write_text(ptx)
    command = [PTXAS, "-v", "-arch", target, "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def assemble(ptx, target, folder):
    said = run_ptxas(ptx, target, folder)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", said)) == {"0"}
    assert "(C75" not in said  # It has serialised a warpgroup's products, or ignored its registers.
    assert "bytes smem" not in said  # Static shared memory would take from what a launch may ask for.
    if "setmaxnreg" in ptx:  # With fewer, warpgroups would wait for ever for the registers that they ask for.
        assert "Used 168 registers" in said


@pytest.mark.parametrize("seed", range(400 if LONG else 8))
def test_random_programs_assemble(seed, tmp_path):
    """The emulator may take PTX that the driver would not."""
    rng, target = random.Random(seed), ("sm_80", "sm_90a", "sm_100", "sm_120")[seed % 4]
    program = random_program(rng, rng.randint(3, 10))
    function, tma = program.function(NAMESPACE | {"nn": sw.nn}), "auto" if target == "sm_80" else "always"
    compiled = sw.compile(function, *program.args, target=target, tma=tma, strict=True)
    said = run_ptxas(compiled.source("asm"), target, tmp_path)
    assert said.count("Compiling entry") == len(compiled.kernels)


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize(("target", "tma"), [("sm_80", "never"), ("sm_90a", "always")])
def test_every_schedule_assembles(name, target, tma, tmp_path):
    ptx = sw.compile(WORKLOADS[name], sw.TensorSpec((512, 1024), "float32"), target=target, tma=tma).source(
        "asm"
    )
    assemble(ptx, target, tmp_path)
    if name in CONTIGUOUS:
        assert re.search(r"ld\.global(\.nc)?\.(v4\.[bf]32|v2\.b64)|cp\.async\.bulk", ptx)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100", "sm_120"])
@pytest.mark.parametrize(
    ("columns", "tma", "instruction"), [(1024, "always", "cp.async.bulk"), (1 << 17, "never", "mapa")]
)
def test_later_architectures_take_tma_and_clusters(target, columns, tma, instruction, tmp_path):
    spec = sw.TensorSpec((64, columns), "float32")
    ptx = sw.compile(WORKLOADS["softmax"], spec, target=target, tma=tma).source("asm")
    assert instruction in ptx
    assemble(ptx, target, tmp_path)


def test_user_arithmetic_is_rounded_at_each_step():
    spec = sw.TensorSpec((100,), "float32")
    ptx = sw.compile(lambda a, b: (a * b + a) / b, spec, spec, target="sm_90a").source("asm")
    assert set(re.findall(r"\b(\w+(?:\.\w+)*)\.f32\b", ptx)) == {"mul.rn", "add.rn", "div.rn"}


@pytest.mark.parametrize(
    ("target", "op"),
    [
        ("sm_80", "bulk_commit"),
        ("sm_80", "sync_cluster"),
        ("sm_80", "store_matrices"),
        ("sm_100", "tiles_commit"),
        ("gfx942", "copy_commit"),
        ("sm_90a", "pause"),
        ("avx2", "sync_block"),
    ],
)
def test_an_instruction_that_the_target_lacks_is_refused_before_llvm(target, op):
    builder = Builder("kernel", (), targets.lookup(target))
    builder.effect(op)
    with pytest.raises(sw.StridewiseError, match=op):
        emit([builder.function], targets.lookup(target))


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "sm_120"])
def test_byte_swapped_operands_assemble(target, tmp_path):
    args = [np.ones(1024, dtype) for dtype in (">f4", ">i2", ">f8")]
    assemble(sw.compile(lambda a, b, c: a + b + c, *args, target=target).source("asm"), target, tmp_path)


def linear(x, w, bias, residual):
    return (sw.nn.gelu(x @ w.T + bias) + residual).astype(x.dtype)


PRODUCTS = {  # A function, and the shapes of its arguments.
    "square": (lambda a, b: (a @ b).astype(a.dtype), (4096, 4096), (4096, 4096)),
    "linear": (linear, (8192, 1024), (4096, 1024), (4096,), (8192, 4096)),
    "odd": (linear, (1023, 4095), (4095, 4095), (4095,), (1023, 4095)),
    "gated": (lambda x, a, b: sw.nn.silu(x @ a.T) * (x @ b.T), (4096, 4096), (11008, 4096), (11008, 4096)),
    "skinny": (lambda x, w: x @ w.T, (16, 4096), (4096, 4096)),
}


@pytest.mark.parametrize(
    ("target", "name"),
    [*itertools.product(["sm_80", "sm_90a"], PRODUCTS), ("sm_100", "square"), ("sm_120", "linear")],
)
def test_products_assemble(target, name, tmp_path):
    function, *shapes = PRODUCTS[name]
    ptx = sw.compile(function, *(sw.TensorSpec(s, "bfloat16") for s in shapes), target=target).source("asm")
    assemble(ptx, target, tmp_path)
    expected = ["wgmma.mma_async", "setmaxnreg"] if target == "sm_90a" else ["ldmatrix", "mma.sync"]
    if name in ("square", "linear"):
        expected += ["cp.async.bulk.tensor", "stmatrix"] if target == "sm_90a" else ["cp.async.cg"]
        expected += ["cvt.rn.bf16x2.f32"]
    assert [instruction for instruction in expected if instruction not in ptx] == []
