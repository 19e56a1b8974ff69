"""Random programs over random layouts, forward and backward, against eager. `make fuzz` runs many more."""

import random

import pytest
from torch_programs import check, describe, random_program


@pytest.mark.parametrize(
    "route, seeds", [("aten", range(20)), ("jit", range(20, 40)), ("dynamo", range(40, 43))]
)
def test_random_programs(route, seeds):
    for seed in seeds:
        program = random_program(random.Random(seed), 1 + seed % 7)
        try:
            check(program, route=route)
        except Exception as error:
            error.add_note(describe(program))
            raise
