"""Sweeps through IREE against NumPy: random programs over dense layouts, and the cases of dynamic axes."""

import random
import warnings
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from dynamic_cases import CASES
from exported import KEEP_FLOAT64, LONG, WITH_LIBM, assert_runs, export, load, physical
from growth import is_float
from harness import assert_equal
from programs import NAMESPACE, describe, random_program
from sized import arrays_like

import stridewise as sw

pytestmark = pytest.mark.skipif(not LONG, reason="long sweeps")


def dense(array):
    """With the same axis order and broadcasts, but no gaps, reversals or swapped bytes."""
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    stored = stored.astype(array.dtype.newbyteorder("="), order="K")
    if is_float(stored.dtype):
        stored[abs(stored) < ml_dtypes.finfo(stored.dtype).smallest_normal] *= 0  # As IREE reads them.
    return stored if stored.shape == array.shape else np.broadcast_to(stored, array.shape)


IREE_FAULTS = {
    101: "it copies between overlapping ranges of one buffer",
    134: "its compiler gives up in a fixed-point pipeline",
    191: "it drops a rounding to bfloat16 that is widened again",
}


@pytest.mark.parametrize("seed", range(200))
def test_random_programs(seed, request):
    if seed in IREE_FAULTS:
        request.applymarker(pytest.mark.xfail(reason=IREE_FAULTS[seed]))
    rng = random.Random(seed)
    program = random_program(rng, rng.randint(1, 10))
    args = [dense(x) if isinstance(x, np.ndarray) else x for x in program.args]
    copies = [f"v{k} = v{k}.copy('K')" for k, x in enumerate(args) if np.ndim(x) and x.flags.writeable]
    program = replace(program, args=args, lines=(*copies, *program.lines))  # It may write to them.
    print(describe(program))
    try:
        text = export(program.function(NAMESPACE | {"nn": sw.nn}), *args)
    except sw.StridewiseError as error:
        assert "which runs in its own library" in str(error) or "a write to" in str(error)
        pytest.skip(str(error))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        exact, rough = ([np.array(x, order="C") for x in side] for side in program.function(NAMESPACE)(*args))
    got = load(text, KEEP_FLOAT64, WITH_LIBM)(*(physical(x) for x in args if isinstance(x, np.ndarray)))
    assert_equal(got[: len(exact)], exact)  # IREE fuses multiplies and adds, so the last bit may differ.
    assert_equal(got[len(exact) :], rough, scale=20)


REFUSED = {"reversed_and_padded", "lookups", "in_place", "sorts", "spectra", "convolve", "linalg"}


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
