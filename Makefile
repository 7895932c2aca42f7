PYTHON ?= python3
BIN := .venv/bin

.PHONY: test-gpu bench-gpu audit test lint bench

audit: .venv/.base
	$(BIN)/lastbit audit

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	set -e; for script in benchmarks/bench_*.py; do $(BIN)/python $$script; done

# These two run from the source tree, with whatever torch and Triton $(PYTHON) has, and download nothing.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA GPU; make test uses an interpreter')"
	$(PYTHON) -m pytest -q tests/gpu $(PYTEST_FLAGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@
