PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint lowest benchmark studies

demo: $(VENV)/has-base
	$(BIN)/dcontrol train cartpole

test: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# Installs the least version of each direct dependency that pyproject.toml allows, and uses them.
lowest: $(VENV)/has-lowest
	$(BIN)/uv venv -q --clear --python 3.11 build/lowest
	$(BIN)/uv pip install -q --python build/lowest --resolution lowest-direct -e ".[control,gymnasium]"
	build/lowest/bin/python tests/lowest_versions.py

benchmark: $(VENV)/has-benchmark
	$(BIN)/python -m experiments.benchmarks

STUDIES = acceptance robust_training derivative_feedback four_disk cartpole_study measured_logs \
	cost_prediction black_box pixels

studies: $(VENV)/has-test
	for name in $(STUDIES); do $(BIN)/python -m experiments.$$name || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
