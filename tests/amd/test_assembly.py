"""What LLVM makes of AMD's kernels, which the emulator does not see: it runs the IR that goes in."""

import functools
import itertools
import os
import re

import numpy as np
import pytest
from amd.handmade import TARGETS, begin, buffer, tail_load
from amd.hip_library import MACHINES, machine_of
from backend.workloads import WORKLOADS

import stridewise as sw
from stridewise import targets
from stridewise.codegen import lld, machine
from stridewise.codegen.emitter import emit
from stridewise.ir.dtypes import ALL, BOOL, F16, F32, I32, I64, U8
from stridewise.ir.ops import OPS
from stridewise.lower.math import apply, cast

LONG = bool(os.environ.get("STRIDEWISE_LONG_TESTS"))
WIDE_LOAD = r"buffer_load_(?:dwordx4|b128)"

pytestmark = pytest.mark.parametrize("target", TARGETS)


def assembly(function, target, *dtypes, shape=(1001,)):
    return sw.compile(function, *(sw.TensorSpec(shape, d) for d in dtypes), target=target).source("asm")


def opcodes(text, pattern=r"\w+"):
    return re.findall(rf"^\t({pattern})(?:_e32|_e64|_sdwa)?\s", text, re.MULTILINE)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_schedule_reads_through_descriptors(name, target):
    program = sw.compile(WORKLOADS[name], sw.TensorSpec((512, 1022), "float32"), target=target, strict=True)
    text = program.source("asm")
    assert {way for kernel in program.kernels for way in kernel.loads.values()} == {"buffer"}
    assert opcodes(text, r"buffer_load\w+") and not opcodes(text, r"(?:global|flat|scratch)_load\w+")
    assert set(re.findall(r"\.wavefront_size: +(\d+)", text)) == {str(targets.lookup(target).gpu.warp)}


def test_a_code_object_is_a_shared_library_for_its_gpu(target, rocm):
    text = sw.compile(np.sin, sw.TensorSpec((100,), "float32"), target=target).source(
        "llvm"
    )  # It has a table.
    code = lld.link(machine.object_code(text, targets.lookup(target)))
    assert machine_of(code) == MACHINES[target]
    assert b".kd\0" in code and b"hidden_group_size_x" in code and b"hostcall" not in code


def test_a_call_asks_for_no_stack(target):
    text = assembly(np.sin, target, "float64")
    assert opcodes(text, r"s_swappc\w+") and ".uses_dynamic_stack: false" in text


def test_a_ragged_float32_tail_loads_without_a_branch(target):
    text = machine.assembly(tail_load(target, F32), targets.lookup(target))
    assert len(opcodes(text, WIDE_LOAD)) == len(opcodes(text, r"buffer_load\w+")) == 1
    assert not opcodes(text, r"s_c?branch\w*") and "exec" not in text


def test_a_compiled_float32_tail_is_one_load_in_straight_code(target):
    text = assembly(lambda x: x + 1, target, "float32")
    assert len(opcodes(text, WIDE_LOAD)) == len(opcodes(text, r"buffer_load\w+")) == 2  # The loop's, and its.
    tail = text[text.rindex("s_cbranch") : text.index("s_endpgm")]
    assert opcodes(tail, WIDE_LOAD) and len(opcodes(tail, r"buffer_store\w+")) == 4


def test_a_straddling_float16_tail_has_a_load_for_each_element(target):
    text = machine.assembly(tail_load(target, F16), targets.lookup(target))
    arms = [opcodes(block, r"buffer_load\w+") for block in re.split(r"s_cbranch\w+|\.LBB\w+:", text)]
    wide, single = sorted(filter(None, arms), key=len)
    assert wide in (["buffer_load_dwordx2"], ["buffer_load_b64"])
    assert len(single) == 4 and all(re.search("ushort|[ub]16", opcode) for opcode in single)


def test_only_a_huge_array_pays_for_descriptors_that_differ_between_threads(target):
    for length, is_huge in ((2**30 - 4, False), (2**30, True)):
        text = assembly(np.negative, target, "float32", shape=(length,))
        assert bool(opcodes(text, "v_readfirstlane_b32")) == is_huge


def test_user_arithmetic_keeps_subnormals_and_is_rounded_at_each_step(target):
    text = assembly(lambda a, b: a * b + a, target, "float32", "float32")
    assert not re.search(r"\tv_\w*(fma|ma[cd])\w*_f\d\d", text)
    assert re.findall(r"denorm_mode_\w+ (\d)", text) == ["3", "3"]
    assert re.findall(r"round_mode_\w+ (\d)", text) == ["0", "0"]
    assert opcodes(assembly(np.divide, target, "float32", "float32"), "v_div_fixup_f32")
    # The bare instruction is within 1 ULP. The exact routine goes on to test the residues of its neighbours.
    assert opcodes(assembly(np.sqrt, target, "float32"), "v_fma_f32")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_product_rounded_to_float16_keeps_the_sign_of_zero(target, dtype):
    assert "mix" not in assembly(lambda a, b: (a * b).astype(np.float16), target, dtype, dtype)


@pytest.mark.parametrize(
    "divide",
    [lambda a, b: (a >> 40) // 3122, lambda a, b: (a[0].astype("u4") >> 8) // (b[0].astype("u4") >> 8)],
)
def test_narrow_integers_are_not_divided_as_floats(target, divide):
    assert not opcodes(assembly(divide, target, "uint64", "uint64"), "v_trunc_f32")


def routines():
    """Each op and cast, with the types of its operands."""
    for op in OPS.values():
        for dtype in (dtype for dtype in ALL if dtype.kind in op.kinds):
            dtypes = {"select": (BOOL, dtype, dtype), "ldexp": (dtype, I32)}.get(op.name, (dtype,) * op.arity)
            yield functools.partial(apply, op.name), dtypes
    yield from ((functools.partial(cast, dtype=new), (old,)) for old in ALL for new in ALL)


def test_every_routine_compiles_with_no_library_and_no_stack(target, rocm):
    """An instruction that LLVM can't select would end the process. The short run takes one case in seven."""
    functions, sample = [], slice(None) if LONG else slice(TARGETS.index(target), None, 7)
    for number, (routine, dtypes) in enumerate([*routines()][sample]):
        builder, words = begin(target, 8)
        varying = builder.emit("special", (), I64, 1, "thread") * 16
        for lanes, offset in itertools.product(
            (1, 2), (0, varying)
        ):  # What all threads share has other code.
            operands = [
                builder.load(U8 if d is BOOL else d, words[2 * k], offset, lanes, memory=buffer(k)).cast(d)
                for k, d in enumerate(dtypes)
            ]
            result = routine(*operands)
            builder.store(
                result.cast(U8) if result.dtype is BOOL else result, words[6], offset, None, buffer(3)
            )
        builder.function.name += str(number)
        functions.append(builder.function)
    code = lld.link(machine.object_code(emit(functions, builder.target), builder.target))
    assert code.count(b".private_segment_fixed_size\0") == len(functions)  # In MessagePack, with its value.
