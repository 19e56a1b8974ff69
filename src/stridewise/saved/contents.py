"""What a file holds: a program's arguments and options, and a trace for each range of sizes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.dispatch.arguments import Arguments
from stridewise.dispatch.blanks import Attempt
from stridewise.dispatch.cases import Case
from stridewise.dispatch.hosts import NUMPY, tensor_host
from stridewise.errors import DeviceError, StridewiseError
from stridewise.explanation.parts import Explanation
from stridewise.frontend.capture.library import Output
from stridewise.frontend.capture.script import Script
from stridewise.frontend.capture.session import Refusal, Trace
from stridewise.ir.encoding import Unencodable
from stridewise.ir.graph import Failure
from stridewise.options import Options
from stridewise.runtime import kernels
from stridewise.saved import archive, values
from stridewise.saved.scripts import ScriptDecoder, ScriptEncoder
from stridewise.schedule.launch import Launch

MLIR, MAX_BYTES_FOR_MLIR = "module.mlir", 1 << 20  # A module spells out every captured array again.


@dataclasses.dataclass
class Contents:
    """The first attempt is the trace for typical sizes."""

    name: str
    options: Options
    arity: int
    arguments: Arguments
    attempts: Sequence[Attempt]

    @property
    def principal(self) -> Trace:
        trace = self.attempts[0].outcome
        assert isinstance(trace, Trace)
        return trace

    def cases(self) -> tuple[Case, ...]:
        traces = [each.outcome for each in self.attempts if isinstance(each.outcome, Trace)]
        return tuple(Case(self.name, trace, self.arity, self.options) for trace in traces)

    def explanation(self) -> Explanation:
        """Of the plan for typical sizes."""
        host, trace = NUMPY, self.principal
        if trace.place:
            from stridewise.saved import tensors

            host = tensor_host(tensors.require_device(trace.place))
        case = Case(self.name, trace, self.arity, self.options)
        return case.explanation(self.attempts[0].sizes, host)


def write(path: str | os.PathLike[str], contents: Contents, mlir: Callable[[], str]) -> None:
    """Raises Unencodable. A CPU's kernels for typical sizes ride along, to spare the loader LLVM's time."""
    document, members = _encoded(contents)
    if sum(map(len, members.values())) <= MAX_BYTES_FOR_MLIR:
        with contextlib.suppress(StridewiseError):
            members[MLIR] = mlir().encode()
    compilation = contents.explanation().compilation
    target = compilation.target
    launches = [] if target.gpu else [step for step in compilation.steps if isinstance(step, Launch)]
    for schedule in {launch.schedule for launch in launches}:
        members[kernels.code_name(schedule, target)] = kernels.object_code(schedule, target)
    archive.write(path, document, dict(sorted(members.items())))


def _encoded(contents: Contents) -> tuple[dict[str, Any], dict[str, Any]]:
    """The document, and the members that it refers to."""
    place, arguments = contents.principal.place, contents.arguments
    encoder, ignored = values.Encoder(), frozenset[str]()
    if place:
        from stridewise.saved import tensors

        encoder, ignored = tensors.Encoder(), tensors.IGNORED_GUARDS

    def attempt(each: Attempt) -> dict[str, Any]:
        data, trace = {"sizes": each.sizes, "symbols": encoder.symbols(each.symbols)}, each.outcome
        if isinstance(trace, Refusal):
            return data | {"failure": encoder.value(_failure_of(trace))}
        try:
            return data | encoded(trace)
        except Unencodable as error:
            if trace is contents.principal:
                raise
            return data | {"failure": encoder.value(Failure(StridewiseError, f"{error}, at these sizes"))}

    def encoded(trace: Trace) -> dict[str, Any]:
        return {
            "graph": encoder.graph(trace.graph, [output.memory for output in trace.outputs]),
            "conversions": [encoder.value(output.convert) for output in trace.outputs],
            "script": ScriptEncoder(trace, contents.arity, encoder, ignored).encode(),
            "layouts": encoder.value(tuple(trace.layouts.items())),
        }

    document = {
        "name": contents.name,
        "options": dataclasses.asdict(contents.options),
        "tensors": place,
        "arity": contents.arity,
        "arguments": {
            "symbols": encoder.symbols(arguments.symbols),
            "layouts": encoder.value(arguments.layouts),
        },
        "traces": list(map(attempt, contents.attempts)),
    }
    return document, encoder.members


def _failure_of(refusal: Refusal) -> Failure:
    """What a call raises at sizes for which the function raised, or could not be traced."""
    if refusal.raised:
        assert isinstance(refusal.__cause__, Exception)
        place = f"{refusal.origin}: " if refusal.origin else ""
        return Failure(type(refusal.__cause__), f"{place}{refusal.__cause__}")
    return Failure(StridewiseError, f"{refusal}, so these sizes could not be compiled")


def read(path: str | os.PathLike[str]) -> tuple[Contents, dict[str, bytes]]:
    """With the members that only ride along: machine code, and MLIR."""
    document, members = archive.read(path)
    extras = {name: each for name, each in members.items() if not name.startswith(values.ARRAYS)}
    try:
        return _decoded(document, members), extras
    except DeviceError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, StridewiseError) as error:
        raise StridewiseError(
            f"{os.fspath(path)} holds something that this release does not know ({error!r}). If a newer "
            "Stridewise or NumPy saved it, upgrade to load it."
        ) from error


def _decoded(document: dict[str, Any], members: dict[str, bytes]) -> Contents:
    decoder, place = values.Decoder(members), document["tensors"]
    if place:
        from stridewise.saved import tensors

        decoder = tensors.Decoder(members)
    symbols = decoder.symbols(document["arguments"]["symbols"])
    arguments = Arguments(decoder.value(document["arguments"]["layouts"]), symbols)

    def attempt(data: dict[str, Any]) -> Attempt:
        sizes, symbols = tuple(map(int, data["sizes"])), decoder.symbols(data["symbols"])
        if "failure" in data:
            error, message = decoder.value(data["failure"])
            refusal = Refusal(message, None, Script(), raised=True)
            refusal.__cause__ = error(message)
            return Attempt(sizes, symbols, refusal)
        graph, memories = decoder.graph(data["graph"])
        outputs = list(map(Output, memories, decoder.value(data["conversions"])))
        script, result = ScriptDecoder(decoder).decode(data["script"], len(sizes))
        layouts = dict(decoder.value(data["layouts"]))
        return Attempt(sizes, symbols, Trace(graph, script, outputs, result, [], layouts, place))

    attempts, options = list(map(attempt, document["traces"])), Options.parse(document["options"])
    return Contents(str(document["name"]), options, int(document["arity"]), arguments, attempts)
