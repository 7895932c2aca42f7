PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest
REQUIREMENTS = $(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')"
# Files go out in their usual order. By default xdist starts last those with the fewest tests, and some are the slowest.
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# pip compiles nothing here, so without this each of the tests' many processes could parse the frameworks afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test-gpu bench-gpu audit test test-long test-exhaustive test-lowest lint docs bench bench-page

audit: .venv/.torch
	$(BIN)/lastbit audit

test: .venv/.dev
	$(PYTEST)

# The same tests, with the whole of each sweep that `make test` only samples.
test-long: .venv/.dev
	LONG_RUNS=1 $(PYTEST)

# All 2**32 float32 inputs of the one-argument functions and the casts.
test-exhaustive: .venv/.dev
	$(BIN)/python tests/functions/exhaustive.py

# The base package, with each dependency at its lower bound.
test-lowest: export NUMBA_CACHE_DIR = $(CURDIR)/$(LOWEST)/kernels
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/lastbit audit
	$(LOWEST)/bin/python -m pytest -q tests/promises --ignore tests/promises/test_public_names_stay.py \
		--ignore-glob "*/test_torchs_*" -k "not torch and not jax and not keras"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

bench: .venv/.dev
	set -e; for script in benchmarks/bench_*.py; do $(BIN)/python $$script; done

# Rewrites the tables of docs/performance.md and the README's headline figures. Run it on an idle machine.
bench-page: .venv/.dev
	$(BIN)/python benchmarks/page.py $(BENCH_FLAGS)

include scripts/platforms.mk

# These two run from the source tree, with whatever torch and Triton $(PYTHON) has, and download nothing.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA GPU; make test uses an interpreter')"
	$(PYTHON) -m pytest -q tests/gpu $(PYTEST_FLAGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The torch that the tests use, so that `make test` downloads no second one.
.venv/.torch: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e . $$(grep -o 'torch==[0-9.]*' pyproject.toml)
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e '.[dev]'
	touch $@

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(REQUIREMENTS) | sed 's/>=/==/' > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile -r $(LOWEST)/requirements.txt -e . pytest hypothesis
	touch $@
