"""The GPU suite's figures as Markdown: the targets first, then every case."""

import statistics
from collections.abc import Iterable

from benchmarks.gpu import cases
from benchmarks.gpu.cases import OUR_BACKEND, OURS, WITH_TMA, WITHOUT_TMA
from benchmarks.harness import markdown
from benchmarks.harness.markdown import MISSING, duration, met, ratio, times
from benchmarks.harness.records import Run

_METHOD = (
    f"A time is the median over batches of calls, from an idle device to an idle device. `{OURS}` is "
    f"`sw.jit`, and `{OUR_BACKEND}` is our `torch.compile` backend. Traffic is inputs plus results."
)
_RACERS = ("eager", "inductor", OUR_BACKEND, OURS)

Case = tuple[str, str, str]  # A dtype, a workload and a size.


class _Figures:
    def __init__(self, run: Run) -> None:
        self._figures = {(r.contender, r.job, r.workload, r.size): r.figures for r in run.records}
        self.cases = list(dict.fromkeys(key[1:] for key in self._figures if key[1] in cases.DTYPES))
        self.bandwidth = self.get("eager", ("copy", "", ""), "bandwidth")

    def get(self, contender: str, case: Case, figure: str = "seconds") -> float | None:
        return self._figures.get((contender, *case), {}).get(figure)

    def of_size(self, *sizes: str) -> list[Case]:
        return [case for case in self.cases if case[2] in sizes]

    def speed_up(self, case: Case, ours: str = OURS, over: str = "inductor") -> float | None:
        return ratio(self.get(over, case), self.get(ours, case))

    def share_of_copy(self, case: Case) -> float | None:
        return ratio(ratio(self.get(OURS, case, "traffic"), self.get(OURS, case)), self.bandwidth)


def _known(figures: Iterable[float | None]) -> list[float]:
    return [figure for figure in figures if figure is not None]


def _mean(figures: Iterable[float | None]) -> float | None:
    return statistics.geometric_mean(known) if (known := _known(figures)) else None


def _least(figures: Iterable[float | None]) -> float | None:
    return min(_known(figures), default=None)


def _percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.0%}"


def _targets(found: _Figures) -> str:
    large = found.of_size("large")
    share = _least(found.share_of_copy(case) for case in large if case[1] not in cases.NOT_AT_COPY_SPEED)
    host = _mean(found.get(OURS, case, "host") for case in found.of_size("small"))
    first = _mean(found.speed_up(("first", workload, "")) for workload in cases.WORKLOADS)
    layers = [_product(name) for name in cases.PRODUCTS if name != cases.SQUARE]
    speed_ups = {
        "Large, over Inductor, at worst": (_least(map(found.speed_up, large)), 1),
        "Rows of 256K columns, over Inductor": (_mean(map(found.speed_up, found.of_size("long"))), 1.5),
        "Wall time, over Inductor": (
            _mean(map(found.speed_up, found.of_size("small", "medium", "large"))),
            2,
        ),
        "First call, over Inductor": (first, 5),
        "Square product, over cuBLAS": (found.speed_up(_product(cases.SQUARE), over="eager"), 0.9),
        "Fused linear layers, over Inductor, at worst": (_least(map(found.speed_up, layers)), 1),
    }
    rows = [
        ["Large, of copy bandwidth, at worst", "90%", _percent(share), met(share, 0.9)],
        *([name, times(goal), times(x), met(x, goal)] for name, (x, goal) in speed_ups.items()),
        ["Host cost of a call", "6 us", duration(host), met(host, most=6e-6)],
    ]
    return markdown.table(["Measure", "Target", "Found", "Met"], rows)


def _races(found: _Figures, size: str) -> str:
    def last(case: Case) -> str:
        small = size == "small"
        return duration(found.get(OURS, case, "host")) if small else _percent(found.share_of_copy(case))

    rows = [
        [
            _name(case),
            *(duration(found.get(x, case)) for x in _RACERS),
            times(found.speed_up(case)),
            last(case),
        ]
        for case in found.of_size(size)
    ]
    return markdown.table(["", *_RACERS, "over Inductor", "host" if size == "small" else "of copy"], rows)


def _tma(found: _Figures) -> str:
    rows = [
        [
            f"{_name(case)}, {case[2]}",
            *(duration(found.get(x, case)) for x in (WITHOUT_TMA, WITH_TMA)),
            times(found.speed_up(case, WITH_TMA, WITHOUT_TMA)),
        ]
        for case in found.cases
        if found.get(WITH_TMA, case, "tma operands")
    ]
    return markdown.table(["", "plain loads", "TMA", "speed-up"], rows)


def _product(name: str) -> Case:
    return "product", name, ""


def _products(found: _Figures) -> str:
    rows = [
        [
            f"{name}, {'x'.join(map(str, shape))}",
            *(duration(found.get(x, _product(name))) for x in cases.PRODUCT_CONTENDERS),
            f"{rate / 1e12:,.0f}",
        ]
        for name, shape in cases.PRODUCTS.items()
        if (rate := found.get(OURS, _product(name), "flop/s"))
    ]
    return markdown.table(["", *cases.PRODUCT_CONTENDERS, "our TFLOP/s"], rows)


def _name(case: Case) -> str:
    return f"{case[1]}, {case[0]}"


def render(device: str, run: Run) -> str:
    found = _Figures(run)
    copy = MISSING if found.bandwidth is None else f"{found.bandwidth / 1e9:,.0f} GB/s"
    blocks = [*markdown.heading(f"Stridewise on {device}", run), f"{_METHOD} A copy moves {copy}."]
    blocks += ["## Targets", "Geometric means, unless stated.", _targets(found)]
    for size in filter(found.of_size, cases.SIZES):
        mean = times(_mean(map(found.speed_up, found.of_size(size))))
        blocks += [f"## {size.capitalize()}: {cases.SIZES[size]}, {mean} Inductor", _races(found, size)]
    blocks += ["## Matrix products in bfloat16", _products(found)]
    return "\n\n".join([*blocks, "## TMA, where an operand is eligible", _tma(found)])
