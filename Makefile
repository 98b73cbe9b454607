PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find allotrace tests benchmarks -path tests/cases -prune -o \( -name '*.cpp' -o -name '*.hpp' -o -name '*.cu' \) -print)
# Recording live needs CUDA's Python packages, which are of no use without a driver.
GPU_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cu13)

.PHONY: setup demo test lint types

setup: $(VENV)/.dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev: pyproject.toml CMakeLists.txt $(filter allotrace/%,$(NATIVE)) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev,viewer,dask$(GPU_EXTRA)]'
	touch $@

demo: setup
	$(BIN)/allotrace demo

test: setup
	$(BIN)/python -m pytest

lint: setup types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# mypy does not follow the mapping of replay/ and viewer/ into the package, so it gets the layout of the wheel.
types: setup
	@tree=$$(mktemp -d) && cp -r allotrace $$tree && cp -r replay viewer $$tree/allotrace && cd $$tree && \
	  $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p allotrace; \
	  status=$$?; rm -rf $$tree; exit $$status
