"""wgmma in each of the manual's layouts, and a pipeline of producer and consumer warps, broken in turn."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import pytest

from stridewise.emulator import Kind

from .kernels import LOAD, aligned, encode, kernel, launch, planted, raises, registers, run

FENCE, COMMIT, WAIT = (f"wgmma.{name}.sync.aligned" for name in ("fence", "commit_group", "wait_group"))
OPERAND = 16384  # Bytes of shared memory for each.


def canonical(rows, span, k_major):
    """Each element's offset in bytes, and the descriptor's fields, from the manual's table of layouts."""
    t, w, repeats = 8, span // 16, -(-rows // (span // 2))
    lbo, sbo = (128, 1024) if k_major or span == 16 else (16 * span, 8 * span)
    sbo //= 4 if span == 16 else 1
    if k_major:
        shape, strides = ((8, rows // 8), (t, 2)), ((w * t, sbo // 2), (1, t if w > 1 else lbo // 2))
    elif span == 16:
        shape, strides = ((t, 1, repeats), (8, 2)), ((1, t, sbo // 2), (t, lbo // 2))
    else:
        shape, strides = ((t, w, repeats), (8, 2)), ((1, t, lbo // 2), (w * t, sbo // 2))
    mn, k = (
        np.dot(steps, np.unravel_index(np.arange(count), sizes, order="F"))
        for sizes, steps, count in zip(shape, strides, (rows, 16), strict=True)
    )
    offsets = 2 * (mn[:, None] + k)
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    return offsets ^ (offsets >> 3 & (w - 1) << 4), lbo >> 4 << 16 | sbo >> 4 << 32 | mode << 62


def multiply(n=16, span=128, k_major=(True, True), type_="f16", held=False, bug=None):
    """Computes a @ b, and then adds -a @ b twice."""
    dtype, rng = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}[type_], np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (64, 16)), rng.integers(-9, 9, (n, 16))
    (warp, lane), i = np.divmod(np.arange(128)[:, None], 32), np.arange(max(n // 2, 8))
    fragment = 16 * warp + lane // 4 + i // 2 % 2 * 8, i // 4 * 8 + lane % 4 * 2 + i % 2
    x, fields = aligned(np.full((3, OPERAND // 2), np.nan, dtype)), []
    for image, matrix, major in zip(x, (a, b), k_major, strict=False):
        offsets, field = canonical(len(matrix), span, major)
        image[offsets // 2] = matrix
        fields.append(field)
    x[2, :1024] = a[fragment[0][:, :8], fragment[1][:, :8]].reshape(-1)
    left, transposes = (registers("r", 4), k_major[1:]) if held else ("%d2", k_major)
    first, more = (
        f"""wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{type_}.{type_} {registers("c", n // 2)},
        {left}, %d3, {scales}, {", ".join(str(int(not major)) for major in transposes)};"""
        for scales in ("%p1, 1, 1", "1, -1, 1")
    )
    copies = "".join(
        f"cp.async.cg.shared.global [%r9+{at}], [%d0+{at}], 16;" for at in range(0, 2 * OPERAND, 2048)
    )
    body = f"""
        .reg .b32 %c<128>;
        mad.wide.u32 %d0, %t, 12, %x;  mad.lo.u32 %r9, %t, 16, %pool;
        {copies}
        cp.async.wait_all; fence.proxy.async; bar.sync 0;
        ld.global.v4.b32 {registers("r", 4)}, [%d0+{2 * OPERAND}];
        cvt.u64.u32 %d1, %pool;  shr.u64 %d1, %d1, 4;
        add.u64 %d2, %d1, {fields[0]};  add.u64 %d3, %d1, {fields[1] + OPERAND // 16};
        setp.ne.u32 %p1, %t, %t;  mov.b32 %c0, 0x7fffffff;
        {FENCE}; {first} /* between */ {more} {more} {COMMIT}; /* committed */ {WAIT} 0;
        mad.wide.u32 %d1, %t, {2 * n - 4}, %y;
        {"".join(f"st.global.b32 [%d1+{4 * k}], %c{k};" for k in range(n // 2))}
    """
    y = aligned(np.zeros((128, n // 2), np.float32))
    launch(kernel(planted(body, *bug) if bug else body), x, y, 1, 128, 2 * OPERAND + 16)
    assert (y == (-a @ b.T)[fragment[0][:, : n // 2], fragment[1][:, : n // 2]]).all()


@pytest.mark.parametrize("k_major", [(True, False), (False, True)])
@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_canonical_layouts(span, k_major):
    multiply(128, span, k_major)


@pytest.mark.parametrize(("n", "held"), [(8, True), (24, False), (256, True)])
def test_widths_and_fragments_of_a(n, held):
    multiply(n, 64, (True, False), "bf16", held)


def test_copies_that_an_mbarrier_finishes_need_the_readers_fence():
    barrier = f"[%pool+{2 * OPERAND}]"
    tracked = f"""@%p0 mbarrier.init.shared.b64 {barrier}, 128; bar.sync 0;
        cp.async.mbarrier.arrive.noinc.shared.b64 {barrier};
        mbarrier.try_wait.parity.shared.b64 %p2, {barrier}, 0;"""
    multiply(bug=("cp.async.wait_all;", tracked))
    with raises(Kind.MISSING_FENCE, "cp.async wrote"):
        multiply(bug=("cp.async.wait_all; fence.proxy.async;", tracked))


def test_a_move_only_renames_a_register_in_flight():
    multiply(bug=("/* between */", "mov.b32 %r8, %c1; mov.b32 %r7, %r8; mov.b32 %c1, %r7;"))


NARROWER = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {registers('c', 4)}, %d2, %d3, 1, 1, 1, 0, 0;"
SET_A = "add.u64 %d2, %d1,"


@pytest.mark.parametrize(
    ("correct", "wrong", "kind", "detail"),
    [
        (f"{FENCE};", "", Kind.MISSING_FENCE, "first multiply"),
        (f"{FENCE};", f"{FENCE}; mov.b32 %c7, 0;", Kind.MISSING_FENCE, "other uses"),
        (f"{FENCE};", f"{FENCE}; mov.b32 %r3, 0;", Kind.MISSING_FENCE, "other uses"),
        ("/* between */", f"{COMMIT}; {WAIT} 0; neg.f32 %r8, %c1;", Kind.MISSING_FENCE, "other uses"),
        ("/* between */", NARROWER, Kind.MISSING_WAIT, "in flight"),
        ("/* committed */", "@%p0 neg.f32 %r8, %c3;", Kind.MISSING_WAIT, "in flight"),
        ("/* committed */", "mov.b32 %r8, %c3; neg.f32 %r8, %r8;", Kind.MISSING_WAIT, "(?s)in flight.*neg"),
        ("/* committed */", "mov.b32 %c3, %r9;", Kind.MISSING_WAIT, "in flight"),
        ("/* committed */", "mov.b32 %r2, 0;", Kind.MISSING_WAIT, "in flight"),
        ("/* committed */", f"st.shared.b8 [%pool+{OPERAND}], 0;", Kind.MISSING_WAIT, "still be reading"),
        ("/* committed */", "ret;", Kind.MISSING_WAIT, "exits while a multiply"),
        (f"{WAIT} 0;", f"{WAIT} 0; @%p0 st.shared.b8 [%pool+{OPERAND}], 0;", Kind.RACE, "after the read"),
        (f"{WAIT} 0;", f"{WAIT} 1;", Kind.MISSING_WAIT, "in flight"),
        (f"{COMMIT};", "", Kind.MISSING_WAIT, "in flight"),
        ("cp.async.wait_all;", "", Kind.MISSING_WAIT, "multiply of .* without waiting"),
        ("fence.proxy.async;", "", Kind.MISSING_FENCE, "starts the multiply"),
        ("bar.sync 0;", "", Kind.RACE, "multiply of"),
        (f"{FENCE};", f"setp.lt.u32 %p2, %t, 96; @%p2 {FENCE};", Kind.MEMBER_MASK, "only 96"),
        (SET_A, "add.u64 %d1, %d1, -8;" + SET_A, Kind.MISALIGNED, "multiples of 1024"),
        (SET_A, "add.u64 %d1, %d1, 1024;" + SET_A, Kind.OUT_OF_BOUNDS, "shared"),
        (SET_A, "add.u64 %d1, %d1, 16384;" + SET_A, Kind.MATRIX_DESCRIPTOR, "reserved bits"),
        (SET_A, "@%p0 add.u64 %d1, %d1, 2;" + SET_A, Kind.MATRIX_DESCRIPTOR, "different"),
        ("%p1, 1, 1", "%p1, 2, 1", Kind.MALFORMED, "expected 1 or -1"),
    ],
)
def test_multiply_bugs(correct, wrong, kind, detail):
    with raises(kind, detail):
        multiply(held=True, bug=(correct, wrong))


def pipeline(size):
    """Square matrices, one after the other in x. One elected thread feeds two stages by TMA, and each of two
    warpgroups takes 64 x 64 of the result, which leaves through stmatrix and a swizzled store."""
    steps, stage, results, full, empty = size // 64, 3 * 8192, 6 * 8192, 8 * 8192, 8 * 8192 + 16
    multiplies = "".join(
        f"""add.u64 %d4, %d2, {2 * k};  add.u64 %d5, %d3, {128 * k};  setp.ne.or.u32 %p2, %k, -{k}, %p7;
        wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {registers("c", 32)}, %d4, %d5, %p2, 1, 1, 0, 1;"""
        for k in range(4)
    )
    stores = "".join(
        "".join(f"cvt.rn.f16x2.f32 %r{j}, %c{8 * i + 2 * j + 1}, %c{8 * i + 2 * j};" for j in range(4))
        + f"xor.b32 %r4, %r5, {32 * i};\nstmatrix.sync.aligned.m8n8.x4.shared.b16 [%r4], {registers('r', 4)};"
        for i in range(4)
    )
    locate = f"""and.b32 %r0, %k, 1;  bfe.u32 %r1, %k, 1, 1;
        mad.lo.u32 %r2, %r0, 8, %pool;  mad.lo.u32 %r3, %r0, {stage}, %pool;"""
    return f"""
        .reg .f32 %c<32>;  .reg .b32 %m, %n, %k, %team;
        div.u32 %m, %block, {steps};  shl.b32 %m, %m, 7;  rem.u32 %n, %block, {steps};  shl.b32 %n, %n, 6;
        @%p0 prefetch.tensormap [%maps];
        @%p0 mbarrier.init.shared.b64 [%pool+{full}], 1;  @%p0 mbarrier.init.shared.b64 [%pool+{full + 8}], 1;
        @%p0 mbarrier.init.shared.b64 [%pool+{empty}], 8;
        @%p0 mbarrier.init.shared.b64 [%pool+{empty + 8}], 8;
        fence.proxy.async; bar.sync 0;
        shr.u32 %team, %t, 7;  mov.u32 %k, 0;  setp.ne.u32 %p7, %t, %t;  elect.sync _|%p6, -1;
        setp.lt.u32 %p1, %team, 2;
        @%p1 bra consumer;
        setmaxnreg.dec.sync.aligned.u32 40;
        setp.lt.and.u32 %p1, %t, 288, %p6;
        @!%p1 ret;
    produce:
        {locate}  xor.b32 %r1, %r1, 1;
        mbarrier.try_wait.parity.shared.b64 %p1, [%r2+{empty}], %r1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%r2+{full}], {stage};
        shl.b32 %r4, %k, 6;  add.u32 %r5, %m, 64;  add.u32 %r6, %r4, {size};
        cp.async.bulk.tensor.2d.{LOAD} [%r3], [%maps, {{%r4, %m}}], [%r2+{full}];
        cp.async.bulk.tensor.2d.{LOAD} [%r3+8192], [%maps, {{%r4, %r5}}], [%r2+{full}];
        cp.async.bulk.tensor.2d.{LOAD} [%r3+16384], [%maps, {{%n, %r6}}], [%r2+{full}];
        add.u32 %k, %k, 1;  setp.lt.u32 %p1, %k, {steps};  @%p1 bra produce;
        ret;
    consumer:
        setmaxnreg.inc.sync.aligned.u32 232;
    consume:
        {locate}
        mbarrier.try_wait.parity.shared.b64 %p1, [%r2+{full}], %r1;
        cvt.u64.u32 %d2, %r3;  shr.u64 %d2, %d2, 4;  or.b64 %d2, %d2, {1 << 62 | 64 << 32};
        add.u64 %d3, %d2, 1024;  mad.wide.u32 %d2, %team, 512, %d2;
        {FENCE}; {multiplies} {COMMIT}; {WAIT} 1;
        xor.b32 %r2, %r2, 8;  setp.ne.and.u32 %p1, %k, 0, %p6;
        @%p1 mbarrier.arrive.shared.b64 _, [%r2+{empty}];
        add.u32 %k, %k, 1;  setp.lt.u32 %p1, %k, {steps};  @%p1 bra consume;
        {WAIT} 0;
        shr.u32 %r0, %t, 5;  and.b32 %r1, %t, 15;  mad.lo.u32 %r0, %r0, 16, %r1;
        bfe.u32 %r1, %t, 4, 1;  and.b32 %r2, %t, 7;  xor.b32 %r1, %r1, %r2;
        mad.lo.u32 %r5, %r0, 128, %pool;  mad.lo.u32 %r5, %r1, 16, %r5;  add.u32 %r5, %r5, {results};
        {stores}
        add.u32 %r0, %team, 1;
        fence.proxy.async.shared::cta; bar.sync %r0, 128;
        and.b32 %r0, %t, 127;  setp.ne.u32 %p1, %r0, 0;  @%p1 ret;
        add.u64 %d0, %maps, 128;  mad.lo.u32 %m, %team, 64, %m;  mad.lo.u32 %r0, %team, 8192, %pool;
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%d0, {{%n, %m}}], [%r0+{results}];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
    """


def run_pipeline(body, size=256):
    x = aligned(np.random.default_rng(0).integers(-2, 3, (2 * size, size)).astype(np.float16))
    y = aligned(np.zeros((size, size), np.float16))
    maps = b"".join(encode(each.view(np.uint16), (64, 64), 128) for each in (x, y))
    statistics = launch(kernel(body, "", ".maxnreg 168"), x, y, size**2 // 8192, 384, 65568, maps=maps)
    assert (y == np.matmul(*np.split(x.astype(np.float32), 2))).all()
    return statistics


def test_a_pipeline_of_producers_and_consumers():
    assert run_pipeline(pipeline(256)).conflicts_in("stmatrix") == [0] * 4


@pytest.mark.parametrize(
    ("correct", "wrong", "kind", "detail"),
    [
        (f"{WAIT} 1;", f"{WAIT} 2;", Kind.MISSING_WAIT, "still be reading"),
        (f"{WAIT} 0;", "", Kind.MISSING_WAIT, "in flight"),
        ("xor.b32 %r2, %r2, 8;", "", Kind.DEADLOCK, "lacks"),
        ("65552], 8;", "65552], 4;", Kind.BARRIER, "more arrivals"),
        ("65552], 8;", "65552], 9;", Kind.DEADLOCK, "lacks 1"),
        ("mbarrier.try_wait.parity.shared.b64 %p1, [%r2+65536], %r1;", "", Kind.MISSING_WAIT, "multiply of"),
        ("fence.proxy.async.shared::cta;", "", Kind.MISSING_FENCE, "starts the copy"),
        ("bar.sync %r0, 128;", "bar.warp.sync -1;", Kind.RACE, "copy of"),
        ("bar.sync %r0, 128;", "bar.sync %r0, 100;", Kind.BARRIER, "whole number of warps"),
        ("u32 40;", "u32 48;", Kind.REGISTER_COUNT, "168 registers a thread, never frees enough for 232"),
        ("u32 40;", "u32 176;", Kind.REGISTER_COUNT, "fewer"),
        ("u32 232;", "u32 160;", Kind.REGISTER_COUNT, "more"),
        ("u32 232;", "u32 230;", Kind.MALFORMED, "multiple of 8"),
    ],
)
def test_pipeline_bugs(correct, wrong, kind, detail):
    with raises(kind, detail):
        run_pipeline(planted(pipeline(256), correct, wrong))


def test_trading_registers_needs_a_count_at_launch():
    with raises(Kind.MALFORMED, "maxnreg"):
        run("setmaxnreg.dec.sync.aligned.u32 40;", block=128)
