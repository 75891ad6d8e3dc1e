# Real Ray set-ups, too slow or too heavy for `make test`.
.PHONY: test-clusters test-integrations test-matrix

HEAVY := .tools/heavy
# Each entry is a Python and a Ray: the oldest and the newest of both, and two Rays between.
MATRIX ?= 3.10-2.36.1 3.11-2.40.0 3.12-2.49.2 3.13-newest

$(HEAVY)/.ready: setup.cfg | env
	test -x $(HEAVY)/bin/python || $(PYTHON) -m venv $(HEAVY)
	$(HEAVY)/bin/python -m pip install --quiet --no-deps torch==2.13.0
	$(INSTALL_INTO) $(HEAVY) --editable '.[test]' 'ray[rllib,train]' pillow safetensors torch==2.13.0 \
		lightning xgboost-cpu mlflow-skinny sqlalchemy alembic wandb
	touch $@

test-integrations: $(HEAVY)/.ready
	$(HEAVY)/bin/pytest tests/integrations

.PHONY: bench-ppo
bench-ppo: $(HEAVY)/.ready minio
	$(HEAVY)/bin/python -m benchmarks --only ppo --out build/bench-ppo

test-clusters: env
	$(INSTALL_INTO) $(VENV) 'ray[client,default]'
	$(BIN)/pytest tests/clusters

# Under pyenv, PYENV_VERSION makes the shim of each version run. Older Rays need GPy for PB2,
# and on Python 3.10 that needs NumPy 1 and matplotlib.
.tools/matrix-%/.ready: setup.cfg | env
	python=$(word 1,$(subst -, ,$*)); ray=$(word 2,$(subst -, ,$*)); \
	PYENV_VERSION=$$python python$$python -m venv $(@D) && \
	$(INSTALL_INTO) $(@D) --editable '.[test]' \
		$$(test $$ray = newest && echo 'ray[tune]' || echo "ray[tune]==$$ray" GPy) \
		$$(test $$python != 3.10 || echo 'numpy<2' matplotlib)
	touch $@

test-matrix: $(MATRIX:%=.tools/matrix-%/.ready) env awscli
	OLDER_PYTHON=.tools/matrix-3.11-2.40.0/bin/python $(BIN)/pytest tests/matrix
	status=0; for entry in $(MATRIX); do \
		.tools/matrix-$$entry/bin/pytest -n 2 --dist worksteal tests/e2e tests/unit/with_ray \
			$(ARGS) || status=1; \
	done; exit $$status
