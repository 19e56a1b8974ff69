"""ldmatrix, stmatrix, mma.sync and cp.async, alone and in a pipelined product."""

from __future__ import annotations

import itertools

import ml_dtypes
import numpy as np
import pytest

from stridewise.emulator import Kind

from .kernels import aligned, kernel, launch, planted, raises, registers, run

# The input's 512 bytes, as 32 rows of 16, go to shared memory. %r9 addresses the lane's row there, and
# %d1 its row of the output.
ROWS = """
    mad.wide.u32 %d0, %t, 12, %x;  mad.wide.u32 %d1, %t, 12, %y;
    mad.lo.u32 %r9, %t, 16, %pool;
    ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0];
"""
LOAD_TILES = """
    st.shared.v4.b32 [%r9], {%r0, %r1, %r2, %r3};
    bar.warp.sync -1;
    xor.b32 %r9, %r9, 48;
    ldmatrix.sync.aligned.m8n8.FORM.shared.b16 TILES, [%r9];
    st.global.v4.b32 [%d1], {%r0, %r1, %r2, %r3};
"""
STORE_TILES = """
    st.shared.v4.b32 [%r9], {0, 0, 0, 0};
    bar.warp.sync -1; // filled
    xor.b32 %r8, %r9, 48;
    stmatrix.sync.aligned.m8n8.FORM.shared.b16 [%r8], TILES;
    bar.warp.sync -1; // stored
    ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [%r9];
    st.global.v4.b32 [%d1], {%r0, %r1, %r2, %r3};
"""


def move_tiles(body, tiles=4, trans="", block=32):
    x = aligned(np.arange(1, 257, dtype=np.uint16).reshape(32, 8))
    y = aligned(np.zeros_like(x))
    body = body.replace("FORM", f"x{tiles}{trans}").replace("TILES", registers("r", tiles))
    launch(kernel(ROWS + body), x, y, 1, block)
    return x, y


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("tiles", [1, 2, 4])
def test_tiles_are_loaded_and_stored(tiles, trans):
    (x, loaded), (_, stored) = (move_tiles(body, tiles, trans) for body in (LOAD_TILES, STORE_TILES))
    for lane, tile, half in itertools.product(range(32), range(tiles), range(2)):
        row, column = lane // 4, lane % 4 * 2 + half
        row, column = (column, row) if trans else (row, column)
        in_memory, in_lane = ((8 * tile + row) ^ 3, column), (lane, 2 * tile + half)
        assert loaded[in_lane] == x[in_memory] and stored[in_memory] == x[in_lane]
    assert not stored[8 * tiles :].any()


def test_only_the_lanes_that_name_rows_need_addresses():
    wild = planted(LOAD_TILES, "xor.b32", "setp.ge.u32 %p1, %t, 16; @%p1 mov.b32 %r9, 1; xor.b32")
    assert (move_tiles(wild, 2)[1] == move_tiles(LOAD_TILES, 2)[1]).all()
    with raises(Kind.OUT_OF_BOUNDS, "thread 16"):
        move_tiles(wild, 4)


@pytest.mark.parametrize(
    ("body", "correct", "wrong", "kind"),
    [
        (LOAD_TILES, "48;", "8;", Kind.MISALIGNED),
        (LOAD_TILES, "48;", "512;", Kind.UNWRITTEN),
        (LOAD_TILES, "bar.warp.sync -1;", "", Kind.RACE),
        (LOAD_TILES, "ldmatrix", "@!%p0 ldmatrix", Kind.MEMBER_MASK),
        (LOAD_TILES, "TILES", "{%r0, %r1, %r2}", Kind.MALFORMED),
        (LOAD_TILES, "FORM", "x3", Kind.UNKNOWN_OPCODE),
        (STORE_TILES, "48;", "8;", Kind.MISALIGNED),
        (STORE_TILES, "xor.b32 %r8, %r9, 48;", "and.b32 %r8, %r9, -32;", Kind.RACE),
        (STORE_TILES, "bar.warp.sync -1; // filled", "", Kind.RACE),
        (STORE_TILES, "bar.warp.sync -1; // stored", "", Kind.RACE),
        (STORE_TILES, "stmatrix", "@%p0 ret; stmatrix", Kind.MEMBER_MASK),
    ],
    ids=lambda value: value[:20] if "\n" not in value else "tiles",
)
def test_tile_bugs(body, correct, wrong, kind):
    with raises(kind):
        move_tiles(planted(body, correct, wrong))


