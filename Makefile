# Every target sets up .venv by itself, and rebuilds the kernels when their sources change.
PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find csrc -type f) $(wildcard buildsystem/*.py) setup.py
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint format bench

demo: .venv/installed-demo
	$(BIN)/python -m benchmarks.demo

# One thread for each worker: tests that need more ask for them.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n logical --maxprocesses=8 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy pdconv models benchmarks buildsystem
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
