PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip takes many minutes to find a boto3 that fits s3fs. Without bytecode, workers start slowly.
INSTALL_INTO := $(BIN)/uv pip install --quiet --compile-bytecode --python
# A recipe's first line, for a program that make cannot install: $(call need,PROGRAM,WHERE FROM).
need = @command -v $(1) >/dev/null || { echo "This needs $(1), which is missing: $(2)" >&2; exit 1; }
# Programs and Pythons come from conda-forge: $(call conda,FOLDER,PACKAGES).
define conda
$(call need,micromamba,see CONTRIBUTING.md)
micromamba create --yes --quiet --channel conda-forge --prefix $(abspath $(1)) $(2)
endef
define npm
$(call need,npm,it comes with Node.js)
npm install --silent --prefix $(1) $(2)
endef
SEEDS ?= 1 2
# With this set, each of the tests' many drivers and workers would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env awscli demo test test-e2e test-fast lint soak soak-kills bench

demo: env
	$(BIN)/python -m examples.demo

env: $(VENV)/.ready

$(VENV)/.ready: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL_INTO) $(VENV) --editable '.[dev]'
	touch $@

# The AWS command line pins its own botocore, so it gets an environment of its own.
awscli: .tools/awscli/bin/aws

.tools/awscli/bin/aws: | env
	$(PYTHON) -m venv .tools/awscli
	$(INSTALL_INTO) .tools/awscli awscli

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict tune_durable
	$(BIN)/lint-imports

# Real searches wait for much of their time, so the other tests run beside them.
test: env awscli
	$(MAKE) --jobs=3 --keep-going $(if $(filter output-sync,$(.FEATURES)),--output-sync) \
		test-e2e test-fast test-differential

# Ray gives its workers the lowest priority, so they would starve beside the unit tests.
test-e2e test-differential: export RAY_worker_niceness = 0

test-e2e: env awscli
	$(BIN)/pytest -n 3 --dist worksteal -m 'not variant' tests/e2e

test-fast: env
	$(BIN)/pytest -n 2 --dist worksteal tests/unit

soak: soak-simulation soak-kills soak-differential

soak-kills: env
	$(BIN)/pytest -n 2 -m variant tests/e2e
	SOAK_SEEDS='$(SEEDS)' $(BIN)/pytest -n 2 tests/e2e/test_exact_resume.py
	SOAK_OUTAGE=300 $(BIN)/pytest tests/e2e/test_faults.py -k outage

bench: env minio
	$(BIN)/python -m benchmarks $(ARGS)

include $(wildcard make/*.mk)
