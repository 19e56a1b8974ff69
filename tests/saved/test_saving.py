"""`Program.save` and `load`."""

import collections
import dataclasses
import json
import math
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from dynamic_cases import CODES, LINE, PLANE, ROWS, looks_up, validates
from harness import assert_equal, target_options
from sized import array_like, arrays_like, assert_runs_as, reloaded

import stridewise as sw
from stridewise import TensorSpec, targets
from stridewise.codegen import machine
from stridewise.runtime import kernels
from stridewise.saved import archive

X = array_like(ROWS, 5)
WEIGHTS = np.arange(6.0)
SCALE = 2.0
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Settings:
    rate: float


def normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * WEIGHTS * SCALE


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.sw"


@pytest.fixture
def saved(path):
    sw.compile(normalised, ROWS).save(path)
    return path


def rewritten(path, change):
    """Change a file's document, and seal it again."""
    document, members = archive.read(path)
    archive.write(path, change(document) or document, members)


def test_another_process_runs_it_with_no_function_and_no_tracing(saved, tmp_path):
    script = f"""
import numpy as np, stridewise as sw, sys
from stridewise.frontend.capture import session
session._Session = None
program = sw.load({str(saved)!r})
sizes = (0, 1, 2, 7, 1_000_000)
np.savez({str(tmp_path / "results")!r}, *(program(np.arange(n * 6.0).reshape(n, 6))[-7:] for n in sizes))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    for size, found in zip((0, 1, 2, 7, 1_000_000), np.load(tmp_path / "results.npz").values(), strict=True):
        assert_equal(found, normalised(np.arange(max(size - 7, 0) * 6.0, size * 6).reshape(-1, 6)))


def test_a_loaded_program_is_like_any_other(saved, tmp_path):
    program, loaded = sw.compile(normalised, ROWS), sw.load(saved)
    assert isinstance(loaded, sw.Program) and loaded.kernels == program.kernels
    assert (loaded.source("asm"), loaded.explain()) == (program.source("asm"), program.explain())
    assert loaded.source("mlir") == program.source("mlir")
    assert "1 kernel" in sw.explain(loaded, X)
    assert_equal(reloaded(loaded)(X), normalised(X))
    program.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_globals_and_captured_arrays_are_as_they_were_when_saved(path, monkeypatch):
    program = sw.compile(normalised, X)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    monkeypatch.setitem(globals(), "WEIGHTS", WEIGHTS + 1)
    want = normalised(X)
    program.save(path)
    WEIGHTS[...] = 0
    assert_equal(sw.load(path)(X), want)


RECORDS = np.array([(k, k / 2) for k in range(6)], [("count", "i2"), ("price", ">f8")])
LARGE = np.arange(60_000.0).reshape(6, -1)


@pytest.mark.parametrize(
    "captured",
    [
        WEIGHTS[::-1],
        WEIGHTS.astype(">f4"),
        WEIGHTS.astype(ml_dtypes.bfloat16),
        np.broadcast_to(WEIGHTS, (50_000, 6)),
        np.ones((6, 4)).T,
        RECORDS["price"],
        LARGE[:, 7],
        np.array(2.5),
        np.ones((0, 6)),
    ],
)
def test_a_captured_array_keeps_its_layout_and_only_its_own_elements(captured, path):
    def function(x):
        return x[0] * captured, captured

    sw.compile(function, X).save(path)
    assert_equal(sw.load(path)(X), function(X))
    with zipfile.ZipFile(path) as file:
        assert sum(x.file_size for x in file.infolist() if x.filename.startswith("arrays/")) < 200


def test_records_and_complex_numbers():
    def function(table, z):
        table["count"] += 1
        return table["price"] * RECORDS["count"], np.abs(np.fft.ifft(z * 2j)), table[1:]

    args = RECORDS.copy(), X.astype(complex)
    program = reloaded(sw.compile(function, *args))
    assert_runs_as(program, function, *args)
    with pytest.raises(sw.LayoutError):
        program(RECORDS.astype([("count", "i2"), ("cost", ">f8")]), args[1])


def test_numbers_may_change_between_calls():
    def function(x, rate, step, scale, row):
        factor = rate / (1 - 0.9**step) * math.sqrt(step) if rate > 0 else 0
        return x * factor + x[row] * scale + np.float32(rate) + step, step + 1, factor

    program = reloaded(sw.compile(function, ROWS, 0.1, 1, np.float32(2), 0))
    for numbers in ((0.1, 1, np.float32(2), 0), (7.5, 900, np.float32(-1), -2), (0.1, 0, np.float32(2), 0)):
        assert_runs_as(program, function, X, *numbers)
    assert_runs_as(program, function, X, 0.1, 1, np.float32(2), 5)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ((1, "max", 0.5), "axis changed from 0 to 1"),
        ((0, "min", 0.5), "how changed from 'max' to 'min'"),
        ((0, "max", 1), "the type of rate changed"),
        ((0, "max", -0.5), "rate changed"),
    ],
)
def test_other_changes_to_the_arguments_are_refused(others, message):
    def function(x, axis, how, rate):
        return getattr(x, how)(axis) * (rate if rate > 0 else 1)

    program = reloaded(sw.compile(function, ROWS, 0, "max", 0.5))
    assert_equal(program(X, 0, "max", 3.0), X.max(0) * 3)
    with pytest.raises(sw.StridewiseError, match=message):
        program(X, *others)
    with pytest.raises(TypeError, match="4 arguments, but got 3"):
        program(X, 0, "max")


def test_an_int_that_the_file_cannot_compute_with_is_a_constant():
    program = reloaded(sw.compile(lambda x, n: x * n.bit_length(), X, 5))
    assert_equal(program(X, 5), X * 3)
    with pytest.raises(sw.StridewiseError, match="n changed from 5 to 9"):
        program(X, 9)


@pytest.mark.parametrize(
    "args", [(X[:, :5],), (X.astype("f"),), (np.asfortranarray(X),), (np.ma.array(X),), (X, X), (None,)]
)
def test_a_loaded_program_checks_its_arrays(args, saved):
    with pytest.raises(sw.LayoutError, match="normalised"):
        sw.load(saved)(*args)


def test_containers():
    def function(layers, bounds, state):
        y, kept = layers[0]["w"] * layers[1][0] + state["s"], []
        found = collections.OrderedDict(y=y, again=y, kept=[kept, kept], label="'\"\n", none=None)
        return found, SimpleNamespace(total=float(y.sum())), Pair(y.clip(*bounds), max(y.min(), 0.5)), layers

    def arguments(x, low):
        return [{"w": x}, (x[0], 2)], Pair(low, 3.0), collections.OrderedDict(s=x + 1)

    program, args = reloaded(sw.compile(function, *arguments(X, 1.0))), arguments(X * 2, -1.0)
    (found, space, pair, layers), want = program(*args), function(*args)
    assert_equal((found, vars(space), tuple(pair)), (want[0], vars(want[1]), tuple(want[2])))
    assert found["y"] is found["again"] and found["kept"][0] is found["kept"][1] and layers is args[0]
    assert found["kept"][0] is not program(*args)[0]["kept"][0]
    assert (type(pair).__name__, pair._fields, pair.high) == ("Pair", Pair._fields, want[2].high)
    with pytest.raises(sw.StridewiseError, match=r"layers\[0\] changed"):
        program([{"v": X}, (X[0], 2)], *args[1:])


def test_writes_in_place_and_on_overlapping_arguments():
    def function(x, y):
        x += y
        y[::2] *= 2
        return x

    program, x = reloaded(sw.compile(function, LINE, LINE)), array_like(LINE, 40)
    for args in ((x[:9], x[20:29]), (x[1:], x[:-1]), (x, x), (x[:1], x[1:2]), (x[:0], x[:0])):
        assert_runs_as(program, function, *args)
    with pytest.raises(ValueError, match="read-only: y"):
        program(x, np.broadcast_to(x.copy(), x.shape))


def test_outputs():
    outputs = [TensorSpec((None, 6), "float64", (-1, None))]
    result = reloaded(sw.compile(lambda x: x + 1, ROWS, outputs=outputs))(X)
    assert result.strides == (-8, 40) and (result == X + 1).all()


@pytest.mark.parametrize(
    ("function", "x", "i", "error", "message"),
    [
        (looks_up, [1.0, 2.0], [2], IndexError, "out of bounds for axis 0"),
        (validates, [1.0, 2.0], [-1], ValueError, "an index is negative"),
        (validates, [100.0, 2.0], [1], AssertionError, "a check of array data failed"),
        (validates, [60.0, 2.0], [1], ValueError, "a check of array data failed"),
        (validates, [0.0, 2.0], [1], ZeroDivisionError, "division by zero"),
        (validates, [], [1], ValueError, "zero-size array"),
    ],
)
def test_a_failure_raises_numpys_type_with_the_line(function, x, i, error, message):
    program, array = reloaded(sw.compile(function, LINE, CODES)), np.array(x)
    with pytest.raises(error, match=rf"dynamic_cases.py:\d+: .*{message}"):
        program(array, np.array(i))
    plain = np.array(x)
    with pytest.raises(Exception):  # noqa: B017 (only what it leaves behind matters)
        function(plain, np.array(i))
    assert array.tolist() == plain.tolist()


def test_a_librarys_own_errors_pass_through():
    program = reloaded(sw.compile(lambda a: np.linalg.eigvals(np.linalg.inv(a)), PLANE))
    assert_equal(program(np.diag([2.0, 4.0])), np.array([0.5, 0.25]))
    with pytest.raises(np.linalg.LinAlgError):
        program(np.zeros((3, 3)))
    with pytest.raises(sw.StridewiseError, match=r"eigvals returned .*complex.* depends on data"):
        program(np.array([[0.0, 1.0], [-1.0, 0.0]]))


def changes_a_global(x):
    WEIGHTS[0] = x.sum()


@pytest.mark.filterwarnings("ignore::stridewise.FallbackWarning")
@pytest.mark.parametrize(
    ("function", "others", "message"),
    [
        (lambda x: np.i0(x) + 1, (), r"test_saving.py:\d+: the call of i0 is not on the list"),
        (lambda x: x[x > 0], (), "depends on array data, so it runs uncompiled"),
        (changes_a_global, (), "it changes WEIGHTS, which is not an argument"),
        (lambda x, settings: x * settings.rate, (Settings(0.5),), "settings involves the class Settings"),
        (lambda x, layer: layer(x), (normalised,), "layer involves the class function"),
        (lambda x: Settings(x + 1), (), "its result involves the class Settings"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(function, others, message, saved):
    before = saved.read_bytes()
    with pytest.raises(sw.StridewiseError, match=f"can't be saved: .*{message}"):
        sw.compile(function, X, *others).save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before, program = saved.read_bytes(), sw.compile(np.negative, X)
    with pytest.raises(sw.StridewiseError, match="the path of a file"):
        program.save(saved.parent)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=saved.name):
        program.save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_every_truncation_and_flipped_byte_is_noticed(saved):
    whole = saved.read_bytes()
    for place in (*range(0, len(whole), 37), len(whole) - 1):
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            saved.write_bytes(damaged)
            with pytest.raises(sw.StridewiseError, match=r"truncated or corrupt|found something else"):
                sw.load(saved)


def test_other_files_and_newer_formats(saved, tmp_path):
    np.savez(tmp_path / "other.npz", X)
    with pytest.raises(sw.StridewiseError, match=r"expected a file from Program\.save"):
        sw.load(tmp_path / "other.npz")
    rewritten(saved, lambda document: {"format": archive.FORMAT + 1})
    with pytest.raises(sw.StridewiseError, match=f"found format {archive.FORMAT + 1}.*upgrade"):
        sw.load(saved)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"numpy.sort"', '"numpy.save"'),
        ('"add"', '"subtract_twice"'),
        ('"argument", "uint8", [], [], 1', '"argument", "uint8", [], [], "1 or True"'),
        ('">="', '"or"'),
        ('"shape"', '"__class__"'),
        ('"cpu"', '"abacus"'),
    ],
)
def test_names_come_only_from_fixed_lists(old, new, path):
    sw.compile(lambda x: np.sort(x) + 1, ROWS, target="cpu").save(path)
    text = json.dumps(archive.read(path)[0])
    assert old in text
    rewritten(path, lambda document: json.loads(text.replace(old, new)))
    with pytest.raises(sw.StridewiseError, match="this release does not know"):
        sw.load(path)


def test_machine_code_rides_along_for_this_release_only(saved, tmp_path, monkeypatch):
    built, build = [], machine.object_code
    sw.load(saved)(X)
    monkeypatch.setattr(machine, "object_code", lambda *args: built.append(args) or build(*args))
    for release in ("same", "later"):
        monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / release))
        kernels.load.cache_clear()
        x = array_like(ROWS, 2000)
        assert_equal(sw.load(saved)(x), normalised(x))
        assert len(built) == (release == "later")
        monkeypatch.setattr(kernels.disk, "_compiler_identity", lambda: b"a later release")


@pytest.mark.parametrize("target", targets.NAMES)
def test_any_target_is_saved_anywhere_and_runs_only_where_it_can(target):
    program = sw.compile(normalised, ROWS, target=target)
    loaded = reloaded(program)
    assert loaded.source("llvm") == program.source("llvm")
    if targets.runs_here(target):
        assert_equal(loaded(X), normalised(X))
    else:
        with pytest.raises(sw.DeviceError, match=target):
            loaded(X)


@pytest.mark.parametrize("target", ["sm_90a+tma", "gfx942"])
def test_in_the_emulator(target):
    def function(x, i):
        return np.sort(normalised(x), 0)[i]

    program = reloaded(sw.compile(function, ROWS, CODES, **target_options(target) | {"emulate": True}))
    for size in (7, 1, 0):
        assert_runs_as(program, function, *arrays_like((ROWS, CODES), size))
