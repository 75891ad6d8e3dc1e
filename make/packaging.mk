# Each way of installing the package, used from outside the checkout.
.PHONY: test-packaging

test-packaging: env
	$(BIN)/pytest tests/packaging
