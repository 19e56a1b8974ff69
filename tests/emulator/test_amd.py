"""AMD's kernels as hand-written LLVM IR: buffers, waves, poison, and a planted bug for each detector."""

from __future__ import annotations

import struct

import numpy as np
import pytest

from stridewise.emulator import AmdModule, Kind

from .kernels import aligned, planted, raises, region

GPUS = {"gfx942": (64, 0x27000), "gfx1100": (32, 0x31027000)}
_FRAME = """
@shared = external addrspace(3) global [0 x i8], align 16
{declarations}
define amdgpu_kernel void @"kernel"(ptr addrspace(4) byref([3 x i64]) align 8 %words) {attributes} {{
entry:
  %t = call i32 @llvm.amdgcn.workitem.id.x()
  %block = call i32 @llvm.amdgcn.workgroup.id.x()
  %hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
  %width.at = getelementptr i8, ptr addrspace(4) %hidden, i32 12
  %width.short = load i16, ptr addrspace(4) %width.at
  %width = zext i16 %width.short to i32
  %first = mul i32 %block, %width
  %id = add i32 %first, %t
  %x = load ptr addrspace(1), ptr addrspace(4) %words
  %y.at = getelementptr i64, ptr addrspace(4) %words, i32 1
  %y = load ptr addrspace(1), ptr addrspace(4) %y.at
  %size.at = getelementptr i64, ptr addrspace(4) %words, i32 2
  %size = load i64, ptr addrspace(4) %size.at
  %xs = {describe}(ptr addrspace(1) %x, i16 0, i64 %size, {flags})
  %ys = {describe}(ptr addrspace(1) %y, i16 0, i64 %size, {flags})
  %slot = getelementptr i32, ptr addrspace(3) @shared, i32 %t
  %own = getelementptr i32, ptr addrspace(1) %y, i32 %id
{body}
  ret void
}}
"""


def launch(body, x, y, grid=1, block=1, gpu="gfx942", size=None, written=None, declarations="", flags=None):
    """%xs and %ys describe the first `size` bytes of x and y. %own and %slot are the addresses of the
    thread's word of y and of shared memory. Semicolons end lines."""
    text = _FRAME.format(
        body=body.replace(";", "\n"),
        declarations=declarations.replace(";", "\n"),
        describe="call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1",
        flags=f"i32 {flags or GPUS[gpu][1]}",
        attributes='"amdgpu-flat-work-group-size"="1,512"',
    )
    words = struct.pack("3Q", x.ctypes.data, y.ctypes.data, x.nbytes if size is None else size)
    regions = [region(x, "x", writeable=False, written=written), region(y, "y")]
    return AmdModule(text, gpu).launch("kernel", grid, block, 1024, 1, [words], regions)


def run(body, grid=2, block=128, **options):
    """Returns each thread's %r."""
    x, y = aligned(np.arange(grid * block, dtype=np.int32)), aligned(np.zeros(grid * block, np.int32))
    launch(body + "; store i32 %r, ptr addrspace(1) %own", x, y, grid, block, **options)
    return y


# Buffers

SUFFIXES = {"i8": "i8", "i16": "i16", "i32": "i32", "i64": "i64", "<4 x i32>": "v4i32"}


def load(type_, offset, buffer="%xs"):
    operands = f"ptr addrspace(8) {buffer}, i32 {offset}, i32 0, i32 0"
    return f"call {type_} @llvm.amdgcn.raw.ptr.buffer.load.{SUFFIXES[type_]}({operands})"


