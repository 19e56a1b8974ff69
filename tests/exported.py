"""Exports a function to MLIR, and has IREE compile it and run it."""

import os
import re
import warnings

import iree.compiler
import iree.runtime
import numpy as np
from harness import assert_equal, flatten

import stridewise as sw

LONG = bool(os.environ.get("STRIDEWISE_LONG_TESTS"))
CPU = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
GFX942 = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"]
WITH_LIBM = "--iree-llvmcpu-link-embedded=false"  # It takes the system's linker.
KEEP_FLOAT64 = "--iree-input-demote-f64-to-f32=false"


def export(function, *args, **options):
    return sw.compile(function, *args, **options).source("mlir")


def signature(text):
    return re.search(r"func.func @main(.*) \{", text)[1]


def compiled(text, flags):
    """IREE's default of narrowing float64 stays on unless the signature has some."""
    try:
        return iree.compiler.compile_str(
            text, extra_args=[*{*flags, *[KEEP_FLOAT64] * ("f64>" in signature(text))}]
        )
    except iree.compiler.CompilerToolError as error:
        raise AssertionError(f"{str(error)[:3000]}\n{text}") from None


def load(text, *flags):
    """`main`, as a function from arrays to a list of arrays."""
    module = iree.runtime.load_vm_flatbuffer(compiled(text, [*CPU, *flags]), driver="local-sync")
    return lambda *args: [result.to_host().copy() for result in flatten(module.main(*args))]


def physical(array):
    """An array as `main` takes it: unexpanded, with its axes in memory order."""
    spec = sw.TensorSpec(array.shape, array.dtype, [stride // array.itemsize for stride in array.strides])
    return np.asarray(array[tuple(map(slice, spec.unexpanded_shape))]).transpose(spec.physical_order)


def assert_runs(main, function, *args, exact=False, scale=1.0):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        want = [np.array(result, order="C") for result in flatten(function(*args))]
    got = main(*(physical(x) for x in flatten(args) if isinstance(x, np.ndarray)))
    assert_equal(got, want, exact, scale)


def assert_exported(function, *args, exact=False, scale=1.0, gpu=LONG):
    """The module gives NumPy's results on the CPU, and for a `gpu` compiles for gfx942. Returns its text."""
    text = export(function, *args)
    assert_runs(load(text), function, *args, exact=exact, scale=scale)
    assert not gpu or compiled(text, GFX942)
    return text
