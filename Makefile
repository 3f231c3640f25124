PYTHON ?= python3
BIN := .venv/bin
COUNTERS := benchmarks/ --recbench-cpus 2 --recbench-gate counters --recbench-strict

.PHONY: bench test test-all lint gate bundle oldest newest

bench: .venv/.installed
	$(BIN)/pytest benchmarks/ $(ARGS)

test: .venv/.installed
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow" $(ARGS)

test-all: .venv/.installed
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/python scripts/private_names.py

gate: .venv/.installed
	$(BIN)/pytest $(COUNTERS)

bundle: .venv/.installed
	$(BIN)/python scripts/bundle.py

# The two ends of the versions that docs/machines.md promises, each in an environment of its own. The
# oldest has every dependency at the lower bound that pyproject.toml gives it.
ENVIRONMENTS ?= .environments
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
LOWER_BOUNDS = $(shell sed -n '/^dependencies/,/^]/s/^  "\([^;]*\)>=\([0-9.]*\)",/\1==\2/p' pyproject.toml)
# The tests of what depends most on the versions of torch, TorchRec and pytest.
VERSION_TESTS ?= tests/compat tests/stack tests/workloads/test_torchrec_versions.py \
	tests/workloads/test_training.py tests/controller/test_outcomes.py

oldest: INTERPRETER = $(OLDEST_PYTHON)
oldest: PACKAGES = 'torch==2.11.*' $(LOWER_BOUNDS)
newest: INTERPRETER = $(NEWEST_PYTHON)
newest: PACKAGES = --upgrade 'torch==2.14.*' pytest
oldest newest: HERE = $(abspath $(ENVIRONMENTS))/$@
oldest newest:
	$(INTERPRETER) -m venv $(HERE)
	$(HERE)/bin/python -m pip install --quiet --editable . hypothesis pytest-cov $(PACKAGES)
	$(HERE)/bin/recbench doctor --fix --build cpu
	rm -rf $(HERE)/baselines
	$(HERE)/bin/pytest $(COUNTERS) --recbench-baselines=$(HERE)/baselines --recbench-update
	$(HERE)/bin/pytest $(COUNTERS) --recbench-baselines=$(HERE)/baselines
	$(HERE)/bin/pytest $(VERSION_TESTS)

# The doctor picks the CPU or the CUDA stack by asking the driver, unless BUILD names one.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/recbench doctor --fix $(if $(BUILD),--build $(BUILD))
	touch $@
