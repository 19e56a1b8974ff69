"""Runs a jitted function over the blocks of a Dask array, in worker processes that share the disk cache.

Needs: pip install "dask[array,distributed]"
"""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import stridewise as sw


@sw.jit(strict=True)
def standardize(x: np.ndarray) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True))


def main() -> None:
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=2,  # Dask's threads run blocks side by side, since kernels release the GIL.
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Its health endpoint takes any free port.
    )
    with cluster, Client(cluster):
        rows = da.random.default_rng(0).normal(3, 2, (8000, 500), chunks=(1000, -1))
        result = rows.map_blocks(standardize, dtype=rows.dtype)
        expected = (rows - rows.mean(-1, keepdims=True)) / rows.std(-1, keepdims=True)
        error = abs(result - expected).max().compute()
    assert error < 1e-12, error
    print(f"{rows.npartitions} blocks on 2 workers, within {error:.1e} of Dask's own answer")


if __name__ == "__main__":
    main()
