"""Random programs over random layouts, forward and backward, against eager. `make fuzz` runs many more."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch_harness import assert_close
from torch_programs import check, describe, random_program

import stridewise as sw


@pytest.mark.parametrize(
    "route, seeds", [("aten", range(20)), ("jit", range(20, 40)), ("dynamo", range(40, 43))]
)
def test_random_programs(route, seeds):
    for seed in seeds:
        program = random_program(random.Random(seed), 1 + seed % 7)
        try:
            check(program, route=route, strict=False)
        except Exception as error:
            error.add_note(describe(program))
            raise


# What they have found.


@pytest.mark.parametrize("then", [lambda y: y + 1, lambda y: y.T * 2, lambda y: y.half(), lambda y: y.T])
def test_a_layout_that_shape_inference_misses_carries_on(then):
    def function(x):
        return then(F.logsigmoid(x * x))

    x = torch.randn(4, 9).T
    assert_close(sw.jit(function, strict=True)(x), function(x))
