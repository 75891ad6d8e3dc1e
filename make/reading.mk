.PHONY: bench-reading

bench-reading: env
	$(BIN)/python -m benchmarks.reading