@pytest.mark.parametrize(("type_", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_multiply_takes_the_manuals_fragments(type_, dtype):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape) for shape in ((16, 16), (16, 8), (16, 8)))
    (group, thread), i = np.divmod(np.arange(32)[:, None], 4), np.arange(8)
    column = thread * 2 + (i & 1)
    a_parts = a[group + 8 * np.isin(i, (2, 3, 6, 7)), column + 8 * (i >= 4)]
    b_parts = b[(column + 8 * (i >= 2))[:, :4], group]
    in_c = group + 8 * (i[:4] >= 2), column[:, :4]
    parts = a_parts.astype(dtype), b_parts.astype(dtype), c[in_c].astype(np.float32)
    x = aligned(np.hstack([np.ascontiguousarray(part).view(np.uint32) for part in parts]))
    y = aligned(np.zeros((32, 4), np.float32))
    body = f"""
        mad.wide.u32 %d0, %t, 36, %x;  mad.wide.u32 %d1, %t, 12, %y;
        {"".join(f"ld.global.b32 %r{k}, [%d0+{4 * k}];" for k in range(10))}
        mma.sync.aligned.m16n8k16.row.col.f32.{type_}.{type_}.f32
            {registers("r", 4, 10)}, {registers("r", 4)}, {registers("r", 2, 4)}, {registers("r", 4, 6)};
        st.global.v4.b32 [%d1], {registers("r", 4, 10)};
    """
    launch(kernel(body), x, y, 1, 32)
    assert (y == (a @ b + c)[in_c]).all()
    with raises(Kind.MEMBER_MASK):
        launch(kernel(body), x, y, 1, 31)


@pytest.mark.parametrize(("level", "width"), [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)])
def test_copies_fill_with_zeros_and_read_no_further(level, width):
    body = f"""
        mad.wide.u32 %d0, %t, {width - 4}, %x;
        mad.lo.u32 %r0, %t, {width}, %pool;
        mad.lo.s32 %r1, %t, -{width}, 37;  max.s32 %r1, %r1, 0;  min.s32 %r1, %r1, {width};
        cp.async.{level}.shared.global [%r0], [%d0], {width}, %r1;
        cp.async.wait_all;
        bar.sync 0;
        ld.shared.b32 %r2, [%slot];
        st.global.b32 [%y], %r2;
    """
    x, y = aligned(np.arange(1, 38, dtype=np.uint8)), aligned(np.ones(128, np.uint8))
    launch(kernel(body), x, y, 1, 32)
    assert (y == np.pad(x, (0, 91))).all()
    with raises(Kind.OUT_OF_BOUNDS, "of x"):
        launch(kernel(planted(body, ", %r1;\n", ";\n")), x, y, 1, 32)
    with raises(Kind.OUT_OF_BOUNDS, "source size"):
        launch(kernel(planted(body, f"min.s32 %r1, %r1, {width};")), x, y, 1, 32)
    with raises(Kind.MISALIGNED):
        launch(kernel(planted(body, "[%d0]", "[%d0+1]")), x, y, 1, 32)


def test_a_predicate_ignores_the_source():
    body = "cp.async.ca.shared.global [%slot], [%x], 4, %p0; cp.async.wait_all;"
    y, _ = run(body + "ld.shared.b32 %r0, [%slot]; st.global.b32 [%y], %r0;")
    assert (y == np.arange(128) * (np.arange(128) % 64 > 0)).all()
    with raises(Kind.MALFORMED, "4 bytes"):
        run(body.replace(".ca", ".cg"))


