"""What an ATen graph is a graph of, in the user's terms."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._guards import TracingContext

_MEMBER = re.compile(r"(?:\._(?:modules|parameters|buffers)|\b[LG])\['([^']*)'\]")


class Subject(NamedTuple):
    """A function, the names of the values that it hands to AOTAutograd, and notes on its history."""

    name: str = "a graph"
    labels: Sequence[str] = ()
    notes: Sequence[str] = ()

    @staticmethod
    def of_frame(module: fx.GraphModule) -> Subject:
        """Of a graph that Dynamo is compiling just now."""
        context = TracingContext.try_get()
        if not context or not context.traced_code:
            return Subject()
        name = _frame_name(context)
        sources = [getattr(x, "_dynamo_source", None) for x in module.graph.find_nodes(op="placeholder")]
        labels = [_readable(source.name) if source else "a constant" for source in sources]
        notes = []
        if cause := get_metrics_context()._metrics.get("recompile_reason"):
            notes.append(
                f"{name} was compiled again, as a guard of Dynamo's failed: {_readable(_gist(cause))}"
            )
        if (end := getattr(module, "compile_subgraph_reason", None)) and end.graph_break:
            where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in end.user_stack[-1:] if frame)
            notes.append(f"the graph of {name} breaks{where}: {_gist(end.reason)}")
        return Subject(name, labels, notes)

    def label(self, source: int | str) -> str:
        if isinstance(source, str):
            return source
        return self.labels[source] if source < len(self.labels) else f"input {source}"


def sources_of(module: fx.GraphModule) -> list[int | str]:
    """For each input of an ATen graph, which of the subject's values it is, or else what to call it."""

    def source(node: fx.Node) -> int | str:
        if isinstance(description := node.meta.get("desc"), PlainAOTInput):
            return description.idx
        return "a gradient" if node.name.startswith("tangents") else "a saved tensor"

    return list(map(source, module.graph.find_nodes(op="placeholder")))


def _frame_name(context: TracingContext) -> str:
    """A model is known by its class. Dynamo wraps some callables in a function of its own, as `fn`."""
    variables = InstructionTranslator.current_tx().f_locals
    owner = variables.get("self", variables.get("fn"))
    codes = [code for code in context.traced_code if "torch/_dynamo" not in code.co_filename]
    code = (codes or context.traced_code)[0]
    if resumed := re.fullmatch(r"torch_dynamo_resume_in_(.*)_at_(\d+)", code.co_name):
        return f"{resumed[1]} from line {resumed[2]}"
    return (
        type(owner).__name__
        if isinstance(owner, nn.Module)
        else str(code.co_qualname.rpartition("<locals>.")[2])
    )


def _readable(source: str) -> str:
    """`L['self']._modules['fc']._parameters['bias']` is `self.fc.bias`."""
    return _MEMBER.sub(lambda member: "." * member[0].startswith(".") + member[1], source)


def _gist(message: str) -> str:
    """Its first line, without the number of a compilation or a guard's comment."""
    return re.sub(r"^\d+/\d+: |\s+# .*", "", message.strip().partition("\n")[0])
