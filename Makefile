PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export RAY_USAGE_STATS_ENABLED := 0
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER := 0
export AWS_EC2_METADATA_DISABLED := true

.PHONY: env demo test test-fast lint soak bench

env: $(VENV)/.ready

$(VENV)/.ready: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict tune_durable

test: env
	$(BIN)/pytest tests/unit
	$(BIN)/pytest tests/e2e

test-fast: env
	$(BIN)/pytest tests/unit

include $(wildcard make/*.mk)