@pytest.mark.parametrize("arrivals", [".noinc.shared.b64 [%pool+512];", ".shared.b64 [%pool+512]; ARRIVE"])
def test_an_mbarrier_tracks_copies(arrivals):
    arrive, copy = "mbarrier.arrive.shared.b64 _, [%pool+512];", "cp.async.ca.shared.global [%slot], [%x], 4;"
    tracking = "cp.async.mbarrier.arrive" + arrivals.replace("ARRIVE", arrive)
    body = f"""
        @%p0 mbarrier.init.shared.b64 [%pool+512], 64;
        bar.sync 0;
        {copy} {tracking}
    spin:
        mbarrier.test_wait.parity.shared.b64 %p1, [%pool+512], 0; @!%p1 bra spin;
        xor.b32 %r0, %slot, 128;
        ld.shared.b32 %r0, [%r0];
        st.global.b32 [%y], %r0;
    """
    assert (run(body)[0] == np.arange(128) ^ 32).all()
    for wrong in (f"{copy} {arrive}", f"{tracking} {copy}"):
        with raises(Kind.MISSING_WAIT, "without waiting for the copy"):
            run(planted(body, f"{copy} {tracking}", wrong))


def product(size):
    """Square float16 matrices, one after the other in x. A block takes 64 x 64 of the result, a warp 16 rows.
    Two stages each hold 64 x 64 of both operands, with a row's chunks permuted by the row's number."""
    pitch, steps = 2 * size, size // 64
    copies = "".join(
        f"cp.async.cg.shared.global [%r5+{8192 * k + 2048 * i}], [%d{k}+{16 * i * pitch}], 16;"
        for k in range(2)
        for i in range(4)
    )
    multiplies = "".join(
        f"""xor.b32 %r10, %r6, {32 * k};  mad.lo.u32 %r10, %r3, 2048, %r10;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers("a", 4)}, [%r10];"""
        + "".join(
            f"""xor.b32 %r10, %r6, {32 * n};
            ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {registers("b", 4)}, [%r10+{8192 + 2048 * k}];"""
            + "".join(
                f"""mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {registers("c", 4, 8 * n + 4 * h)},
                {registers("a", 4)}, {registers("b", 2, 2 * h)}, {registers("c", 4, 8 * n + 4 * h)};"""
                for h in range(2)
            )
            for n in range(4)
        )
        for k in range(4)
    )
    stores = "".join(
        f"st.global.v2.b32 [%d2+{i // 2 * 32 + i % 2 * 32 * size}], {registers('c', 2, 2 * i)};"
        for i in range(16)
    )
    return f"""
        .reg .b32 %a<4>, %b<4>, %c<32>, %m, %n, %k, %permute;
        {"".join(f"mov.b32 %c{i}, 0;" for i in range(32))}
        mov.b32 %permute, 7;
        div.u32 %m, %block, {steps};  rem.u32 %n, %block, {steps};
        shr.u32 %r0, %t, 3;  and.b32 %r1, %t, 7;  shr.u32 %r3, %t, 5;
        ld.param.b64 %d0, [x];  mad.wide.u32 %d0, %r0, {pitch}, %d0;  mad.wide.u32 %d0, %r1, 16, %d0;
        mad.wide.u32 %d1, %n, 128, %d0;  add.u64 %d1, %d1, {size * pitch};
        mad.wide.u32 %d0, %m, {64 * pitch}, %d0;
        and.b32 %r2, %r0, %permute;  xor.b32 %r2, %r2, %r1;
        mad.lo.u32 %r5, %r0, 128, %pool;  mad.lo.u32 %r5, %r2, 16, %r5;
        and.b32 %r0, %t, 15;  bfe.u32 %r1, %t, 4, 1;  and.b32 %r2, %r0, %permute;  xor.b32 %r2, %r2, %r1;
        mad.lo.u32 %r6, %r0, 128, %pool;  mad.lo.u32 %r6, %r2, 16, %r6;
        sub.u32 %r7, %r5, %pool;  sub.u32 %r8, %r6, %pool;
        mov.u32 %k, 0;
    next:
        and.b32 %r0, %k, 1;  shl.b32 %r0, %r0, 14;  xor.b32 %r1, %r0, 16384;
        add.u32 %r5, %r7, %r0;  add.u32 %r5, %r5, %pool;  add.u32 %r6, %r8, %r1;  add.u32 %r6, %r6, %pool;
        setp.lt.u32 %p1, %k, {steps};
        @!%p1 bra copied;
        {copies}
        add.u64 %d0, %d0, 128;  add.u64 %d1, %d1, {64 * pitch};
    copied:
        cp.async.commit_group;
        cp.async.wait_group 1; bar.sync 0;
        setp.eq.u32 %p2, %k, 0;
        @%p2 bra multiplied;
        {multiplies}
        bar.sync 0; // reusable
    multiplied:
        add.u32 %k, %k, 1;
        setp.le.u32 %p2, %k, {steps};
        @%p2 bra next;
        bfe.u32 %r0, %t, 2, 3;  mad.lo.u32 %r0, %r3, 16, %r0;  mad.lo.u32 %r0, %m, 64, %r0;
        and.b32 %r1, %t, 3;  mad.lo.u32 %r1, %n, 32, %r1;
        ld.param.b64 %d2, [y];  mad.wide.u32 %d2, %r0, {4 * size}, %d2;  mad.wide.u32 %d2, %r1, 8, %d2;
        {stores}
    """