def store(type_, value, offset):
    operands = f"{type_} {value}, ptr addrspace(8) %ys, i32 {offset}, i32 0, i32 0"
    return f"call void @llvm.amdgcn.raw.ptr.buffer.store.{SUFFIXES[type_]}({operands})"


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    ("type_", "offset", "size", "valid"),
    [
        ("<4 x i32>", 4, 20, 16),
        ("<4 x i32>", 4, 16, 12),
        ("i64", 8, 14, 4),  # Of seven float16 values, the last shares a word with the end.
        ("i32", 12, 15, 0),
        ("i16", 12, 14, 2),
        ("i16", 12, 13, 0),
        ("i8", 12, 13, 1),
        ("i64", -4, 32, 0),
        ("i64", 33, 32, 0),
        ("<4 x i32>", 8, 2**32 + 16, 8),
    ],
)
def test_bounds_are_checked_a_word_at_a_time(type_, offset, size, valid, gpu):
    x, (loaded, stored) = aligned(np.arange(1, 33, dtype=np.uint8)), aligned(np.zeros((2, 32), np.uint8))
    launch(f"%v = {load(type_, offset)}; store {type_} %v, ptr addrspace(1) %y", x, loaded, 1, 1, gpu, size)
    assert loaded.tolist() == [*x[offset:][:valid], *[0] * (32 - valid)]
    launch(
        f"%v = load {type_}, ptr addrspace(1) %x; {store(type_, '%v', offset)}", x, stored, 1, 1, gpu, size
    )
    assert np.roll(stored, -offset).tolist() == [*x[:valid], *[0] * (32 - valid)]


def test_buffer_bugs():
    body = f"%at = shl i32 %id, 2; %r = {load('i32', '%at')}"
    assert (run(body, size=400) == np.arange(256) * (np.arange(256) < 100)).all()
    with raises(Kind.MISALIGNED, "multiple of 4"):
        run(planted(body, "%id, 2", "%id, 1"))
    with raises(Kind.OUT_OF_BOUNDS, "offset 1024 of x"):
        run(planted(body, "%id, 2", "%id, 3"), size=2048)
    with raises(Kind.MALFORMED, "0x31027000 on this GPU"):
        run(body, gpu="gfx1100", flags=0x27000)
    with raises(Kind.MALFORMED, "scalar offset"):
        run(planted(body, "i32 0, i32 0", "i32 4, i32 0"))
    with raises(Kind.GLOBAL_RACE):
        run(f"%r = {load('i32', 0, '%ys')}")


def test_a_masked_load_may_read_what_it_discards():
    body = f"""
        %word = {load("i32", 0)}
        %halves = bitcast i32 %word to <2 x i16>
        %kept = select <2 x i1> <i1 1, i1 0>, <2 x i16> %halves, <2 x i16> splat (i16 0)
        %r = bitcast <2 x i16> %kept to i32
    """
    written = np.arange(1024) < 2
    assert not run(body, written=written).any()
    with raises(Kind.UNDEFINED, "stored value is poison, from line 24"):
        run(planted(body, "i1 0>", "i1 1>"), written=written)
    with raises(Kind.UNWRITTEN, "offset 0 of x"):
        run(planted(body, "%kept to", "%halves to"), written=written)


# Waves and blocks


def barrier(name, scope):
    fence = f'fence syncscope("{scope}")'
    return f"{fence} release; call void @llvm.amdgcn.{name}.barrier(); {fence} acquire"


def exchange(distance, sync):
    return f"""
        %other = xor i32 %t, {distance}
        %theirs = getelementptr i32, ptr addrspace(3) @shared, i32 %other
        store i32 %id, ptr addrspace(3) %slot
        {sync}
        %r = load i32, ptr addrspace(3) %theirs
    """


