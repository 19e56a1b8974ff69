"""`jit` for functions of tensors. Capture guards the Python, as for NumPy; AOTAutograd finds the graphs.

The function is traced once on fake tensors, to learn which tensors it reads, and again by AOTAutograd.
A call that needs no gradient and returns no view then goes straight to the compiled graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo import guards
from torch._dynamo.convert_frame import compile_lock
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, profiler
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx._symbolic_trace import _orig_module_call, _orig_module_getattr
from torch.utils._device import DeviceContext

from stridewise.errors import StridewiseError, Untraceable
from stridewise.explanation.parts import name_of
from stridewise.explanation.watch import WATCHERS
from stridewise.frontend.capture.script import Script
from stridewise.frontend.capture.session import Refusal, Trace, definition_of
from stridewise.frontend.products import Products
from stridewise.frontend.torch.overlap import overlap_test, span_of
from stridewise.options import Options
from stridewise.pipeline import TracedCompilation
from stridewise.pytorch import expansions, gradients
from stridewise.pytorch.compiled import CompiledGraph, compile_aten, donating_nothing
from stridewise.pytorch.observed import Observable
from stridewise.pytorch.subject import Subject
from stridewise.pytorch.tracing import TorchTracing

Tracer = Callable[[TorchTracing], Trace]
_storage = torch._C._storage_id  # type: ignore[attr-defined]
_bump_versions = torch._C._increment_version


class _Function(torch.nn.Module):
    """The traced function, as a function of its tensors alone."""

    def __init__(self, trace: Tracer) -> None:
        super().__init__()
        self.trace = trace

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # FX has wrapped these two while it traces, in code that capture would refuse.
        unwrapped: dict[str, Any] = {"__call__": _orig_module_call, "__getattr__": _orig_module_getattr}
        with (
            mock.patch.multiple(torch.nn.Module, **unwrapped),
            mock.patch.object(fx._symbolic_trace, "_is_fx_tracing_flag", False),
            _compiling(False),  # The function takes the branches that it takes plainly.
            fx.traceback.preserve_node_meta(),
            # This gives backward ops the forward's lines.
            torch.autograd.set_detect_anomaly(True, check_nan=False),
            TorchTracing(lambda k, _: tensors[k]) as library,
        ):
            self.trace(library)
        return tuple(library.results)


def _compiling(flag: bool) -> Any:
    """While FX traces without this flag, a call of `torch.compile`'s on any other thread raises."""
    return mock.patch.object(torch.compiler, "_is_compiling_flag", flag)


def compile_call(
    function: Callable[..., Any], trace: Tracer, options: Options, products: Products
) -> TracedCompilation:
    """With gradients, the compilation is that of the forward graph. Raises Refusal."""
    with (
        compile_lock,  # PyTorch's tracers patch state that all threads share.
        donating_nothing(),
        gradients.like_eager(),
        # PyTorch would keep for good each op's result at each shape, and the Python source of each graph.
        mock.patch.object(FakeTensorMode, "cache", {}),
        _use_lazy_graph_module(True),
    ):
        return _compile_call(function, trace, options, products)


def _active_modes() -> tuple[torch.device, ...] | None:
    """The default devices that are set; or None if anything else expects to see each op."""
    if torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return None
    if not torch._C._len_torch_function_stack():
        return ()
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return (
        tuple(mode.device for mode in modes) if all(type(mode) is DeviceContext for mode in modes) else None
    )


def _same_modes(script: Script, modes: tuple[torch.device, ...] | None) -> str:
    """The guard. With no modes, as is usual, it calls no Python."""
    if modes != ():
        return f"{script.constant(_active_modes)}() == {script.constant(modes)}"
    stacks = (torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack)
    empty = "".join(f"not {script.constant(length)}() and " for length in stacks)
    return f"{empty}{script.constant(forward_ad)}._current_level < 0"


def _trace_on_fakes(trace: Tracer) -> tuple[Trace, TorchTracing]:
    fake, modes = FakeTensorMode(), _active_modes()

    def stand_for(_: int, tensor: torch.Tensor) -> torch.Tensor:
        script = library.session.script
        script.require(_same_modes(script, modes), "PyTorch's modes")
        if modes is None:
            raise Untraceable("it is called under forward-mode AD, or a mode that intercepts PyTorch's ops")
        return fake.from_tensor(tensor)

    with fake, TorchTracing(stand_for) as library:
        return trace(library), library


