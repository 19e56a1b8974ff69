"""TMA: descriptors, boxes and swizzles, and a pipeline with each of its waits and fences broken in turn."""

from __future__ import annotations

import itertools
import math

import numpy as np
import pytest

from stridewise.emulator import EmulatorError, Kind, encode_tensor_map
from stridewise.targets.tensor_map import broken_rules

from .kernels import DATA_TYPES, LOAD, aligned, encode, kernel, launch, planted, raises, run


def shared_image(view, owner, box, corner, swizzle=0, fill=0, offset=0):
    """Load one box, and return shared memory as it lies."""
    size = math.prod(box) * view.itemsize
    coordinates = ", ".join(map(str, corner[::-1]))
    body = f"""
        @%p0 mbarrier.init.shared.b64 [%pool+8192], 1;
        fence.proxy.async;
        bar.sync 0;
        @%p0 cp.async.bulk.tensor.{len(box)}d.{LOAD}
            [%pool+{offset}], [%maps, {{{coordinates}}}], [%pool+8192];
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%pool+8192], {size};
        mbarrier.try_wait.parity.shared.b64 %p1, [%pool+8192], 0;
        ld.shared.b32 %r0, [%slot+{offset}];
        st.global.b32 [%y], %r0;
    """
    y = aligned(np.zeros(box, view.dtype))
    launch(kernel(body), owner, y, 1, size // 4, 8200, maps=encode(view, box, swizzle, fill))
    return y


@pytest.mark.parametrize(("rank", "dtype"), list(enumerate(DATA_TYPES, 1)))
def test_boxes_overhang_on_both_sides(rank, dtype):
    owner = aligned(np.random.default_rng(0).integers(1, 200, (3,) * (rank - 1) + (32,)).astype(dtype))
    view, box = owner[..., :21], (2,) * (rank - 1) + (16,)
    corner = (*(-1, 2, 1, 0)[: rank - 1], 16)
    expected = np.pad(view, [(1, 1)] * (rank - 1) + [(1, 16)])
    expected = expected[tuple(slice(at + 1, at + 1 + n) for at, n in zip(corner, box, strict=True))]
    assert (shared_image(view, owner, box, corner) == expected).all()


def test_floats_can_be_filled_with_nan():
    x = aligned(np.ones(6, np.float32))
    assert np.isnan(shared_image(x, x, (8,), (0,), fill=1)).tolist() == [False] * 6 + [True] * 2


@pytest.mark.parametrize(
    ("swizzle", "lines"),  # The manual's figures: the 16-byte chunks in successive lines of 128 bytes.
    [
        (32, "01234567 10325476"),
        (64, "01234567 10325476 23016745 32107654"),
        (128, "01234567 10325476 23016745 32107654 45670123 54761032 67452301 76543210"),
    ],
)
def test_swizzles(swizzle, lines):
    x = aligned((np.arange(512, dtype=np.int32) // 4 % 8).reshape(-1, swizzle // 4))
    pattern = [list(map(int, line)) for line in lines.split()] * 16
    assert shared_image(x, x, x.shape, (0, 0), swizzle).reshape(16, 32)[:, ::4].tolist() == pattern[:16]
    assert (
        shared_image(x, x, x.shape, (0, 0), swizzle, offset=128).reshape(16, 32)[:, ::4].tolist()
        == pattern[1:17]
    )


def test_misplaced_boxes():
    x = aligned(np.ones((8, 8), np.float32))
    with raises(Kind.MISALIGNED, "global address .* multiple of 16"):
        shared_image(x, x, (4, 4), (0, 1))
    with raises(Kind.MISALIGNED, "shared address .* multiple of 128"):
        shared_image(x, x, (4, 4), (0, 0), offset=64)
    with raises(Kind.OUT_OF_BOUNDS, "of x"):
        shared_image(x, x[:3], (4, 4), (0, 0))


def test_the_encoder_and_the_compiler_agree_on_the_rules():
    verdicts = set()
    for (dtype, code), extent, pitch, box, swizzle, address in itertools.product(
        DATA_TYPES.items(),
        (0, 4, 2**32 + 1),
        (-1024, 1024, 1032, 2**40),
        (0, 2, 8, 32, 256, 272),
        range(4),
        (64, 72),
    ):
        size = np.dtype(dtype).itemsize
        try:
            accepted = (
                len(
                    encode_tensor_map(
                        code, address, (64, extent), (pitch,), (box, 2), (1, 1), 0, swizzle, 0, 0
                    )
                )
                == 128
            )
        except EmulatorError:
            accepted = False
        broken = broken_rules(
            8 * size, (extent, 64), (pitch, size), (2, box), (0, 32, 64, 128)[swizzle], address
        )
        assert accepted == (not broken), broken
        verdicts.add(accepted)
    assert verdicts == {True, False}


# Each block adds 1 to four boxes of 4 x 16 words, through two input stages and one output buffer.
PIPELINE = f"""
    add.u32 %r8, %pool, 1024;
    @%p0 mbarrier.init.shared::cta.b64 [%r8], 1;
    @%p0 mbarrier.init.shared::cta.b64 [%r8+8], 1;
    @%p0 fence.mbarrier_init.release.cluster;
    bar.sync 0; // initialised
    shl.b32 %r9, %block, 2;
    add.u64 %d0, %maps, 128;
    mov.u32 %r0, -1;
next:
    add.u32 %r1, %r0, 1;
    setp.lt.and.s32 %p1, %r1, 4, %p0;
    and.b32 %r2, %r1, 1;
    mad.lo.u32 %r3, %r2, 8, %r8;
    mad.lo.u32 %r4, %r2, 256, %pool;
    shl.b32 %r5, %r1, 4;
    @%p1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r3], 256;
    @%p1 cp.async.bulk.tensor.2d.{LOAD} [%r4], [%maps, {{%r5, %r9}}], [%r3];
    setp.lt.s32 %p2, %r0, 0;
    @%p2 bra advance;
    and.b32 %r2, %r0, 1;
    mad.lo.u32 %r3, %r2, 8, %r8;
    shr.u32 %r6, %r0, 1;
spin:
    mbarrier.try_wait.parity.shared::cta.b64 %p3, [%r3], %r6; @!%p3 bra spin;
    mad.lo.u32 %r4, %r2, 256, %slot;
    ld.shared.b32 %r7, [%r4];
    add.u32 %r7, %r7, 1;
    @%p0 cp.async.bulk.wait_group.read 0; // reusable
    bar.sync 0; // reusable
    st.shared.b32 [%slot+512], %r7;
    fence.proxy.async.shared::cta; bar.sync 0; // written
    shl.b32 %r5, %r0, 4;
    @%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%d0, {{%r5, %r9}}], [%pool+512];
    @%p0 cp.async.bulk.commit_group;
advance:
    mov.u32 %r0, %r1;
    setp.lt.s32 %p2, %r0, 4;
    @%p2 bra next;
    @%p0 cp.async.bulk.wait_group.read 0; // last
"""


def run_pipeline(body):
    x = aligned(np.arange(12 * 64, dtype=np.int32).reshape(12, 64))
    y = aligned(np.zeros_like(x))
    statistics = launch(kernel(body), x, y, 3, 64, maps=encode(x, (4, 16)) + encode(y[:11, :57], (4, 16)))
    return x, y, statistics


def test_a_ragged_store_runs_on_to_a_multiple_of_16_bytes():
    x, y, statistics = run_pipeline(PIPELINE)
    assert (y == np.pad(x[:11, :60] + 1, [(0, 1), (0, 4)])).all()
    assert (statistics.tensor_loads, statistics.tensor_stores) == (12, 12)


WAIT = "mbarrier.try_wait.parity.shared::cta.b64 %p3, [%r3], %r6; @!%p3 bra spin;"
PUBLISH = "fence.proxy.async.shared::cta; bar.sync 0;"
PIPELINE_BUGS = [
    (WAIT, "", Kind.MISSING_WAIT, "without waiting for the copy"),
    (WAIT, "@!%p0 bra skip;" + WAIT + "skip:", Kind.MISSING_WAIT, "thread 1 of block 0"),
    ("shr.u32 %r6, %r0, 1;", "mov.u32 %r6, 0;", Kind.DEADLOCK, "phase 2"),
    ("@%p0 cp.async.bulk.wait_group.read 0; // reusable", "", Kind.MISSING_WAIT, "may still be reading"),
    ("read 0; // reusable", "read 1;", Kind.MISSING_WAIT, "may still be reading"),
    ("@%p0 cp.async.bulk.commit_group;", "", Kind.MISSING_WAIT, "may still be reading"),
    ("@%p0 cp.async.bulk.wait_group.read 0; // last", "", Kind.MISSING_WAIT, "exits while"),
    ("%p1, %r1, 4, %p0", "%p1, %r1, 5, %p0", Kind.MISSING_WAIT, "in flight"),
    ("bar.sync 0; // reusable", "", Kind.RACE, "after the read by thread 0"),
    ("bar.sync 0; // initialised", "", Kind.RACE, "after the write by thread 0"),
    (PUBLISH, "fence.proxy.async;", Kind.RACE, "copy of"),
    (PUBLISH, "bar.sync 0;", Kind.MISSING_FENCE, "fence.proxy.async"),
    (PUBLISH, "bar.sync 0; fence.proxy.async;", Kind.MISSING_FENCE, "thread 1 of block 0 wrote"),
    ("@%p0 fence.mbarrier_init.release.cluster;", "", Kind.MISSING_FENCE, "initialises an mbarrier"),
    ("[%r3], 256;", "[%r3], 272;", Kind.TRANSACTION_COUNT, "expects 272 bytes, but copies bring 256"),
    ("[%r3], 256;", "[%r3], 128;", Kind.TRANSACTION_COUNT, "expects 128 bytes, but copies bring 256"),
    ("[%r3], 256;", "[%r3], 0;", Kind.TRANSACTION_COUNT, "before this copy"),
    ("[%r8], 1;", "[%r8], 2;", Kind.DEADLOCK, "lacks 1 of its arrivals"),
    ("[%r8+8], 1;", "[%r8+16], 1;", Kind.BARRIER, "not initialised"),
    ("shl.b32 %r9,", "@%p0 st.shared.b32 [%r8], 0; shl.b32 %r9,", Kind.BARRIER, "overwritten"),
    ("st.shared.b32 [%slot+512], %r7;", "", Kind.UNWRITTEN, "shared offset 512"),
    ("shl.b32 %r5, %r0, 4;", "mov.u32 %r5, -16;", Kind.OUT_OF_BOUNDS, "negative"),
    ("%maps, 128;", "%maps, 64;", Kind.TENSOR_MAP, "not an encoded tensor map"),
]


@pytest.mark.parametrize(("correct", "wrong", "kind", "detail"), PIPELINE_BUGS)
def test_pipeline_bugs(correct, wrong, kind, detail):
    with raises(kind, detail):
        run_pipeline(planted(PIPELINE, correct, wrong))


def test_an_mbarrier_orders_only_the_threads_that_arrive():
    body = """
        @%p0 mbarrier.init.shared.b64 [%pool+1024], 2;
        bar.sync 0;
        st.shared.b32 [%slot], %t;
        bar.warp.sync -1;
        elect.sync _|%p1, -1;
        @%p1 mbarrier.arrive.shared.b64 _, [%pool+1024];
        mbarrier.try_wait.parity.shared.b64 %p2, [%pool+1024], 0;
        xor.b32 %r0, %slot, 128;
        ld.shared.b32 %r0, [%r0];
        st.global.b32 [%y], %r0;
    """
    assert (run(body)[0] == np.arange(128) % 64 ^ 32).all()
    with raises(Kind.RACE, "thread 33"):
        run(planted(body, "bar.warp.sync -1;"))
