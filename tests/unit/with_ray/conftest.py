"""These use Ray's classes and files, so they run on each supported Ray. None starts a cluster."""

import pytest
import ray

import tune_durable


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("It belongs in tests/e2e."))
    yield
    tune_durable.uninstall()
