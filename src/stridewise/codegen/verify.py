"""Refuses a kernel that uses an instruction which its target lacks, on which LLVM would kill the process, or
that breaks the rules of matrix loads and stores, which would silently move the wrong elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from stridewise.errors import LayoutError, StridewiseError
from stridewise.ir.kernel import Block, Branch, Function, Instruction, Loop, Value
from stridewise.targets import Target
from stridewise.targets.fragments import RowMap

_FEATURES: dict[str, tuple[Callable[[Target], object], str]] = {
    "a CPU": (lambda target: not target.gpu, "prefetch drain pause stack symbol atomic"),
    "a GPU": (lambda target: target.gpu, "special exchange sync_lanes sync_block"),
    "scalb": (lambda target: target.has_scalb, "scalb"),
    "logb": (lambda target: target.has_logb, "logb significand"),
    "clusters": (lambda target: target.gpu and target.gpu.max_cluster > 1, "sync_cluster load_remote"),
    "TMA": (
        lambda target: target.gpu and target.gpu.has_tma,
        "bulk_load bulk_store bulk_commit bulk_wait fence_async prefetch_map store_matrices "
        "barrier_init barrier_expect barrier_arrive barrier_passed",
    ),
    "tensor cores": (
        lambda target: target.gpu and target.gpu.matrix_dtypes,
        "copy_async copy_commit copy_wait row_address load_matrices multiply_fragments register",
    ),
    "warpgroups": (
        lambda target: target.gpu and target.gpu.has_warpgroups,
        "multiply_tiles tiles_fence tiles_commit tiles_wait set_registers sync_named arrive_named uniform",
    ),
}
_NEEDS = {op: feature for feature, (_, ops) in _FEATURES.items() for op in ops.split()}
_MATRIX_OPS = ("load_matrices", "store_matrices")  # Their operands begin with a tile and a row's address.


def instructions(block: Block) -> Iterator[Instruction]:
    for statement in block:
        if isinstance(statement, Loop):
            yield from instructions(statement.body)
        elif isinstance(statement, Branch):
            yield from instructions(statement.then)
            yield from instructions(statement.otherwise)
        else:
            yield statement


def verify(function: Function, target: Target) -> None:
    for op in sorted({instruction.op for instruction in instructions(function.body)} & _NEEDS.keys()):
        if not _FEATURES[_NEEDS[op]][0](target):
            raise StridewiseError(
                f"{function.name} uses {op}, which needs {_NEEDS[op]}; {target.name} has none"
            )
    for reason in _matrix_faults(function):
        raise LayoutError(f"{function.name} misaddresses shared memory: {reason}")


def _matrix_faults(function: Function) -> Iterator[str]:
    """A row map belongs to one operand of one matrix load or store, and must suit that statement."""
    unclaimed: dict[Value | None, RowMap | None] = {}
    for op, args, result, attr in instructions(function.body):
        for position, arg in enumerate(args):
            if arg in unclaimed and not (op in _MATRIX_OPS and position == 1):
                yield f"a row map is only for the address of a matrix load or store, but a {op} uses one"
        if op == "row_address":
            unclaimed[result] = attr
        elif op in _MATRIX_OPS:
            rows, matrices = unclaimed.get(args[1]), len(args) - 2 if result is None else result.lanes
            if rows is None:
                yield f"{op} needs a row map of its own, but has an ordinary address or another's"
                return
            unclaimed[args[1]] = None
            if (rows.matrices, rows.transposed) != (matrices, attr):
                yield f"the row map of {op} is for another number of matrices, or another transposition"
            yield from (f"in {op}, {rule}" for rule in rows.broken_rules())