@pytest.mark.parametrize("gpu", GPUS)
def test_barriers_order_a_wave_or_a_block(gpu):
    wave, in_wave, in_block = GPUS[gpu][0], barrier("wave", "wavefront"), barrier("s", "workgroup")
    for distance, sync in ((wave // 2, in_wave), (wave, in_block)):
        assert (run(exchange(distance, sync), gpu=gpu) == np.arange(256) ^ distance).all()
        for unfenced in (sync.partition(";")[2], sync.rpartition(";")[0]):
            with raises(Kind.RACE):
                run(exchange(distance, unfenced), gpu=gpu)
    for too_weak in (in_wave, barrier("s", "wavefront")):
        with raises(Kind.RACE):
            run(exchange(wave, too_weak), gpu=gpu)


def test_a_wave_reaches_a_block_barrier_as_one():
    body = f"""
        %r = and i32 %t, 64; %low = icmp eq i32 %r, 0; br i1 %low, label %one, label %two
    one:
        {barrier("s", "workgroup")}; br label %join
    two:
        {barrier("s", "workgroup")}; br label %join
    join:
    """
    run(body)
    with raises(Kind.MEMBER_MASK, "never reach"):
        run(planted(body, "%t, 64", "%t, 32"))


# Each thread adds 0 + 1 + ... up to its own number in a function, and then reads a neighbour's total.
DIVERGENT = """
    %total = call i32 @"triangle"(i32 %t)
    %odd = trunc i32 %t to i1
    br i1 %odd, label %negate, label %join
negate:
    %negative = sub i32 0, %total
    br label %join
join:
    %signed = phi i32 [%negative, %negate], [%total, %entry]
    %next = add i32 %t, 1
    %address = shl i32 %next, 2
    %r = call i32 @llvm.amdgcn.ds.bpermute(i32 %address, i32 %signed)
"""
TRIANGLE = """
define internal i32 @"triangle"(i32 %n) nounwind cold {
entry:
    br label %loop
loop:
    %k = phi i32 [0, %entry], [%k.next, %body]
    %sum = phi i32 [0, %entry], [%sum.next, %body]
    %before = phi i32 [0, %entry], [%sum, %body]
    %more = icmp sle i32 %k, %n
    br i1 %more, label %body, label %done
body:
    %k.next = add i32 %k, 1
    %sum.next = add i32 %sum, %k
    br label %loop
done:
    %again = add i32 %before, %n
    ret i32 %again
}
"""


@pytest.mark.parametrize("gpu", GPUS)
def test_lanes_diverge_call_and_meet_again(gpu):
    wave, t = GPUS[gpu][0], np.arange(256) % 128
    source = t // wave * wave + (t + 1) % wave
    expected = source * (source + 1) // 2 * (-1) ** source
    assert (run(DIVERGENT, gpu=gpu, declarations=TRIANGLE) == expected).all()
    early = "%early = call i32 @llvm.amdgcn.ds.bpermute(i32 0, i32 %t); %negative ="
    with raises(Kind.MEMBER_MASK, "source lane, 0"):
        run(planted(DIVERGENT, "%negative =", early), gpu=gpu, declarations=TRIANGLE)


def test_masked_accesses_touch_only_live_lanes():
    table = "@table = private addrspace(1) constant [2 x i32] [i32 5, i32 -7], align 64"
    body = """
        %at = getelementptr i32, ptr addrspace(1) @table, <4 x i32> <i32 1, i32 9, i32 0, i32 poison>
        %live = and <4 x i1> <i1 1, i1 0, i1 1, i1 0>, splat (i1 1)
        %v = call <4 x i32> @llvm.masked.gather.v4i32.v4p1(<4 x ptr addrspace(1)> align 4 %at, MASK, POISON)
        call void @llvm.masked.store.v4i32.p1(<4 x i32> %v, ptr addrspace(1) align 4 %y, MASK)
    """.replace("POISON", "<4 x i32> poison")
    body, y = body.replace("MASK", "<4 x i1> %live"), aligned(np.ones(3, np.int32))
    launch(body, y[:0], y, declarations=table)
    assert y.tolist() == [-7, 1, 5]
    for correct, wrong, kind, detail in [
        ("<i1 1, i1 0,", "<i1 1, i1 1,", Kind.OUT_OF_BOUNDS, "offset 36 of @table"),
        ("i1 0>,", "i1 1>,", Kind.UNDEFINED, "the address"),
        ("%y, <4 x i1> %live", "%y, <4 x i1> splat (i1 1)", Kind.UNDEFINED, "the stored value"),
    ]:
        with raises(kind, detail):
            launch(planted(body, correct, wrong), y[:0], y, declarations=table)


# Undefined values

POISONS = [  # In threads from 32 on.
    "%p = shl i32 1, %t",
    "%f = uitofp i32 %t to float; %g = fmul float %f, 4.0;%b = fptosi float %g to i8; %p = sext i8 %b to i32",
    "%low = icmp ult i32 %t, 32; %n = zext i1 %low to i32; %p = call i32 @llvm.cttz.i32(i32 %n, i1 true)",
    "%low = icmp ult i32 %t, 32; %v = insertelement <2 x i32> poison, i32 %t, i32 0;"
    "%w = shufflevector <2 x i32> %v, <2 x i32> %v, <2 x i32> <i32 2, i32 undef>;"
    "%a = extractelement <2 x i32> %w, i32 0; %b = extractelement <2 x i32> %w, i32 1;"
    "%p = select i1 %low, i32 %a, i32 %b",
]


@pytest.mark.parametrize("poison", POISONS, ids=range(len(POISONS)))
def test_poison_may_be_discarded_but_not_used(poison):
    run(f"{poison}; %good = icmp ult i32 %t, 32; %r = select i1 %good, i32 %p, i32 0")
    run(f"{poison}; %r = freeze i32 %p")
    with raises(Kind.UNDEFINED, "(?s)stored value is poison.*thread 32 of block 0"):
        run(f"{poison}; %r = and i32 %p, 0")


@pytest.mark.parametrize(
    ("body", "kind", "detail"),
    [
        ("br i1 poison, label %next, label %next; next:", Kind.UNDEFINED, "condition"),
        ("br label %next; next:; %r = phi i32 [undef, %entry]", Kind.UNDEFINED, "stored value"),
        ('%r = call i32 @"triangle"(i32 poison)', Kind.UNDEFINED, "(?s)condition.*of triangle"),
        ("%r = udiv i32 1, %t", Kind.UNDEFINED, "division by zero"),
        ("%r = srem i32 -2147483648, -1", Kind.UNDEFINED, "overflows"),
        ("%r = load i32, ptr addrspace(3) %slot", Kind.UNWRITTEN, "shared offset 0"),
        ("%r = load i32, ptr addrspace(3) null", Kind.OUT_OF_BOUNDS, "shared"),
        ("%r = load i32, ptr addrspace(1) %own, align 8", Kind.MISALIGNED, "multiple of 8"),
        ("store i32 0, ptr addrspace(1) %x", Kind.READ_ONLY, "of x"),
        ("unreachable; next:", Kind.TRAP, "reached"),
        ("%r = add nsw i32 %t, 1", Kind.UNKNOWN_OPCODE, "add"),
        ("%r = call i32 @llvm.amdgcn.workitem.id.y()", Kind.UNKNOWN_OPCODE, "workitem.id.y"),
        ("%r = add i32 %size, 1", Kind.MALFORMED, "another type"),
        ("%r = add i32 %nothing, 1", Kind.MALFORMED, "not defined"),
        ('%r = call i32 @"triangle"(i64 0)', Kind.MALFORMED, "no function"),
    ],
)
def test_faults(body, kind, detail):
    with raises(kind, detail):
        run(body if "%r =" in body else body + "; %r = add i32 0, 0", declarations=TRIANGLE)


def test_a_launch_keeps_to_the_kernels_limits():
    with raises(Kind.LAUNCH, "1 to 512 threads"):
        run("%r = add i32 0, 0", block=576)


def test_wide_products():
    body = """
        %a = sext i32 %id to i128; %b = mul i128 %a, -6148914691236517206
        %c = ashr i128 %b, 64; %r = trunc i128 %c to i32
    """
    assert run(body).tolist() == [k * -6148914691236517206 >> 64 for k in range(256)]
