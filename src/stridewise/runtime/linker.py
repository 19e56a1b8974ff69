"""Links a compiled program into one callable: generated Python that makes arrays and views, calls
libraries and native segments, and drops each value after its last use.

With symbolic sizes it begins `sized = bind(x0, x3)`, which checks the guards and works out, once for
each set of sizes, the segments' tables and every shape that the Python needs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from stridewise.fusion.nest import Buffer
from stridewise.ir import sizes
from stridewise.ir.graph import Node
from stridewise.runtime.arrays import Arrays, Recipe
from stridewise.runtime.native import as_words, runtime
from stridewise.runtime.probe import Probe
from stridewise.runtime.segments import Key, Segment, is_scalar, keys_of, layout_of
from stridewise.schedule.launch import Launch
from stridewise.targets import Target

_MAX_BOUND_SIZES = 64
_SEGMENT_BYTES = 16 << 20  # A segment makes its arrays first and frees none, so a model's is kept short.


def _root(memory: Node) -> Node:
    while memory.op == "alias":
        memory = memory.args[0]
    return memory


def _runs(steps: Sequence[Launch | Node], most_bytes: float) -> list[list[Launch | Node]]:
    """Each call alone, and consecutive launches together until they have moved `most_bytes`."""
    runs: list[list[Launch | Node]] = []
    moved = math.inf
    for step in steps:
        if isinstance(step, Node) or moved >= most_bytes:
            runs.append([])
            moved = 0
        runs[-1].append(step)
        moved += math.inf if isinstance(step, Node) else sizes.hint(step.traffic)
    return runs


def _used_by(run: Sequence[Launch | Node]) -> dict[Key, None]:
    if isinstance(run[0], Node):
        return dict.fromkeys(map(_root, run[0].args))
    return dict.fromkeys(key for step in run if isinstance(step, Launch) for key in keys_of(step))


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)


class Linker:
    def __init__(self, target: Target, arrays: Arrays, symbols: sizes.Symbols | None) -> None:
        self._target = target
        self._arrays = arrays
        self._symbols = symbols if symbols and symbols.slots else None
        self._namespace: dict[str, Any] = {}
        self._lines: list[str] = []
        self._names: dict[Key, str] = {}
        self._sized: dict[Any, int] = {}  # What `bind` works out, after the tables.
        self._words: list[int] = []  # The tables that hold a symbolic size.

    def link(
        self,
        steps: Sequence[Launch | Node],
        outputs: Sequence[Node],
        inputs: int,
        boxed: bool,
        probe: Probe | None = None,
    ) -> Callable[..., Any]:
        """A function from the inputs to a tuple of the outputs. A boxed one takes a list, and empties it."""
        runs = _runs(steps, 0 if probe else _SEGMENT_BYTES if boxed else math.inf)
        used = [_used_by(run) for run in runs]
        last_use = {key: number for number, keys in enumerate([*used, map(_root, outputs)]) for key in keys}
        numbers = {key.attr for key in last_use if is_scalar(key)}  # A kernel may read a tensor as a number.
        results: dict[Node, list[Node]] = {}
        for key in last_use:
            if isinstance(key, Node) and key.op == "result":
                results.setdefault(key.args[0], []).append(key)
        self._order: dict[Key, int] = {node: position for position, node in enumerate(outputs)}
        parameters = [f"x{slot}" for slot in range(inputs)]
        if probe:
            self._lines.append(self._apply((probe.begin, ()), *parameters))
        for number, run in enumerate(runs):
            start = len(self._lines)
            if isinstance(run[0], Node):
                self._call(run[0], results.get(run[0], ()))
            else:
                local = {key for key in used[number] if last_use[key] == number}
                self._segment([step for step in run if isinstance(step, Launch)], used[number], local)
            if probe:
                keys = [*run[0].args, *results.get(run[0], ())] if isinstance(run[0], Node) else used[number]
                self._show(probe, number, start, keys)
            dead = [key for key in used[number] if last_use[key] == number < len(runs) - 1]
            dead = [key for key in dead if key in self._names or (boxed and _is_argument(key, numbers))]
            self._lines += [f"del {_listed(map(self._spell, dead))}"] if dead else []
        return self._define(_listed(parameters), _listed(map(self._spell, outputs)), boxed)

    def _show(self, probe: Probe, number: int, start: int, keys: Iterable[Key]) -> None:
        """Put the lines from `start` inside the probe's step, and then show it what they used and made."""
        self._lines[start:] = [
            f"with {self._apply((probe.step, (number,)))}:",
            *(f"    {line}" for line in self._lines[start:]),
        ]
        visible = [key for key in keys if key in self._names or isinstance(key, Node)]
        values = _listed(f"{self._constant(key)}: {self._spell(key)}" for key in visible)
        self._lines.append(f"{self._constant(probe.saw)}({number}, {{{values}}})")

    def _define(self, parameters: str, results: str, boxed: bool) -> Callable[..., Any]:
        if not boxed and not self._symbols and self._lines == [f"({results}) = k0({parameters})"]:
            return cast(Callable[..., Any], self._namespace["k0"])
        start = [f"({parameters}) = inputs"] if boxed else []
        if self._symbols:
            start.append(
                f"sized = {self._constant(self._binder(self._symbols))}({_listed(self._symbols.slots)})"
            )
        lines = [*start, *["inputs.clear()"] * boxed, *self._lines, f"return ({results})"]
        exec("\n    ".join([f"def run({'inputs' if boxed else parameters}):", *lines]), self._namespace)
        return cast(Callable[..., Any], self._namespace.pop("run"))

    def _binder(self, symbols: sizes.Symbols) -> Callable[..., tuple[Any, ...]]:
        varying = {place: word for place, word in enumerate(self._words) if not sizes.is_static(word)}
        distinct = {word: number for number, word in enumerate(dict.fromkeys(varying.values()))}
        places = np.array(list(varying), int)
        sources = np.array([distinct[word] for word in varying.values()], int)
        template = as_words([0 if place in varying else word for place, word in enumerate(self._words)])
        evaluate = symbols.evaluator([tuple(distinct), *self._sized])

        @functools.lru_cache(maxsize=_MAX_BOUND_SIZES)
        def bind(*given: int) -> tuple[Any, ...]:
            words, *values = evaluate(*given)
            tables = template.copy()
            tables[places] = np.array(words, np.int64)[sources]
            return tables, *values

        return bind

    def _constant(self, value: Any) -> str:
        if not sizes.is_static(value):
            return f"sized[{self._sized.setdefault(value, len(self._sized) + 1)}]"
        name = f"k{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def _apply(self, recipe: Recipe, *first: str) -> str:
        return f"{self._constant(recipe[0])}({_listed([*first, *map(self._constant, recipe[1])])})"

    def _new_name(self, key: Key) -> str:
        return self._names.setdefault(key, f"m{len(self._names)}")

    def _spell(self, key: Key) -> str:
        if key in self._names or isinstance(key, Buffer):
            return self._names[key]
        if key.op == "alias":
            return self._apply(self._arrays.view(key.attr), self._spell(key.args[0]))
        if key.op == "buffer":  # It is empty or undefined, so no kernel has made it.
            self._segment([], [key], set())
            return self._names[key]
        if key.op in ("constant", "iota"):
            return self._constant(key.attr if key.op == "constant" else key.attr.constant)
        return f"x{key.attr}"

    def _call(self, call: Node, results: Iterable[Node]) -> None:
        line = self._apply((call.attr.function, ()), *map(self._spell, call.args))
        match [(self._new_name(result), result.attr) for result in results]:
            case [(name, number)]:
                self._lines.append(f"{name} = {line}[{number}]")
            case named:
                self._lines += [
                    f"results = {line}",
                    *(f"{name} = results[{k}]" for name, k in named),
                    "del results",
                ]

    def _segment(self, launches: list[Launch], used: Iterable[Key], dying: set[Key]) -> None:
        segment = Segment(launches, [], [], [])
        for key in used:
            if key in self._names or (isinstance(key, Node) and key.op != "buffer"):
                segment.inputs.append(key)
            elif isinstance(key, Buffer) and key in dying:
                segment.temporaries.append(key)
            elif recipe := self._arrays.new(layout_of(key)):
                self._lines.append(f"{self._new_name(key)} = {self._apply(recipe)}")
                segment.inputs.append(key)
                segment.fresh.append(key)
            else:
                segment.made.append(key)
        if launches or segment.made:
            self._run(segment)

    def _run(self, segment: Segment) -> None:
        # In the program's own order, a lone segment is the whole program.
        segment.inputs.sort(
            key=lambda key: key.attr if isinstance(key, Node) and key not in self._names else -1
        )
        segment.made.sort(key=lambda key: self._order.get(key, -1))
        needs: list[Any] = []
        words, tables = self._table(segment.table(self._target, self._arrays, needs))
        launch = runtime().builtin("launch", words, needs)
        call = self._apply((launch, ()), *tables, *map(self._spell, segment.inputs))
        self._lines.append(f"({_listed(map(self._new_name, segment.made))}) = {call}")

    def _table(self, words: list[int]) -> tuple[list[int], list[str]]:
        """What to bind a launcher to, and what to pass it before its own arguments."""
        if sizes.is_static(tuple(words)):
            return words, []
        self._words += words
        return [~(len(self._words) - len(words))], ["sized[0]"]


def _is_argument(key: Key, but_not: set[int]) -> bool:
    return isinstance(key, Node) and key.op == "argument" and key.attr not in but_not
