"""The callable for one ATen graph. It plans at its first call, and again if a guard on a size fails."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._functorch._aot_autograd import graph_compile
from torch.autograd import forward_ad, profiler

from stridewise.errors import Deviation, StridewiseError
from stridewise.exclusive import exclusive
from stridewise.explanation import text, watch
from stridewise.explanation.parts import Explanation
from stridewise.explanation.watch import WATCHERS
from stridewise.frontend.products import Products
from stridewise.frontend.torch import Imported, import_listing, record
from stridewise.options import Options
from stridewise.pipeline import Compilation, compile_graph
from stridewise.pytorch.observed import Observable
from stridewise.pytorch.subject import Subject, sources_of
from stridewise.reproducer import Call, reproducing
from stridewise.runtime.native import CheckFailed
from stridewise.runtime.tensors import tensors_on

MAX_VARIANTS = 16

Boxed = Callable[[list[Any]], Sequence[Any]]


class Variant(NamedTuple):
    program: Observable
    compilation: Compilation


class CompiledGraph:
    """Takes the graph's inputs in a list, which it empties so that each is freed as it dies.

    The caller guards the inputs' dtypes, shapes and strides, and bumps the versions of those that change.
    """

    def __init__(self, module: fx.GraphModule, options: Options, products: Products | None = None) -> None:
        self.listing, self.options = record(module, options.target), options
        self.products = products or Products.of(options)
        self.variants: list[Variant] = []
        self.subject, self.is_backward, self._sources = Subject(), False, sources_of(module)
        self._replanned: list[str] = []
        self._boxed_call = True  # AOTAutograd's wrappers copy this from the instance.

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if forward_ad._current_level >= 0:
            _refuse_tangents(inputs)
        compilation = None
        try:
            for program, compilation in self.variants:  # noqa: B007 (the handler uses it)
                try:
                    is_observed = WATCHERS or profiler._is_profiler_enabled
                    return (self._observed(program) if is_observed else program.run)(inputs)
                except Deviation:
                    continue
            imported, compilation = self.plan(inputs)
            program = self.install(imported, compilation)
            self._note_replanning()
            text.log(program.explanation)
            return self._observed(program)(inputs)
        except CheckFailed as error:
            assert compilation
            raise compilation.failures(error) from None

    @property
    def name(self) -> str:
        return self.subject.name + " (backward)" * self.is_backward

    def _observed(self, program: Observable) -> Boxed:
        if watcher := watch.current():
            watcher.notes |= dict.fromkeys([*self.subject.notes, *self._replanned])
        return program.observed()

    def _note_replanning(self) -> None:
        if len(self.variants) > 1:
            now, before = (variant.program.explanation.planned_sizes for variant in self.variants[:2])
            cause = (
                f"its sizes went from {before} to {now}, across a threshold that the plan relied on"
                if before and before != now
                else "the offset of an input changed, or which inputs overlap, or a size of 0 or 1"
            )
            self._replanned = [f"{self.name} was planned again: {cause}"]
            text.LOG.info("%s", *self._replanned)

    @exclusive
    def plan(self, inputs: Sequence[Any]) -> tuple[Imported, Compilation]:
        """Import and plan for calls like this one."""
        with reproducing(lambda: self._reproducer(inputs), expected=RuntimeError):
            imported = import_listing(self.listing, inputs, self.products)
        tensors = tensors_on(self.listing.device)
        return imported, compile_graph(imported.graph, imported.outputs, self.options, tensors)

    def _reproducer(self, inputs: Sequence[Any]) -> Call:
        def literal(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.layout is torch.strided:
                return str(x.dtype).removeprefix("torch."), tuple(x.shape), x.stride(), x.storage_offset()
            return x if type(x) in (int, bool) else None

        data, products = pickle.dumps(self.listing), asdict(self.products)
        return "listing", {"data": data, "inputs": list(map(literal, inputs)), "products": products}

    def install(self, imported: Imported, compilation: Compilation) -> Observable:
        """Link a plan, and use it for the calls that it fits."""
        inputs = len(self.listing.inputs) + len(imported.measures)
        program = Observable(
            self.explanation(compilation),
            lambda probe: _guarded(compilation.link(inputs, True, probe), imported),
        )
        self.variants = [Variant(program, compilation), *self.variants[: MAX_VARIANTS - 1]]
        return program

    def explanation(self, compilation: Compilation) -> Explanation:
        return Explanation(self.name, compilation, list(map(self.subject.label, self._sources)))


def _guarded(run: Boxed, imported: Imported) -> Boxed:
    assumptions, measures = imported.assumptions, imported.measures
    if not assumptions and not measures:
        return run

    def guarded(inputs: list[Any]) -> Sequence[Any]:
        if not all(holds(inputs) for holds in assumptions):
            raise Deviation("an input is not as it was")
        count = len(inputs)
        inputs += [measure(inputs) for measure in measures]
        try:
            return run(inputs)
        finally:
            del inputs[count:]

    return guarded


def _refuse_tangents(inputs: Sequence[Any]) -> None:
    """Kernels would drop them without a word."""
    pairs = [forward_ad.unpack_dual(x) for x in inputs if torch.is_tensor(x)]  # type: ignore[no-untyped-call]
    if any(pair.tangent is not None for pair in pairs):
        raise StridewiseError(
            "expected ordinary tensors, found a dual tensor of forward-mode AD. Call torch.func.jvp inside "
            "the compiled function, or call the function uncompiled."
        )


def donating_nothing() -> AbstractContextManager[Any]:
    """Run AOTAutograd in this. We never overwrite a saved tensor, so `retain_graph` need not be refused.

    Its `donated_buffer` setting won't do, since that must still be off when each backward pass runs.
    """
    return mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: [])


def compile_aten(module: fx.GraphModule, options: Options, products: Products | None = None) -> CompiledGraph:
    """Compile a functional graph of ATen ops whose nodes have fake values. It needs no decompositions."""
    return CompiledGraph(module, options, products)
