# Real stores on loopback, and the long simulation. Programs go into .tools/.
TOOLS := .tools
CONDA_CREATE := micromamba create --yes --quiet --channel conda-forge
WINDOWS_PYTHON := 3.11
SCHEDULES ?= 200000

.PHONY: minio store-tools test-minio test-stores soak-simulation

minio: $(TOOLS)/minio/bin/minio

store-tools: minio $(TOOLS)/azurite/node_modules/.bin/azurite-blob $(TOOLS)/cloud-clients/.ready \
		$(TOOLS)/windows-python/python.exe $(TOOLS)/windows-packages/.ready
	@command -v wine >/dev/null && command -v bindfs >/dev/null && \
		command -v rclone >/dev/null && command -v s3fs >/dev/null || { \
		echo "Some come from the system: apt-get install wine wine64 bindfs fuse3 rclone s3fs"; \
		exit 1; }

test-minio: env minio
	$(BIN)/pytest tests/stores/test_minio.py

test-stores: env
	$(BIN)/pytest tests/stores

soak-simulation: env
	$(BIN)/python -m tests.simulation --schedules $(SCHEDULES)

$(TOOLS)/minio/bin/minio:
	$(CONDA_CREATE) --prefix $(abspath $(TOOLS)/minio) minio-server

$(TOOLS)/azurite/node_modules/.bin/azurite-blob:
	npm install --silent --prefix $(TOOLS)/azurite azurite

$(TOOLS)/cloud-clients/.ready: | env
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) adlfs fusepy gcsfs gcp-storage-emulator
	touch $@

$(TOOLS)/windows-python/python.exe:
	$(CONDA_CREATE) --prefix $(abspath $(@D)) --platform win-64 python=$(WINDOWS_PYTHON)

# pip reads markers for this machine, so it would leave out pytest's colorama.
$(TOOLS)/windows-packages/.ready: | env
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) --only-binary :all: \
		--platform win_amd64 --python-version $(WINDOWS_PYTHON) \
		colorama filelock msgspec psutil pyarrow pytest xxhash zstandard
	touch $@
