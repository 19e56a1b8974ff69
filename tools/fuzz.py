"""Runs random programs plainly and compiled, and compares all that a caller can see.

    python tools/fuzz.py [--library torch] [--target sm_90a+tma] [--seeds 0:5000] [--shard 1/4] [--log FILE]
    python tools/fuzz.py --show 1234 [--library ...] [--target ...]

A seed fixes a program, its arguments and its route through the compiler. Programs run in a child process,
so a crash or a hang is reported with its seed. Seeds that the log already has are skipped, so a run that
was stopped carries on. `--show` runs one seed here, and prints its smallest form that fails.
"""

from __future__ import annotations

import argparse
import faulthandler
import importlib
import json
import multiprocessing
import random
import sys
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from stridewise import targets

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

GENERATORS = {"numpy": "programs", "torch": "torch_programs"}
LENGTHS = {1: 20, 2: 25, 3: 20, 4: 14, 6: 12, 9: 7, 14: 2}
LIMITS = {600: 50, 5000: 38, 20_000: 10, 100_000: 1.5, 1_000_000: 0.5}  # Elements in an argument.
EMULATED_LIMITS = {600: 55, 5000: 35, 20_000: 9, 100_000: 1}
HANG_SECONDS = 600


class Trial(NamedTuple):
    library: str
    target: str
    seed: int


class Drawn:
    def __init__(self, trial: Trial) -> None:
        self.generator, self.target = importlib.import_module(GENERATORS[trial.library]), trial.target
        rng = random.Random(trial.seed)
        limits = EMULATED_LIMITS if trial.target.removesuffix("+tma") in targets.GPUS else LIMITS
        length, limit, self.route = (
            rng.choices(list(weights), list(weights.values()))[0]
            for weights in (LENGTHS, limits, self.generator.ROUTES)
        )
        self.strict = True
        self.program = self.generator.random_program(rng, length, limit)

    def failure(self, program: Any) -> Exception | None:
        try:
            self.generator.check(program, self.target, self.route, self.strict)
        except Exception as error:
            return error
        return None

    def judge(self) -> Exception | None:
        """What is not compiled in full must still be right."""
        error = self.failure(self.program)
        if error and "strict=True" in str(error):
            self.strict = False
            return self.failure(self.program)
        return error

    def report(self, error: Exception) -> str:
        program = self.program.shrunk(lambda simpler: type(self.failure(simpler)) is type(error))
        trace = "".join(traceback.format_exception(self.failure(program) or error, limit=-4))
        return f"{self.generator.describe(program)}\n{trace}"


def run(trial: Trial) -> dict[str, Any]:
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    start, drawn = time.process_time(), Drawn(trial)
    error = drawn.judge()
    outcome = {"verdict": "wrong", "detail": drawn.report(error)} if error else {"verdict": "right"}
    faulthandler.cancel_dump_traceback_later()
    seconds = round(time.process_time() - start, 3)
    return {"route": drawn.route, "strict": drawn.strict, "seconds": seconds, **outcome}


def outcomes(trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    """The child takes trials in order, so if it dies, the first with no outcome is the cause."""
    pending = deque(trials)
    while pending:
        child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)
        try:
            for outcome in child.map(run, list(pending)):
                yield pending.popleft()._asdict() | outcome
        except BrokenProcessPool:
            yield pending.popleft()._asdict() | {"verdict": "crashed", "detail": "the process died, or hung"}
        finally:
            child.shutdown(cancel_futures=True)


def sweep(settings: argparse.Namespace) -> int:
    part, parts = map(int, settings.shard.split("/"))
    seeds = range(*map(int, settings.seeds.split(":")))[part - 1 :: parts]
    trials = [Trial(settings.library, settings.target, seed) for seed in seeds]
    with settings.log.open("a+", buffering=1) as log:
        log.seek(0)
        verdicts = {Trial(*map(x.get, Trial._fields)): x["verdict"] for x in map(json.loads, log)}
        pending = [trial for trial in trials if verdicts.get(trial) != "right"]
        counts = Counter(right=len(trials) - len(pending))
        for outcome in tqdm(outcomes(pending), total=len(trials), initial=counts["right"], mininterval=2):
            log.write(json.dumps(outcome) + "\n")
            counts[outcome["verdict"]] += 1
            if outcome["verdict"] != "right":
                tqdm.write("seed {seed} {verdict}: {detail}".format_map(outcome))
    print(f"{settings.library} on {settings.target}:", ", ".join(f"{n} {x}" for x, n in counts.items()))
    return int(counts["right"] < len(trials))


def show(trial: Trial) -> int:
    faulthandler.enable()
    drawn = Drawn(trial)
    print(f"By the route {drawn.route!r}:\n{drawn.generator.describe(drawn.program)}", flush=True)
    error = drawn.judge()
    print(f"\nIt fails as:\n{drawn.report(error)}" if error else "\nIt is right.")
    return int(error is not None)


def main() -> int:
    names = [*targets.NAMES, *(f"{name}+tma" for name in targets.GPUS)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--library", choices=GENERATORS, default="numpy")
    parser.add_argument("--target", choices=names, default="cpu", metavar="TARGET", help="a GPU is emulated")
    parser.add_argument("--seeds", default="0:1000", help="first:stop")
    parser.add_argument("--shard", default="1/1", help="i/n runs every nth seed, from the ith")
    parser.add_argument("--log", type=Path, default=Path(".fuzz.jsonl"), help="a line for each outcome")
    parser.add_argument("--show", type=int, metavar="SEED")
    settings = parser.parse_args()
    if settings.show is not None:
        return show(Trial(settings.library, settings.target, settings.show))
    return sweep(settings)


if __name__ == "__main__":
    sys.exit(main())
