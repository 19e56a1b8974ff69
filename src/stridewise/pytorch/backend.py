"""The backend behind `torch.compile(backend="stridewise")`.

AOTAutograd turns Dynamo's graph into functional ATen graphs, forward and backward. Its disk cache holds
their Listings, so that a warm start skips it; kernels come from our own cache.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.schemas import MutationType, OutputType, SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._subclasses import FakeTensor

from stridewise.errors import Untraceable
from stridewise.explanation.text import LOG
from stridewise.frontend import torch as frontend
from stridewise.options import Options
from stridewise.pytorch import aliasing, eager, expansions, gradients
from stridewise.pytorch.compiled import CompiledGraph, donating_nothing
from stridewise.pytorch.subject import Subject
from stridewise.runtime import disk

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_WORTH_CACHING = 64  # Nodes. Making a key imports most of Inductor, which takes longer than tracing fewer.
_PLAIN_INPUTS = (torch.Tensor, torch.nn.Parameter, torch.SymInt, int)  # Compiled autograd passes a list.
_SUBJECT = contextvars.ContextVar[Subject]("the frame being compiled")


class CachedGraph(CompiledGraph, OutputCode):  # type: ignore[misc]
    """A CompiledGraph in the form that AOTAutograd's cache stores."""

    def prepare_for_serialization(self) -> None:
        self.variants = []

    def post_compile(self, *_: Any) -> None:
        """The first call plans. An entry may have been stored by another function with the same graph."""
        self.subject = _SUBJECT.get(self.subject)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. A `mode` tunes Inductor, and means nothing here."""
    parsed, subject = Options.parse(options or {}), Subject.of_frame(module)
    for note in subject.notes:
        LOG.info("%s", note)
    if problem := eager.obstacle(module):
        return eager.uncompiled(module, problem, parsed)

    expansions.simplify(module)
    unwrapped: list[CachedGraph] = []

    def compiler(is_backward: bool) -> SerializableAOTDispatchCompiler:
        def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> CachedGraph:
            if not is_backward:
                expansions.refuse_writes(graph)
            compiled = CachedGraph(graph, parsed)
            compiled.subject, compiled.is_backward = subject, is_backward
            compiled.listing.guarded = not is_backward  # Hooks on saved tensors may change their strides.
            is_whole = not is_backward and len(inputs) == len(example_inputs)
            if is_whole and _needs_no_wrapper(module, example_inputs):
                unwrapped.append(compiled)
            return compiled

        return SerializableAOTDispatchCompiler(CachedGraph, compile_graph)

    compile_module = aot_autograd(
        fw_compiler=compiler(is_backward=False),
        bw_compiler=compiler(is_backward=True),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    is_foreseen = aliasing.foreseen_test(module, example_inputs)
    outer = _SUBJECT.set(subject)
    try:
        with _own_cache(parsed, _should_cache(module.graph)), donating_nothing(), gradients.like_eager():
            compiled = compile_module(module, example_inputs)
    except Untraceable:
        return eager.uncompiled(module, "a graph changes a tensor through an expansion of it", parsed)
    finally:
        _SUBJECT.reset(outer)
    if unwrapped:
        run = unwrapped[0].__call__
        return lambda *inputs: run([*inputs])
    return aliasing.guarded(compiled, is_foreseen, module, parsed) if is_foreseen else compiled


def _needs_no_wrapper(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether the graph being compiled only takes plain tensors to fresh ones, with no part for autograd.
    AOTAutograd's wrappers then have nothing to do, at a fifth of the cost of a small call."""
    context = TracingContext.try_get()
    if not context or not (meta := context.fw_metadata) or context.fakify_first_call:
        return False
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return (
        all(type(x) in _PLAIN_INPUTS for x in inputs)
        and all(type(x) is FakeTensor and not x.requires_grad for x in results)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        and not (torch._C._is_any_autocast_enabled() or meta.tokens or meta.grad_enabled_mutation is not None)
        and all(x.mutation_type is MutationType.NOT_MUTATED for x in meta.input_info)
        and all(x.output_type is OutputType.non_alias and not x.dynamic_dims for x in meta.output_info)
    )


def _should_cache(graph: fx.Graph) -> bool:
    # An entry would forget that it is specialised on a varying float's value, and serve for other values.
    floats = any(type(node.meta.get("example_value")) is torch.SymFloat for node in graph.nodes)
    return aot_config.enable_autograd_cache and len(graph.nodes) >= _WORTH_CACHING and not floats


@contextlib.contextmanager
def _own_cache(options: Options, enabled: bool) -> Iterator[None]:
    """Keep AOTAutograd's cache entries in our directory, under keys that no other backend would use."""
    tag = f"{torch.compiler.config.cache_key_tag} stridewise {_front_end_identity()} {options}"
    outer = os.environ.get(_CACHE_VARIABLE)
    with disk.graphs_folder() as folder:
        settings = {
            "enable_autograd_cache": enabled and folder is not None,
            "bundled_autograd_cache": True,
            "force_non_lazy_backward_lowering": True,  # Recording is cheap, and an entry needs both graphs.
        }
        try:
            if folder:
                os.environ[_CACHE_VARIABLE] = str(folder)
            with aot_config.patch(settings), torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
                yield
        finally:
            os.environ.pop(_CACHE_VARIABLE, None)
            if outer is not None:
                os.environ[_CACHE_VARIABLE] = outer


@functools.cache
def _front_end_identity() -> str:
    """Changes whenever the code that makes or holds a Listing does."""
    files = [*Path(frontend.__file__).parent.glob("*.py*"), *Path(__file__).parent.glob("*.py*")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()
