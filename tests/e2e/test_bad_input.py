"""Bad input is refused, with its cause and the next step, before anything runs or changes."""

import errno
import pathlib

import pytest
from ray import tune

import tune_durable
from tests.support import checks, searches
from tests.support.proxy import Proxy
from tests.support.s3 import SECRET_KEY, Server
from tune_durable import DurableSyncConfig, Mirror, TuneDurableError

SPEC = {"grid": [0.5]}


def run(path, **options):
    options = {"name": "exp", "sync_config": DurableSyncConfig(), "verbose": 0, **options}
    return tune.run(
        searches.train, config=searches.space_of(SPEC), storage_path=str(path), **options
    )


@pytest.mark.parametrize("client", ["pyarrow", "s3fs"])
def test_a_missing_bucket_is_named_and_not_created(here, moto, client):
    filesystem = getattr(moto, client)()
    with pytest.raises(TuneDurableError, match=r"no-such-bucket.*does not exist: create it"):
        searches.tuner_of(SPEC, "no-such-bucket/runs", DurableSyncConfig(), filesystem)
    with pytest.raises(TuneDurableError, match="does not exist: create it"):
        run("no-such-bucket/runs", storage_filesystem=filesystem, resume="AUTO")
    assert "no-such-bucket" not in [
        each["Name"] for each in moto.client().list_buckets()["Buckets"]
    ]


def test_a_read_only_folder_is_named(here, tmp_path, monkeypatch):
    # Permissions do not bind root, so the refusal comes from where the kernel's would.
    make = pathlib.Path.mkdir

    def refuse(path, *arguments, **options):
        if path.is_relative_to(tmp_path):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        make(path, *arguments, **options)

    monkeypatch.setattr(pathlib.Path, "mkdir", refuse)
    with pytest.raises(TuneDurableError, match=r"Read-only file system.*Check the permissions"):
        run(tmp_path)
    assert not list(tmp_path.iterdir())


def test_resuming_where_no_experiment_is_never_starts_one(here, tmp_path):
    with pytest.raises(TuneDurableError, match="holds no experiment"):
        run(tmp_path, resume=True)
    tune_durable.install()
    with pytest.raises(TuneDurableError, match="holds no experiment"):
        searches.restore(SPEC, tmp_path / "exp")
    assert not list(tmp_path.iterdir())

    run(tmp_path, resume="AUTO")

    with pytest.raises(TuneDurableError, match="the folder above 'exp'"):
        searches.restore(SPEC, tmp_path)
    with pytest.raises(TuneDurableError, match=r"started by tune\.run"):
        searches.restore(SPEC, tmp_path / "exp")


def test_auto_does_not_start_over_when_storage_cannot_be_read(here, bucket):
    with Proxy(bucket.server.port) as proxy:
        proxy.refuse = lambda line: True
        with pytest.raises(TuneDurableError, match="Check the endpoint") as refusal:
            run(bucket.name, storage_filesystem=Server(proxy.port).pyarrow(), resume="AUTO")
    assert SECRET_KEY not in str(refusal.value)
    assert not bucket.contents()


def test_auto_does_not_start_over_on_plain_rays_cut_state(here, tmp_path):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/experiment_state-2026-01-01_00-00-00.json").write_text('{"trial_data": [')
    with pytest.raises(TuneDurableError, match=r"experiment_state-2026.* does not load"):
        run(tmp_path, resume="AUTO")
    assert not checks.trial_folders(tmp_path / "exp")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mirrors": [Mirror("x", sync="no-such-program {source}")]}, "no-such-program"),
        ({"auto_resume": True}, "name"),
    ],
)
def test_options_that_cannot_work_here_leave_storage_empty(here, tmp_path, options, named):
    with pytest.raises(TuneDurableError, match=named):
        run(tmp_path, name=None, sync_config=DurableSyncConfig(**options))
    assert not list(tmp_path.iterdir())
