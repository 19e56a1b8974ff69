"""Sweeps through IREE against NumPy: random programs over dense layouts, and the cases of dynamic axes."""

import random

import numpy as np
import pytest
from dynamic_cases import CASES
from exported import KEEP_FLOAT64, LONG, WITH_LIBM, assert_exported, assert_runs, export, load
from numpy.lib.stride_tricks import sliding_window_view
from programs import random_program
from sized import arrays_like


def dense(array):
    """With the same axis order and broadcasts, but no gaps, reversals or swapped bytes."""
    stored = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    stored = stored.astype(array.dtype.newbyteorder("="), order="K")
    return stored if stored.shape == array.shape else np.broadcast_to(stored, array.shape)


@pytest.mark.parametrize("seed", range(200 if LONG else 2))
def test_random_programs(seed):
    rng = random.Random(seed)
    source, args = random_program(rng, rng.randint(1, 10))
    args, (head, *body) = list(map(dense, args)), source.split("\n")
    copies = [f"    v{k} = v{k}.copy('K')" for k, x in enumerate(args) if x.flags.writeable]  # It may write.
    namespace = {"np": np, "sliding_window_view": sliding_window_view}
    exec("\n".join([head, *copies, *body]), namespace)
    print(source, *(f"{x.dtype} {x.shape} {x.strides}" for x in args), sep="\n")
    assert_exported(namespace["f"], *args, exact=True, gpu=seed % 4 == 0, flags=[KEEP_FLOAT64])


REFUSED = {"reversed_and_padded", "lookups", "in_place", "sorts", "spectra", "convolve", "linalg"}


@pytest.mark.skipif(not LONG, reason="a long sweep")
@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSED))
def test_a_dynamic_module_gives_numpys_answer_or_fails_the_call(name):
    function, *specs = CASES[name]
    main, served = load(export(function, *specs), KEEP_FLOAT64, WITH_LIBM), 0
    for sizes in [(1, 1), (2, 3), (7, 7), (16, 8), (40, 33), (48, 240), (138, 6), (135, 6)]:
        args = arrays_like(specs, *sizes)
        layouts = [(x, spec) for x, spec in zip(args, specs, strict=True) if isinstance(x, np.ndarray)]
        try:
            got = main(
                *(x[tuple(map(slice, s.unexpanded_shape))].transpose(s.physical_order) for x, s in layouts)
            )
        except RuntimeError as error:
            assert "FAILED_PRECONDITION" in str(error)
            continue
        assert_runs(lambda *_, got=got: got, function, *args, scale=10)
        served += 1
    assert served
