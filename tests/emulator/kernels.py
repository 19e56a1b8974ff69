"""Wraps a few lines of PTX in a kernel, and launches it."""

from __future__ import annotations

import struct

import numpy as np
import pytest

from stridewise.emulator import EmulatorError, Module, Region, encode_tensor_map

_FRAME = """
.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 pool[];
{declarations}
.visible .entry kernel(.param .b64 x, .param .b64 y, .param .align 64 .b8 maps[256]) {directives}
{{
    .reg .pred %p<8>;
    .reg .b16 %h<8>;
    .reg .b32 %r<16>, %t, %block, %id, %pool, %slot;
    .reg .b64 %d<8>, %x, %y, %maps;
    mov.u32 %t, %tid.x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %id, %ntid.x;
    mad.lo.u32 %id, %block, %id, %t;
    ld.param.b64 %x, [x];
    ld.param.b64 %y, [y];
    mad.wide.u32 %x, %id, 4, %x;
    mad.wide.u32 %y, %id, 4, %y;
    mov.u32 %pool, pool;
    mad.lo.u32 %slot, %t, 4, %pool;
    mov.b64 %maps, maps;
    cvta.param.u64 %maps, %maps;
    setp.eq.u32 %p0, %t, 0;
{body}
    ret;
}}
"""
DATA_TYPES = {"uint8": 0, "uint16": 1, "int32": 3, "float32": 7, "float64": 8}
LOAD = "shared::cluster.global.tile.mbarrier::complete_tx::bytes"


def encode(array, box, swizzle=0, fill=0):
    dims, strides, mode = array.shape[::-1], array.strides[-2::-1], (0, 32, 64, 128).index(swizzle)
    data_type = DATA_TYPES[array.dtype.name]
    return encode_tensor_map(
        data_type, array.ctypes.data, dims, strides, box[::-1], [1] * len(box), 0, mode, 0, fill
    )


def registers(prefix, count, first=0):
    return "{" + ", ".join(f"%{prefix}{first + k}" for k in range(count)) + "}"


def kernel(body: str, declarations: str = "", directives: str = "") -> str:
    """In the body, %t is the thread's index in its block and %p0 says that it is 0. %x, %y and %slot
    are the addresses of the thread's own word of the input, the output and shared memory."""
    return _FRAME.format(body=body, declarations=declarations, directives=directives)


def region(array, name, **options):
    return Region(array.ctypes.data, array.nbytes, name, **options)


def aligned(values):
    """A copy that is aligned for any access."""
    memory = np.empty(values.nbytes + 16, np.uint8)
    copy = memory[-memory.ctypes.data % 16 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def launch(ptx, x, y, grid, block, shared=4096, cluster=1, maps=b"", written=None):
    parameters = [struct.pack("Q", x.ctypes.data), struct.pack("Q", y.ctypes.data), maps.ljust(256, b"\0")]
    regions = [region(x, "x", writeable=False), region(y, "y", written=written)]
    return Module(ptx).launch("kernel", grid, block, shared, cluster, parameters, regions)


def run(body, grid=2, block=64, declarations="", **options):
    """The input is 0, 1, 2... and the output starts unwritten; returns the output and the statistics."""
    x, y = aligned(np.arange(grid * block, dtype=np.int32)), aligned(np.full(grid * block, -1, np.int32))
    written = np.zeros(y.nbytes, bool)
    return y, launch(kernel(body, declarations), x, y, grid, block, written=written, **options)


def planted(body: str, correct: str, wrong: str = "") -> str:
    assert body.count(correct) == 1, correct
    return body.replace(correct, wrong)


def raises(kind, detail=None):
    return pytest.raises(EmulatorError, match=detail, check=lambda error: error.kind is kind)
