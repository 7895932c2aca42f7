# Checks on other platforms and releases of torch, all from x86 Linux. They are too long for CI.

# It keeps the environments and their compiled kernels, in about 20 GB. Several checkouts may take turns with it.
PLATFORMS ?= .venv-platforms
THERE := $(abspath $(PLATFORMS))
# pip reads a package's markers for this machine. uv reads them for the platform that it is given.
UV := $(THERE)/tools/bin/uv

# $(call on,NAME) runs that platform's Python, in a copy of the project that has the tests and no source.
on = cd $(THERE)/$(1)/project && ../python
pytest_on = $(call on,$(1)) -m pytest -q $(PYTEST_FLAGS)

MODELS := tests/reproducible/test_models_train_to_the_same_bits.py
STORED_BITS := tests/promises/test_results_keep_their_bits.py tests/promises/test_torchs_stored_logs_keep_opening.py \
	$(MODELS)::test_on_this_cpu tests/reproducible/test_numbers_go_by_way_of_float32.py
THE_COMMANDS := tests/test_windows_habits_do_no_harm.py tests/programs/test_run_*.py tests/programs/test_pytest_*.py \
	tests/commands/test_cast_*.py tests/commands/test_diff_*.py tests/commands/test_explain_*.py \
	tests/commands/test_f*.py tests/commands/test_logs_*.py
DECODING := tests/examples/test_a_compressed_text_comes_back.py::test_the_stored_file_decodes
THE_MODE := tests/reproducible $(DECODING) tests/scale/test_a_run_repeats_on_any_ranks.py::test_each_rank_of_each_world

.PHONY: test-windows test-arm test-torch-oldest test-newest test-extras

# Needs micromamba, and Debian's wine, wine64 and binutils.
test-windows: install-windows
	$(call on,windows) -m lastbit audit --section mode
	$(call pytest_on,windows) $(STORED_BITS) $(THE_COMMANDS) tests/numpy_loops $(DECODING)

# Needs micromamba, and Debian's qemu-user-static.
test-arm: install-arm
	$(call on,arm) -m lastbit audit --section mode
	$(call pytest_on,arm) $(STORED_BITS)
	$(call on,arm) tests/examples/decode_with_a_coder_elsewhere.py $(THERE)/tools/bin/python

test-torch-oldest: install-torch-oldest
	$(call on,torch-oldest) -m lastbit audit --section mode
	$(call pytest_on,torch-oldest) $(THE_MODE)

# Needs a C compiler, for the stand-in for a GPU.
test-newest: install-torch-newest
	$(call on,torch-newest) tests/gpu/no_card.py lastbit audit --section mode
	$(call on,torch-newest) tests/gpu/no_card.py pytest -q $(PYTEST_FLAGS) tests/gpu/test_the_mode_matches_cpu.py -k cpus_
	$(call pytest_on,torch-newest) $(THE_MODE)

# All the extras resolve together, and to wheels, so no one needs a compiler. As for torch, Macs are those with ARM.
test-extras: $(UV)
	set -e; for system in x86_64-pc-windows-msvc aarch64-apple-darwin; do \
		MACOSX_DEPLOYMENT_TARGET=14.0 UV_CACHE_DIR=$(THERE)/downloads $(UV) pip compile --quiet pyproject.toml \
			--all-extras --only-binary :all: --python-version 3.11 --python-platform $$system >/dev/null; \
		echo "Every extra resolves for $$system."; \
	done

install-%: $(UV)
	scripts/install_platform.sh $(THERE) $*

$(UV):
	$(PYTHON) -m venv $(THERE)/tools
	$(THERE)/tools/bin/pip install --quiet uv
