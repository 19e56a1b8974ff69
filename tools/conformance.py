"""Runs the samples of PyTorch's `op_db` through the backend, and compares all that a caller can see.

    python tools/conformance.py [--ops add sum ...] [--shard 1/4] [--samples N] [--dynamo] [--dynamic]

Each op runs in five dtypes, contiguous and strided; and in float32, transposed and with gradients. Graphs
come straight from AOTAutograd unless `--dynamo` is given. A sample that PyTorch's own `aot_eager` gets
wrong in the same way, or can't trace, is counted apart: the fault lies before the backend.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import itertools
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils import _pytree as pytree

from stridewise.options import Options
from stridewise.pytorch.compiled import CompiledGraph, compile_aten

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool)
LAYOUTS = ("contiguous", "strided", "transposed")
SETTINGS = [(dtype, layout, False) for dtype in DTYPES for layout in LAYOUTS[:2]]
SETTINGS += [(torch.float32, "contiguous", True), (torch.float32, "strided", True)]
SETTINGS += [(torch.float32, "transposed", False)]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE |= {torch.complex128: 1e-10, torch.complex64: 2e-5}
KINDS = ("generated", "partly generated", "deliberate library calls", "fall back", "not traceable")
_MAX_SAMPLES = 400


@dataclass
class Report:
    kinds: Counter[str] = field(default_factory=Counter)  # Of ops.
    samples: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    upstream: list[str] = field(default_factory=list)


class Case:
    """One sample, as a function of its tensors."""

    def __init__(self, op: Any, sample: Any, gradients: bool) -> None:
        self.op, self.gradients = op, gradients
        self.leaves, self.structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def function(self, *tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [x for x in pytree.tree_leaves(self.op.op(first, *args, **kwargs)) if torch.is_tensor(x)]

    def run(self, function: Callable[..., Any], precise: bool = False) -> list[Any]:
        """The outputs, the inputs afterwards, and the gradients."""
        inputs = [_twin(x, precise) for x in self.tensors]
        torch.manual_seed(42)  # As op_db does inside its random ops, where tracing drops it.
        outputs = list(function(*inputs))
        roots = [y for y in outputs if y.requires_grad] if self.gradients else []
        if not roots:
            return outputs + inputs
        weights = [torch.arange(y.numel()).reshape(y.shape).remainder(5).sub(1.5).to(y.dtype) for y in roots]
        leaves = [x for x in inputs if x.requires_grad]
        gradients = torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
        return outputs + inputs + [gradient.contiguous() for gradient in gradients]


def _twin(x: torch.Tensor, precise: bool) -> torch.Tensor:
    if precise and x.is_floating_point():
        return x.detach().double().requires_grad_(x.requires_grad)
    if x.layout is not torch.strided:
        return x
    twin = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return twin.requires_grad_(x.requires_grad)


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    strides = x.stride() if x.layout is torch.strided and x.numel() else (0,) * x.ndim
    return x.dtype, tuple(x.shape), [stride for n, stride in zip(x.shape, strides, strict=True) if n > 1]


def _sharing(tensors: Sequence[torch.Tensor]) -> list[int]:
    stored = [x.untyped_storage().data_ptr() for x in tensors if x.layout is torch.strided and x.numel()]
    return [stored.index(address) for address in stored]


def _close(got: torch.Tensor, want: torch.Tensor, tolerance: float | None) -> torch.Tensor:
    got, want = got.detach().to_dense(), want.detach().to_dense()
    if tolerance is None:
        return got == want
    wide = torch.complex128 if got.is_complex() else torch.float64
    got, want = got.to(wide), want.to(wide)
    typical = want.abs().nan_to_num(0, 0, 0).mean().clamp(min=1).item() if want.numel() else 1
    return torch.isclose(got, want, tolerance, tolerance * min(typical, 10), equal_nan=True)


def difference(case: Case, got: list[Any], want: list[Any]) -> str | None:
    """An element may differ from eager's if it agrees with eager's in float64."""
    if len(got) != len(want):
        return f"{len(got)} tensors, not {len(want)}"
    unspecified = "empty" in case.op.name or "dropout" in case.op.name or _draws_dropout(case)
    for position, (g, w) in enumerate(zip(got, want, strict=True)):
        if _layout(g) != _layout(w):
            return f"tensor {position} is {_layout(g)}, not {_layout(w)}"
        if unspecified or (close := _close(g, w, TOLERANCE.get(w.dtype))).all():
            continue
        with contextlib.suppress(RuntimeError):
            close |= _close(g, case.run(case.function, precise=True)[position], TOLERANCE.get(w.dtype))
        if not close.all():
            found, expected = (x.to_dense()[~close][0].item() for x in (g, w))
            return f"tensor {position} has {found}, not {expected}"
    return None if _sharing(got) == _sharing(want) else "the tensors share memory otherwise than eager's"


def _draws_dropout(case: Case) -> bool:
    return "attention" in case.op.name and any(type(x) is float and 0 < x < 1 for x in case.leaves)


def _compile(case: Case, compiler: Callable[..., Any], settings: argparse.Namespace) -> Callable[..., Any]:
    keywords = {"partition_fn": min_cut_rematerialization_partition, "keep_inference_input_mutations": True}
    if not settings.dynamo:
        return aot_function(case.function, compiler, dynamic=settings.dynamic, **keywords)
    from torch._dynamo.backends.common import aot_autograd

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=compiler, **keywords)
    return torch.compile(case.function, backend=backend, dynamic=settings.dynamic)


def check(case: Case, settings: argparse.Namespace) -> tuple[str, str | None]:
    """The verdict on one sample; and how it ran, or how it failed."""
    graphs: list[CompiledGraph] = []

    def ours(module: Any, _: Any) -> Any:
        graphs.append(compile_aten(module, Options()))
        graphs[-1].listing.guarded = len(graphs) == 1
        return graphs[-1]

    def attempt(compiler: Callable[..., Any]) -> str | None:
        try:
            return difference(case, case.run(_compile(case, compiler, settings)), want)
        except Exception as error:
            if settings.traceback and compiler is ours:
                logging.exception(case.op.name)
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

    try:
        want = case.run(case.function)
    except Exception:
        return "refused by eager", None
    if not (fault := attempt(ours)):
        return "right", _kind(graphs)
    upstream = attempt(lambda module, _: make_boxed_func(module))
    if upstream and upstream.split()[:3] == fault.split()[:3]:
        return ("wrong in aot_eager too", fault) if graphs else ("not traceable", None)
    return "wrong", fault


def _kind(graphs: list[CompiledGraph]) -> str | None:
    """How the forward graph ran."""
    if not graphs or not graphs[0].variants:
        return None
    effects = graphs[0].variants[0][1].graph.effects
    calls = [node.attr for node in effects if node.op == "call"]
    if not all(callee.deliberate for callee in calls):
        return "fall back"
    return "deliberate library calls" if any("." in callee.name for callee in calls) else "generated"


def cases(op: Any, settings: argparse.Namespace) -> Iterator[tuple[str, Case]]:
    """With `--samples`, each setting takes that many, and different ones from the other settings."""
    count = settings.samples
    for number, (dtype, layout, gradients) in enumerate(SETTINGS):
        if layout not in settings.layouts or (gradients and settings.reference):
            continue
        if not op.supports_dtype(dtype, "cpu") or (gradients and not op.supports_autograd):
            continue
        torch.manual_seed(number)
        source = op.reference_inputs if settings.reference else op.sample_inputs
        samples = list(itertools.islice(source("cpu", dtype, requires_grad=gradients), _MAX_SAMPLES))
        chosen: Sequence[int] = range(len(samples))
        if count and count < len(samples):
            shift = number * 5 % len(SETTINGS) / len(SETTINGS)
            chosen = [int((k + shift) * len(samples) / count) for k in range(count)]
        for k in chosen:
            case = Case(op, samples[k], gradients)
            case.tensors = [_laid_out(x, layout) for x in case.tensors]
            yield f"{dtype} {layout} sample {k}{' gradients' * gradients}", case


def _laid_out(x: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "contiguous" or x.layout is not torch.strided:
        return x
    if layout == "strided":
        return noncontiguous_like(x)
    backwards = tuple(reversed(range(x.ndim)))
    return x.permute(backwards).contiguous().permute(backwards)


def _name(op: Any) -> str:
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else str(op.name)


def sweep(settings: argparse.Namespace) -> Report:
    part, parts = map(int, settings.shard.split("/"))
    ops = [op for op in op_db if not settings.ops or {op.name, _name(op)} & set(settings.ops)]
    report = Report()
    ops = ops[part - 1 :: parts]
    for number, op in enumerate(ops, 1):
        print(f"[{number}/{len(ops)}] {_name(op)}", end=": ", file=sys.stderr, flush=True)
        seen = set()
        for label, case in cases(op, settings):
            verdict, detail = check(case, settings)
            report.samples[verdict] += 1
            if verdict.startswith("wrong"):
                faults = report.failures if verdict == "wrong" else report.upstream
                faults.append(f"{_name(op)} {label}: {detail}")
                print(f"({verdict}: {label})", end=" ", file=sys.stderr, flush=True)
            elif detail and all(x.numel() for x in case.tensors):
                seen.add(detail)
        mixed = "generated" in seen and "fall back" in seen
        kind = "partly generated" if mixed else max(seen, key=KINDS.index, default="not traceable")
        report.kinds[kind] += 1
        print(kind, file=sys.stderr, flush=True)
    return report


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ops", nargs="+", help="names in op_db; all by default")
    parser.add_argument("--shard", default="1/1", help="i/n runs every nth op, from the ith")
    parser.add_argument("--samples", type=int, help="samples for each dtype and layout; all by default")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--reference", action="store_true", help="use the larger set, with extreme values")
    parser.add_argument("--dynamo", action="store_true", help="trace with torch.compile, which is slower")
    parser.add_argument("--dynamic", action="store_true", help="make sizes symbolic")
    parser.add_argument("--traceback", action="store_true", help="show where each exception came from")
    return parser.parse_args(arguments)


def main() -> int:
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    report = sweep(parse(sys.argv[1:]))
    for heading, faults in (("AS IN AOT_EAGER", report.upstream), ("WRONG", report.failures)):
        for fault in faults:
            print(heading, fault)
    print("ops:", ", ".join(f"{report.kinds[kind]} {kind}" for kind in KINDS))
    print("samples:", ", ".join(f"{count} {verdict}" for verdict, count in report.samples.most_common()))
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
