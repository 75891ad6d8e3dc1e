"""These use Ray's classes and files, so they run on each supported Ray. None starts a cluster."""

import pytest
import ray

import tune_durable


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch, tmp_path_factory):
    """It answers what a controller would ask of a running Ray."""
    session = str(tmp_path_factory.mktemp("session"))
    monkeypatch.setattr("ray.train._internal.storage._get_ray_train_session_dir", lambda: session)
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("It belongs in tests/e2e."))
    yield
    tune_durable.uninstall()
