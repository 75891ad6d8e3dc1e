"""A search with nested checkpoints is killed and resumed, and plain Ray reads what it left."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import tune_durable
from tests.stores import clients, components, search
from tests.support import checks
from tests.support.drivers import (
    ROOT,
    environment,
    kill_family,
    ray_cluster,
    short_temp_folder,
    wait_until,
)
from tests.support.s3 import minio_server
from tune_durable.commands.verify import verify
from tune_durable.errors import NoExperimentError
from tune_durable.storage.location import locate

# Ray's workers need the clients too, but behind this environment's own packages.
_PATH = os.pathsep.join(map(str, [ROOT, sysconfig.get_path("purelib"), components.CLOUD_CLIENTS]))


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with ray_cluster() as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", address)
        yield


@contextlib.contextmanager
def script(stage, folder, client, port):
    with short_temp_folder() as scratch, Path(scratch, "log").open("wb") as log:
        arguments = [stage, str(folder), client, str(port), scratch]
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.stores.search", *arguments],
            env=environment(PYTHONPATH=_PATH),
            cwd=ROOT,
            stdout=log,
            stderr=log,
        )
        try:
            yield process, Path(scratch)
        finally:
            kill_family(process.pid)
            process.wait()


def start_and_kill(folder, client="folder", port=0):
    filesystem = search.filesystem_of(client, port)

    def has_got_there():
        assert process.poll() is None, (scratch / "log").read_text()
        with contextlib.suppress(NoExperimentError):
            trials = tune_durable.open_experiment(f"{folder}/exp", filesystem).trials
            steps = [each.metrics["step"] for trial in trials for each in trial.checkpoints]
            return steps.count(search.LAST_BEFORE_THE_KILL) == len(search.RATES)
        return False

    with script("start", folder, client, port) as (process, scratch):
        wait_until(lambda: time.sleep(1) or has_got_there(), "the checkpoints before the kill")


def resume(folder, client="folder", port=0):
    with script("resume", folder, client, port) as (process, scratch):
        assert process.wait(300) == 0, (scratch / "log").read_text()


def assert_plain_ray_reads_an_undisturbed_run(folder, client, port):
    with script("read", folder, client, port) as (process, scratch):
        assert process.wait(300) == 0, (scratch / "log").read_text()
        found = json.loads((scratch / "found").read_text())
    steps, kill = range(1, search.STEPS + 1), search.LAST_BEFORE_THE_KILL
    for rate in search.RATES:
        totals = list(itertools.accumulate(steps, lambda total, step, r=rate: total * r + step))
        assert found.pop(str(rate)) == {
            "rows": [[step, totals[step - 1], kill if step > kill else 0] for step in steps],
            "checkpoint": search.checkpoint_files(search.STEPS, totals[-1]),
        }
    assert not found
    store = locate(f"{folder}/exp", search.filesystem_of(client, port)).open()
    entries = store.list(recursive=True)
    assert len([each for each in entries if each.name.startswith("checkpoint_")]) == 2
    report = verify(store, deep=True)
    assert report.damage == []
    return {each.path: store.get(each.path) for each in entries if not each.is_folder}


@pytest.mark.parametrize("client", ["pyarrow_azure", "adlfs"])
def test_on_azurite(client):
    with components.azurite() as port:
        clients.pyarrow_azure(port).create_dir("container")
        start_and_kill("container/runs", client, port)
        resume("container/runs", client, port)
        files = assert_plain_ray_reads_an_undisturbed_run("container/runs", client, port)
    assert checks.files_holding(files, components.AZURE_KEY) == []


@pytest.mark.parametrize("client", ["pyarrow_gcs", "gcsfs"])
def test_on_the_gcs_emulator(client):
    with components.gcs_emulator("bucket") as port:
        start_and_kill("bucket/runs", client, port)
        resume("bucket/runs", client, port)
        assert_plain_ray_reads_an_undisturbed_run("bucket/runs", client, port)


@pytest.mark.parametrize("mount", [components.rclone_mount, components.s3fs_mount])
def test_on_a_mounted_bucket_whose_mount_dies_with_the_driver(mount, tmp_path):
    with minio_server() as minio:
        bucket = minio.new_bucket()
        with mount(bucket, tmp_path / "first") as folder:
            start_and_kill(folder)
        with mount(bucket, tmp_path / "second") as folder:
            resume(folder)
        assert_plain_ray_reads_an_undisturbed_run(bucket.name, "s3", minio.port)