def run_product(body, size):
    x = aligned(np.random.default_rng(0).integers(-4, 5, (2, size, size)).astype(np.float16))
    y = aligned(np.zeros((size, size), np.float32))
    statistics = launch(kernel(body), x, y, (size // 64) ** 2, 128, 32768)
    assert (y == np.matmul(*x.astype(np.float32))).all()
    return statistics


def test_a_pipelined_product_has_no_bank_conflicts():
    statistics = run_product(product(256), 256)
    assert statistics.conflicts_in("ldmatrix") == [0] * 20 and statistics.conflicts_in("cp.async") == [0] * 8


def test_conflicts_are_charged_to_their_instruction():
    statistics = run_product(planted(product(64), "%permute, 7", "%permute, 0"), 64)
    warps, tiles, extra_passes = 4, 4, 7
    assert statistics.conflicts_in("ldmatrix") == [warps * tiles * extra_passes] * 20
    assert statistics.bank_conflicts == sum(statistics.conflicts_in("ldmatrix"))


@pytest.mark.parametrize(
    ("correct", "wrong", "kind", "detail"),
    [
        ("wait_group 1;", "wait_group 2;", Kind.MISSING_WAIT, "read of .* without waiting"),
        ("cp.async.commit_group;", "", Kind.MISSING_WAIT, "read of .* without waiting"),
        ("wait_group 1; bar.sync 0;", "wait_group 1;", Kind.RACE, "after the write"),
        (
            "cp.async.wait_group 1; bar.sync 0;",
            "bar.sync 0; cp.async.wait_group 1;",
            Kind.RACE,
            "after the write",
        ),
        ("bar.sync 0; // reusable", "", Kind.RACE, "after the read"),
        (
            "@!%p1 bra copied;",
            "@!%p1 ld.param.b64 %d1, [x]; @!%p1 mov.b64 %d0, %d1;",
            Kind.MISSING_WAIT,
            "exits",
        ),
    ],
)
def test_product_bugs(correct, wrong, kind, detail):
    with raises(kind, detail):
        run_product(planted(product(192), correct, wrong), 192)
