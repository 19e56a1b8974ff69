"""Memory rule 5: how each kind of masked access is lowered."""

import itertools
import re

import pytest

from stridewise import targets
from stridewise.codegen.emitter import emit
from stridewise.codegen.verify import instructions
from stridewise.ir.dtypes import BF16, F16, F32, F64, I8, I32, I64
from stridewise.ir.kernel import Bounds, Branch, Builder, Memory, Space
from stridewise.lower import masks
from stridewise.lower.shuffles import first_lanes

BUFFER, OTHER = Memory(Space.GLOBAL, 4, bounds=Bounds(0, 1)), Memory(Space.GLOBAL, 4)
UNIFORM_SPELLINGS = {
    "scalar": lambda flag: flag,
    "splat": lambda flag: flag.splat(8),
    "broadcast of one lane": lambda flag: flag.splat(4).shuffle([2]).splat(8),
    "broadcast of one lane of a varying mask": lambda flag: (
        (first_lanes(flag.cast(I64), 4)).shuffle([2]).splat(8)
    ),
    "shuffle of one lane of a varying mask": lambda flag: first_lanes(flag.cast(I64), 4).shuffle([2] * 8),
    "reshaped": lambda flag: flag.splat(16).shuffle(range(8)[::-1]),
    "joined": lambda flag: flag.splat(4).shuffle(range(8), flag.splat(4)),
    "combined": lambda flag: flag.splat(8) & ~flag.splat(8) | flag,
    "compared": lambda flag: flag.cast(I32).splat(8) > 0,
    "converted": lambda flag: flag.splat(8).cast(I32).bitcast(F32).cast(flag.dtype),
    "selected": lambda flag: flag.splat(8).select(flag.splat(8), False),
    "constant": lambda flag: flag.builder.vector([True] * 8, flag.dtype),
}
ACCESSES = [masks.MaskedAccess(*flags) for flags in itertools.product([False, True], repeat=3)]


def outline(block):
    """A block's accesses, the selects of what they load, and the branches around them."""
    words, loaded = [], set()
    for step in block:
        if isinstance(step, Branch):
            words.append(
                f"if ({outline(step.then)}) else ({outline(step.otherwise)})".removesuffix(" else ()")
            )
        elif step.op in ("load", "store"):
            loaded.add(step.result)
            words.append("masked " * (len(step.args) > {"load": 2, "store": 3}[step.op]) + step.op)
        elif step.op == "select" and step.args[1] in loaded:
            words.append("select")
    return ", ".join(words)


def lowered(kind, memory, make_mask, dtype=F16, target="gfx942"):
    builder = Builder("f", (I64, I64), targets.lookup(target))
    address, count = builder.parameters
    if kind == "load":
        masks.load(dtype, address, count, 8, make_mask(count), memory)
    else:
        masks.store(builder.value(0, dtype, 8), address, count, make_mask(count), memory)
    return builder.function


def ragged(count):
    return first_lanes(count, 8)


@pytest.mark.parametrize("spelling", UNIFORM_SPELLINGS)
@pytest.mark.parametrize(
    ("kind", "memory", "expected"),
    [
        ("load", BUFFER, "load, select"),
        ("load", OTHER, "if (load)"),
        ("store", BUFFER, "if (store)"),
        ("store", OTHER, "if (store)"),
    ],
)
def test_a_uniform_mask(kind, memory, expected, spelling):
    assert outline(lowered(kind, memory, lambda n: UNIFORM_SPELLINGS[spelling](n > 3)).body) == expected


@pytest.mark.parametrize(
    ("kind", "memory", "dtypes", "expected"),
    [
        ("load", BUFFER, (I8, F16, BF16), "if (masked load) else (load, select)"),
        ("load", BUFFER, (I32, F32, F64), "load, select"),
        ("load", BUFFER._replace(alignment=2), (F16,), "load, select"),  # It goes an element at a time.
        ("load", OTHER, (F16, F32), "masked load"),
        ("store", BUFFER, (F16, F32), "masked store"),
        ("store", OTHER, (F16, F32), "masked store"),
    ],
)
def test_a_mask_for_each_element(kind, memory, dtypes, expected):
    assert {outline(lowered(kind, memory, ragged, dtype).body) for dtype in dtypes} == {expected}


@pytest.mark.parametrize("kind", ["load", "store"])
def test_other_targets_get_llvms_own_masked_access_or_one_branch(kind):
    for make_mask, expected in ((ragged, (0, 1)), (lambda count: count > 3, (1, 0))):
        text = emit([lowered(kind, OTHER, make_mask, F32, "avx2")], targets.lookup("avx2"))
        assert (text.count("br i1"), text.count(f"llvm.masked.{kind}")) == expected


@pytest.mark.parametrize("access", ACCESSES, ids=repr)
def test_exactly_one_rule_applies_and_the_others_say_why_not(access):
    reasons = [rule.declines(access) for rule in masks.RULES]
    assert reasons.count(None) == 1
    untrue = ["it is a store", "it is a load"][access.stores], ["one condition", "differs"][access.uniform]
    untrue += (["is a buffer", "is not a buffer"][access.buffer],)
    assert all(reason and not re.search("|".join(untrue), reason) for reason in reasons if reason is not None)


def test_a_rule_gives_each_of_its_reasons():
    assert masks.RULES[0].declines(masks.MaskedAccess(stores=False, uniform=False, buffer=False)) == (
        "the mask differs between lanes and the memory is not a buffer"
    )


def test_permuting_the_rules_changes_nothing(monkeypatch):
    def all_lowerings():
        cases = itertools.product(("load", "store"), (BUFFER, OTHER), (ragged, lambda count: count > 3))
        return [[step.op for step in instructions(lowered(*case).body)] for case in cases]

    expected = all_lowerings()
    for rules in itertools.permutations(masks.RULES):
        monkeypatch.setattr(masks, "RULES", rules)
        assert all_lowerings() == expected
