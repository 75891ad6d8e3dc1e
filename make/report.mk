# The page of `tune-durable report`, in a real browser. See docs/report.md.
.PHONY: lint-page test-browser bench-report

BIOME := .tools/biome/node_modules/.bin/biome
PLAYWRIGHT := .tools/playwright
WITH_BROWSER := PYTHONPATH=$(PLAYWRIGHT)

lint-page: $(BIOME)
	cd tune_durable/report/assets && $(abspath $(BIOME)) check --error-on-warnings .

test-browser: lint-page $(PLAYWRIGHT)/.ready
	$(WITH_BROWSER) $(BIN)/pytest tests/browser

bench-report: $(PLAYWRIGHT)/.ready
	$(WITH_BROWSER) $(BIN)/python -m benchmarks.page $(ARGS)

$(BIOME):
	npm install --silent --prefix .tools/biome @biomejs/biome@2.6

$(PLAYWRIGHT)/.ready: make/report.mk | env
	$(INSTALL_INTO) $(VENV) --target $(@D) playwright coloraide
	touch $@
