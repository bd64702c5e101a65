# make run    set up, build, and run the founding tasks (ARGS="--compile" passes options on)
# make test   the C tests, plain and under sanitizers, and the Python tests
# make test FULL=1  also installs, whole models and several processes; with no GPU, compiles every CUDA kernel
# make conformance  PyTorch's own operator and module tests (ARGS=--help lists the options)
# make fuzz   the readers of files, under libFuzzer (RUNS=10000000 for a long run)
# make bench  the speed targets, beside their peers
# make compare-plans  generated sources and launches, against a commit (ARGS="HEAD~ --but-names")
# make lint   clang-format, clang-tidy, ruff and mypy

PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find include src kernels python/binding tools -type f)
C_FILES := $(filter %.c %.cpp %.h %.cuh,$(NATIVE) $(wildcard tests/*.cpp tests/c/* tests/fuzz/*.c scripts/* bench/* examples/c/*))
JOBS := $(shell getconf _NPROCESSORS_ONLN)

.PHONY: run build test test-c test-python conformance fuzz sanitize-gpu bench compare-plans lint lint-c lint-package format clean

run: build
	$(BIN)/python -m fusewright run $(ARGS)

build: $(VENV)/built

$(VENV)/ready: scripts/environment.py
	$(PYTHON) scripts/environment.py $(VENV) torch jinja2 ninja numpy psutil setuptools tqdm \
		scikit-build-core cmake
	touch $@

$(VENV)/built: $(VENV)/ready $(NATIVE) CMakeLists.txt $(wildcard cmake/*) pyproject.toml
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python -m pip install --quiet --no-build-isolation \
		--no-deps --no-index --config-settings=build-dir=build/python --editable .
	touch $@

test: test-c test-python

test-c: $(VENV)/ready
	for sanitize in OFF ON; do \
		cmake -S . -B build/c-sanitize-$$sanitize --log-level=WARNING -DCMAKE_BUILD_TYPE=Debug \
			-DFW_TESTS=ON -DFW_WERROR=ON -DFW_SANITIZE=$$sanitize && \
		cmake --build build/c-sanitize-$$sanitize --parallel $(JOBS) >/dev/null && \
		(cd build/c-sanitize-$$sanitize && ctest --output-on-failure --parallel $(JOBS)) || exit 1; \
	done

# Huge pages spare the largest tests most of their page faults.
test-python: build
	$(PYTHON) scripts/environment.py $(VENV) pytest pytest-xdist hypothesis einops expecttest opt-einsum
	THP_MEM_ALLOC_ENABLE=1 $(if $(FULL),FUSEWRIGHT_TEST_FULL=1) $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=12 --dist=loadgroup $(ARGS)

RUNS ?= 100000
fuzz:
	CC=clang cmake -S . -B build/fuzz --log-level=WARNING -DCMAKE_BUILD_TYPE=Debug -DFW_FUZZ=ON \
		-DFW_SANITIZE=ON -DCMAKE_C_FLAGS=-gline-tables-only >/dev/null
	cmake --build build/fuzz --parallel $(JOBS) --target fuzz_graph fuzz_npy fuzz_plan >/dev/null
	for reader in graph npy plan; do \
		mkdir -p build/fuzz/$$reader && \
		build/fuzz/fuzz_$$reader -seed=1 -runs=$(RUNS) -timeout=5 \
			-artifact_prefix=build/fuzz/ build/fuzz/$$reader tests/fuzz/$$reader \
			2>build/fuzz/log || { tail -n 60 build/fuzz/log; exit 1; }; \
	done

conformance: build
	$(PYTHON) scripts/environment.py $(VENV) expecttest
	PYTHONPATH=tests $(BIN)/python -m conformance $(ARGS)

sanitize-gpu: build
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=fw_ $(BIN)/python -m pytest -q -m "gpu and not large" \
			tests/test_tilings.py tests/test_convolutions.py tests/test_gemm.py \
			tests/test_networks.py tests/test_densities.py tests/test_scans.py tests/test_implicit_gemm.py \
			tests/test_tma_gemm.py tests/test_gemv.py tests/test_attention*.py tests/test_channels_last.py tests/test_statistics.py tests/test_mappings.py tests/test_cats.py tests/test_loops.py \
			-k "not (fill or invalid or promise or graph)" || exit 1; \
	done

bench: build
	$(BIN)/python bench/run.py $(ARGS)

compare-plans: build
	$(PYTHON) scripts/environment.py $(VENV) timm transformers
	$(BIN)/python scripts/compare_plans.py $(ARGS)

lint: lint-c lint-package

lint-c:
	@clang-format --dry-run --Werror $(C_FILES)
	$(PYTHON) scripts/tidy.py sources

lint-package: build
	$(PYTHON) scripts/environment.py $(VENV) ruff mypy
	$(BIN)/python scripts/tidy.py package
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m ruff check
	$(BIN)/python -m mypy

format:
	@clang-format -i $(C_FILES)
	$(BIN)/python -m ruff format

clean:
	rm -rf build $(VENV)
