PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest
ARM := .venv-arm
REQUIREMENTS = $(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')"
# Files go out in their usual order. By default xdist starts last those with the fewest tests, and some are the slowest.
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# pip compiles nothing here, so without this each of the tests' many processes could parse the frameworks afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test-gpu bench-gpu audit test test-long test-exhaustive test-lowest test-arm lint docs bench

audit: .venv/.base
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

# Needs micromamba, and qemu-aarch64-static from Debian's qemu-user-static.
test-arm: $(ARM)/.installed
	PYTHONPATH=src:$(ARM)/site NUMBA_CACHE_DIR=$(ARM)/kernels qemu-aarch64-static -cpu neoverse-n1 \
		-L $(ARM)/aarch64-conda-linux-gnu/sysroot -E LD_LIBRARY_PATH=$(CURDIR)/$(ARM)/lib \
		$(ARM)/bin/python3.11 tests/promises/stored_results.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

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
	$(BIN)/python -m pip install --quiet --no-compile -e '.[dev]'
	touch $@

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(REQUIREMENTS) | sed 's/>=/==/' > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile -r $(LOWEST)/requirements.txt -e . pytest hypothesis
	touch $@

$(ARM)/.installed: pyproject.toml
	rm -rf $(ARM)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(ARM) --platform linux-aarch64 --channel conda-forge --no-pyc \
		python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
	$(REQUIREMENTS) > $(ARM)/requirements.txt
	$(PYTHON) -m pip install --quiet --target $(ARM)/site --python-version 3.11 --only-binary=:all: \
		$(foreach tag,2014 _2_27 _2_28,--platform manylinux$(tag)_aarch64) -r $(ARM)/requirements.txt
	touch $@
