PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find allotrace replay tests benchmarks -path tests/cases -prune -o \( -name '*.cpp' -o -name '*.hpp' -o -name '*.cu' \) -print)
# Recording live needs CUDA's Python packages, which are of no use without a driver.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
SOURCES := pyproject.toml CMakeLists.txt $(wildcard allotrace/native/recorder/kernels/device/*.fatbin) $(filter allotrace/% replay/%,$(NATIVE))
COMMA := ,
JOBS ?= $(shell nproc)
SINCE ?= HEAD
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: setup demo test test-changed test-install wheels sanitize generate probes patches lint types layers

setup: $(VENV)/.dev

# pip comes last, so an environment that failed half way is made again.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.$(if $(GPU),[cu13])'
	touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.[dev,viewer,dask$(if $(GPU),$(COMMA)cu13)]'
	touch $@ $(VENV)/.base

demo: $(VENV)/.base
	$(BIN)/allotrace demo

test: setup
	$(PYTEST)

test-changed: setup
	tests=$$($(BIN)/python tests/affected.py $(SINCE)) && $(PYTEST) $$tests

test-install: | $(BIN)/pip
	$(BIN)/python tests/install.py

# With Docker, a wheel for every Python. Without, one for this Python, tagged for the oldest glibc that it can use.
wheels: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check cibuildwheel auditwheel patchelf
	if docker info >/dev/null 2>&1; then $(BIN)/cibuildwheel --output-dir dist; else \
	  raw=$$(mktemp -d) && trap 'rm -rf "$$raw"' EXIT && $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir $$raw . && \
	  PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist $$raw/*.whl; fi

sanitize: setup
	tests/sanitize.sh $(BIN)/python address,undefined tests/hooks tests/recording tests/trace tests/analysis tests/replay \
	  -k 'not given_to_free'  # that program makes a bad free on purpose
	tests/sanitize.sh $(BIN)/python thread tests/hooks tests/recording -k 'thread and not fork'

# The headers are checked in, and a test fails when they are stale.
generate: setup
	$(BIN)/python tools/generate_native.py

# Needs nvcc. The result is checked in, so that nothing else does. It is marked as CUDA 12.0's, which ptxas confirms.
probes:
	cd allotrace/native/recorder/deep && nvcc -std=c++17 -ptx -arch=compute_75 -O3 probes.cu -o probes.ptx && \
	  sed -i 's/^\.version .*/.version 8.0/' probes.ptx && ptxas -arch=sm_75 probes.ptx -o /dev/null

# Likewise, for every architecture that nvcc knows. A test fails when the sources no longer match their checksums.
ARCHITECTURES = $(foreach code,$(shell nvcc --list-gpu-code),-gencode arch=$(subst sm_,compute_,$(code))$(COMMA)code=$(code))
FATBIN = nvcc -std=c++17 -O3 --fatbin --compress-mode=size $(ARCHITECTURES)
patches: | $(BIN)/pip
	cd allotrace/native/recorder/kernels/device && $(FATBIN) helpers.cu -o helpers.fatbin && \
	  $(FATBIN) --compile-as-tools-patch -I $(abspath $(wildcard $(VENV)/lib/*/site-packages/nvidia/cu13/compute-sanitizer/include)) patches.cu -o patches.fatbin && \
	  sha256sum *.cu *.hpp > sources.sha256

lint: setup types layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# Static tools do not follow the mapping of replay/ and viewer/ into the package, so they get the layout of the wheel.
IN_WHEEL_LAYOUT = tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && \
  cp -r allotrace tools $$tree && cp -r replay viewer $$tree/allotrace && cd $$tree && $(abspath $(BIN))

types: setup
	@$(IN_WHEEL_LAYOUT)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache allotrace tools

# An editable install's finder would lead back to the checkout, so the path goes before it.
LINT_IMPORTS = import sys, importlib.machinery as m, importlinter.cli as cli; sys.meta_path.insert(0, m.PathFinder); \
  sys.exit(cli.lint_imports("$(CURDIR)/pyproject.toml", no_cache=True))

layers: setup
	@$(IN_WHEEL_LAYOUT)/python -c '$(LINT_IMPORTS)'
