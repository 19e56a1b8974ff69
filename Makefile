PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-long test-install conformance fuzz bench sweep stress test-gpu bench-gpu

demo: .venv/has-stridewise
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-long: .venv/has-test
	STRIDEWISE_LONG_TESTS=1 $(BIN)/pytest -q -n 2

# It needs the package index, and tries each Python from 3.11 to 3.13 that it finds on the PATH.
test-install: .venv/has-test
	STRIDEWISE_LONG_TESTS=1 $(BIN)/pytest -v -rs tests/test_install.py

conformance: .venv/has-test
	$(BIN)/python tools/conformance.py

# It carries on where .fuzz.jsonl leaves off. Delete that to start again.
FUZZ := $(BIN)/python tools/fuzz.py

fuzz: .venv/has-test
	$(FUZZ) --seeds 0:25000
	$(FUZZ) --seeds 25000:45000 --target avx2
	$(FUZZ) --seeds 0:5000 --library torch
	for target in sm_80 sm_90a sm_90a+tma gfx942 gfx1100; do $(FUZZ) --seeds 0:2000 --target $$target || exit; done

bench: .venv/has-bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.products
	$(BIN)/python -m benchmarks.models

sweep: .venv/has-bench
	$(BIN)/python -m benchmarks.sweep

stress: .venv/has-bench
	$(BIN)/python -m benchmarks.stress

# These two need an NVIDIA GPU and a CUDA build of PyTorch. compute-sanitizer comes with the CUDA toolkit.
# The tests of CuPy run if it is installed.
SANITIZER ?= compute-sanitizer
HARDWARE_TESTS := $(BIN)/python -m pytest -q tests/gpu/test_hardware.py
# Without the caching allocator, memcheck knows where each tensor ends.
SANITIZED := PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --error-exitcode 1 --report-api-errors no

test-gpu: .venv/has-test
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(HARDWARE_TESTS)
	$(SANITIZED) --tool memcheck $(HARDWARE_TESTS) -k TestKernels
	$(SANITIZED) --tool racecheck --kernel-name kne=kernel $(HARDWARE_TESTS) -k TestKernels
	$(SANITIZED) --tool synccheck --kernel-name kne=kernel $(HARDWARE_TESTS) -k TestKernels

bench-gpu: .venv/has-test
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-stridewise: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