def _compile_call(
    function: Callable[..., Any], trace: Tracer, options: Options, products: Products
) -> TracedCompilation:
    traced, library = _trace_on_fakes(trace)
    tensors = [given.example for given in traced.script.inputs]
    subject = Subject(name_of(function), traced.script.labels)
    graphs: list[tuple[fx.GraphModule, CompiledGraph]] = []

    def compiler(module: fx.GraphModule, _: Any) -> CompiledGraph:
        if not graphs:
            expansions.refuse_writes(module)
        graph = compile_aten(module, options, products)
        graph.subject, graph.is_backward = subject, bool(graphs)
        graphs.append((module, graph))
        return graph

    try:
        wrapped: Callable[..., Any] = _compiling(True)(aot_module_simplified)(
            cast(fx.GraphModule, _Function(trace)),
            tensors,
            cast(Any, compiler),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )
        written = _written(graphs[0][0])
        _guard(traced, tensors, {*written, *library.changed()})
    except (Refusal, StridewiseError):
        raise
    except (Exception, Untraceable) as error:
        reason = str(error) if isinstance(error, Untraceable) else f"PyTorch's tracer raised {error!r}"
        raise Refusal(reason, definition_of(function), traced.script) from error
    forward = graphs[0][1]
    forward.listing.disjoint = True
    imported, compilation = forward.plan(tensors)
    direct = _needs_no_wrapper(library, tensors) and len(compilation.outputs) == len(library.results)
    for holds in imported.assumptions if direct else ():
        traced.script.require(f"{traced.script.constant(holds)}(({_variables(traced)}))", "a storage offset")

    def runner() -> Callable[..., Any]:
        if direct:
            link = functools.partial(compilation.link, len(forward.listing.inputs), False)
            return _direct(Observable(forward.explanation(compilation), link), written)
        forward.install(imported, compilation)
        return wrapped

    return TracedCompilation(**vars(compilation), trace=traced, runner=runner, is_direct=direct)


def _needs_no_wrapper(library: TorchTracing, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether every result is a fresh tensor, autograd has no part, and no input changed its layout."""
    inputs, results = list(library.inputs.values()), library.results
    fresh = set(map(_storage, results)) - set(map(_storage, inputs))
    has_gradients = any(
        tensor.requires_grad for tensor in (*results, *map(library.inputs.__getitem__, library.changed()))
    )
    return (
        len(fresh) == len(results)
        and not has_gradients
        and [*map(_layout, tensors)] == [*map(_layout, inputs)]
    )


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _written(module: fx.GraphModule) -> list[int]:
    inputs = module.graph.find_nodes(op="placeholder")
    copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [inputs.index(copy.args[0]) for copy in copies]


def _direct(program: Observable, changed: Sequence[int]) -> Callable[..., Any]:
    """It is generated, since passing arguments on with a star would add a twentieth to a small call."""
    tensors = ", ".join(f"x{slot}" for slot in range(len(program.explanation.labels)))
    lines = [
        f"def run({tensors}):",
        f"results = (program.observed() if WATCHERS or profiler._is_profiler_enabled else usual)({tensors})",
        *([f"bump([{', '.join(f'x{slot}' for slot in changed)}])"] if changed else []),
        "return results",
    ]
    names = {"WATCHERS": WATCHERS, "profiler": profiler, "bump": _bump_versions}
    exec("\n    ".join(lines), namespace := names | {"program": program, "usual": program.run})
    return cast(Callable[..., Any], namespace.pop("run"))


def _variables(traced: Trace) -> str:
    return "".join(f"{given.variable}, " for given in traced.script.inputs)


def _guard(traced: Trace, tensors: list[torch.Tensor], written: set[int]) -> None:
    """PyTorch's own checks of its global state and of each tensor's kind and layout; and aliasing."""
    script, variables = traced.script, _variables(traced)
    shapes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    layouts = guards.TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    script.require(f"{script.constant(guards.GlobalStateGuard().check)}()", "PyTorch's global state")
    script.require(f"{script.constant(layouts.check)}({variables})", "the layout of a tensor")
    traced.arrays.clear()
    if written:
        storages = ", ".join(f"{script.constant(_storage)}({given.variable})" for given in script.inputs)
        shared = len(set(map(_storage, tensors))) < len(tensors)
        script.require(f"len({{{storages}}}) {'<' if shared else '=='} {len(tensors)}", "what tensors share")
        if shared:
            raise Untraceable("it changes one of several tensors that share a storage")
        # Two storages may lie over the same memory, as `from_numpy` makes them.
        overlaps = overlap_test(dict(enumerate(map(span_of, tensors))), written)
        shared = overlaps(tensors)
        script.require(f"{script.constant(overlaps)}(({variables})) is {shared}", "what tensors overlap")
        if shared:
            raise Untraceable("it changes one of several tensors that overlap")
