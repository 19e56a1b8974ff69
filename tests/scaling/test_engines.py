"""Jitted functions and compiled models, under the engines that spread work over processes."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import xarray as xr

import stridewise as sw

EXAMPLES = Path(__file__).parents[2] / "examples"

SCRIPT = """
import numpy as np, stridewise as sw

WEIGHTS = np.arange(700.0)

@sw.jit(strict=True)
def centred(x):
    return x - x.mean(-1, keepdims=True)

@sw.jit(strict=True)
def score(x, depth=1):
    return score(centred(x), depth - 1) if depth else (x * WEIGHTS).sum(-1)
"""
POOL = """
def count_builds():
    from stridewise.codegen import machine
    build = machine.object_code
    machine.object_code = lambda *args, **kwargs: print("built", flush=True) or build(*args, **kwargs)

if __name__ == "__main__":
    import multiprocessing, sys, warnings
    warnings.filterwarnings("ignore", "This process", DeprecationWarning)  # It forks, and has threads.
    blocks = list(np.random.default_rng(0).normal(size=(8, 300, 700)))
    if sys.argv[1] == "fork":
        centred(blocks[0])  # So that the children inherit a pool whose threads they lack.
    with multiprocessing.get_context(sys.argv[1]).Pool(3, count_builds) as pool:
        results = pool.map(score, blocks, 1)
    expected = [(x - x.mean(-1, keepdims=True)) @ WEIGHTS for x in blocks]
    np.testing.assert_allclose(results, expected, atol=1e-8)
"""


def python(*args, stdin=b"", **environment):
    done = subprocess.run(
        [sys.executable, *args], input=stdin, env=os.environ | environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_workers_fill_one_cache_together(method, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT + POOL)
    settings = {"STRIDEWISE_CACHE_DIR": str(tmp_path / "cache"), "STRIDEWISE_NUM_THREADS": "2"}
    assert b"built" in python(script, method, **settings)
    assert python(script, method, **settings) == b""
    assert all(len(entry.suffixes) == 1 for entry in tmp_path.glob("cache/*/*"))  # Nothing is half written.


def test_cloudpickle_sends_a_scripts_function_by_value():
    dump = "import cloudpickle, pickle, sys; assert pickle.loads(pickle.dumps(score)) is score\n"
    score = pickle.loads(python("-c", f"{SCRIPT}{dump}cloudpickle.dump(score, sys.stdout.buffer)"))
    x = np.random.default_rng(0).normal(size=(5, 700))
    assert score.options.strict and score.__name__ == "score"
    np.testing.assert_allclose(score(x), (x - x.mean(-1, keepdims=True)) @ np.arange(700), atol=1e-8)


def test_cloudpickle_sends_a_closure_by_value_and_a_librarys_function_by_name():
    shift = np.float32([1, 2, 3])
    function = sw.jit(lambda x: sw.nn.softmax(x + shift), strict=True)
    before = function(np.zeros(3, "f"))
    np.testing.assert_array_equal(pickle.loads(cloudpickle.dumps(function))(np.zeros(3, "f")), before)
    assert pickle.loads(cloudpickle.dumps(anomaly)) is anomaly


@sw.jit(strict=True)
def anomaly(series, scale):
    return (series - series.mean(-1, keepdims=True)) / scale[..., None]


@pytest.mark.parametrize("chunks", [None, {"y": 3}])
def test_xarray_apply_ufunc(chunks):
    """xarray moves the core axis last and inserts the missing ones, so the blocks are far from contiguous."""
    field = xr.DataArray(np.random.default_rng(0).normal(size=(40, 7, 9)), dims=("time", "y", "x"))
    scale = xr.DataArray(np.arange(1.0, 10.0), dims="x")
    result = xr.apply_ufunc(
        anomaly,
        field.chunk(chunks) if chunks else field,
        scale,
        input_core_dims=[["time"], []],
        output_core_dims=[["time"]],
        dask="parallelized",
    )
    xr.testing.assert_allclose(result.transpose(*field.dims), (field - field.mean("time")) / scale)


def test_dask_map_blocks_on_a_cluster():
    assert python(EXAMPLES / "with_dask.py").startswith(b"8 blocks on 2 workers")


def test_distributed_data_parallel_gives_eagers_gradients():
    output = python(EXAMPLES / "with_ddp.py")
    assert output.count(b"with eager's gradients") == 3 and b"into 2 compiled graphs" in output


@pytest.mark.skipif(not os.environ.get("STRIDEWISE_LONG_TESTS"), reason="it compiles many graphs")
def test_distributed_data_parallel_with_buffers_and_new_sizes(tmp_path):
    assert int(python(Path(__file__).with_name("ranks.py"), (tmp_path / "store").as_uri())) >= 4
