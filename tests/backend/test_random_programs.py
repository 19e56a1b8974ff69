"""Random programs over random layouts, bit for bit against NumPy. `make fuzz` runs many more."""

import os
import random

import numpy as np
import pytest
from harness import assert_same
from programs import check_random_program

from stridewise import targets

SEEDS = range(2500 if os.environ.get("STRIDEWISE_LONG_TESTS") else 100)


@pytest.mark.parametrize("target", [name for name in ("cpu", "avx2") if targets.runs_here(name)])
def test_random_programs(target):
    for seed in SEEDS:
        check_random_program(random.Random(f"{target} {seed}"), 1 + seed % 8, target)


# What they have found.


@pytest.mark.parametrize("subscripts", ["bcde,Bcde->cBd", "bcde->db", "bcde,bcde->dcb"])
def test_a_sum_over_an_empty_axis_lies_as_numpys(subscripts):
    given = np.zeros((3, 5, 4, 2)).transpose(1, 0, 2, 3)[..., :0]
    for fresh in (False, True):

        def function(x, fresh=fresh):
            x = x + 1 if fresh else x
            return np.einsum(subscripts, *[x] * (1 + subscripts.count(","))), x.sum(-1)

        assert_same(function, given, exact=True)
