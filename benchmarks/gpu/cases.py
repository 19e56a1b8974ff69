"""What the GPU suite runs: contenders, dtypes, sizes and workloads."""

from benchmarks import workloads
from benchmarks.workloads import Workload

OURS, OUR_BACKEND, WITH_TMA, WITHOUT_TMA = "stridewise", "sw-backend", "sw-tma", "sw-no-tma"
CONTENDERS = ("eager", "inductor", OUR_BACKEND, OURS, WITH_TMA, WITHOUT_TMA)
DTYPES = ("float32", "bfloat16")
REHEARSAL_VARIABLE = "STRIDEWISE_BENCH_REHEARSAL"

# Even in bfloat16, a large array is several times the size of an H100's L2 cache.
SIZES = workloads.SIZES | {"large": (24_400, 4096), "long": (384, 1 << 18)}
WORKLOADS = workloads.WORKLOADS | {"softmax": Workload("softmax", lambda d, r, c: (d.normal(r, c),))}

LONG_ROWS = ("softmax", "layer_norm", "residual_rms_norm", "cross_entropy")
# The first two are bound by arithmetic, and the third must read its input twice.
NOT_AT_COPY_SPEED = ("haversine", "nearest_centroid", "column_normalise")
_WITHOUT_FLOAT32 = ("haversine", "rgb_to_grey")

# In bfloat16: rows, depth and columns. All but the first are linear + bias + GELU + residual.
SQUARE = "square"
PRODUCTS = {
    SQUARE: (4096, 4096, 4096),
    "linear-bert": (16_384, 768, 3072),
    "linear-gpt2-xl": (8192, 1600, 6400),
    "linear-7b": (4096, 4096, 16_384),
    "linear-decode": (32, 4096, 16_384),
}
PRODUCT_CONTENDERS = ("eager", "inductor", OURS)


def is_case(workload: str, size: str, dtype: str, contender: str) -> bool:
    if size == "long" and workload not in LONG_ROWS:
        return False
    if contender in (WITH_TMA, WITHOUT_TMA) and size == "small":
        return False
    return dtype == "float32" or workload not in _WITHOUT_FLOAT32
