"""What syncing costs, in requests, bytes and threads. Times belong to the benchmarks."""

import tempfile
import threading
from collections import Counter
from pathlib import Path

import pytest
from ray import tune

import tune_durable
from tests.support import checks, searches
from tests.support.driven import Driven
from tests.support.proxy import Proxy
from tests.support.s3 import Server
from tune_durable import DurableSyncConfig
from tune_durable.storage.retry import RetryingStore
from tune_durable.tune.state.capture import FINISHED_TRIALS_STAGED


def outside_the_journal(requests):
    return [line for line in requests if "_tune_durable" not in line]


def test_the_control_loop_never_calls_storage_and_files_cost_one_request(here, bucket, monkeypatch):
    in_loop, threads = threading.Event(), set()
    request = RetryingStore._try

    def watched(self, *arguments, **options):
        if in_loop.is_set():
            threads.add(threading.current_thread())
        return request(self, *arguments, **options)

    class Loop(searches.Watcher):
        def on_step_begin(self, **info):
            in_loop.set()

        def on_step_end(self, **info):
            in_loop.clear()

    monkeypatch.setattr(RetryingStore, "_try", watched)
    spec = {"samples": 6, "keep": 2, "config": {"steps": 5, "pause": 0.05}}
    with Proxy(bucket.server.port) as proxy:
        config = DurableSyncConfig(commit_period=0.1)
        searches.tuner_of(spec, bucket.name, config, Server(proxy.port).pyarrow(), [Loop()]).fit()

    assert threads
    assert threading.main_thread() not in threads
    requests = outside_the_journal(proxy.requests)
    writes = Counter(line.split()[1] for line in requests if line.startswith("PUT"))
    assert not [path for path in writes if path.endswith("/")]
    assert {n for path, n in writes.items() if "checkpoint_0" in path} == {1}
    assert max(n for path, n in writes.items() if path.endswith("result.json")) <= 2
    assert max(n for path, n in writes.items() if "experiment_state" in path) <= 2
    # Ray's own filesystem would show here: it reads logs back, and asks before it writes.
    assert not [line for line in requests if line.startswith("GET") and "?" not in line]
    checkpoints, trials = 6 * 5, 6
    assert len(requests) <= 4 * checkpoints + 8 * trials + 20


def test_actors_start_beside_the_first_snapshot_and_trials_after_it(here, bucket):
    loop_has_begun, seen = threading.Event(), {}

    class Order(searches.Watcher):
        def on_step_end(self, iteration, **info):
            if iteration >= 5:
                loop_has_begun.set()

        def on_trial_start(self, **info):
            seen["at the start"] = list(bucket.contents("exp/"))

        def on_experiment_end(self, trials, **info):
            seen["at the end"] = bucket.contents(f"exp/{trials[0].relative_logdir}/")

    def hold_back(line):
        if line.startswith("PUT") and "0000000000-run1.snapshot" in line:
            seen["before"] = [each for each in proxy.requests if not each.startswith("GET")]
            seen["beside"] = loop_has_begun.wait(20)

    with Proxy(bucket.server.port) as proxy:
        proxy.answer, filesystem = hold_back, Server(proxy.port).pyarrow()
        spec = {"samples": 1, "config": {"steps": 2}}
        results = searches.tuner_of(
            spec, bucket.name, DurableSyncConfig(), filesystem, [Order()]
        ).fit()

    assert seen["beside"]
    assert len(seen["before"]) == 4  # tuner.pkl, the gate, the claim and the snapshot itself.
    assert ".validate_storage_marker" in seen["at the start"]
    assert seen["at the end"]["result.json"].count(b"\n") == 2
    assert len(results[0].metrics_dataframe) == 2
    # The results come from memory, so nothing follows the release of the lease.
    assert "/beats/" in proxy.requests[-1]


def test_opening_takes_a_few_requests_however_many_trials(here, bucket):
    driven = Driven(bucket.name, DurableSyncConfig(), filesystem=bucket.server.pyarrow())
    driven.finish_trials(60)
    driven.flush()
    tune_durable.install()
    with Proxy(bucket.server.port) as proxy:
        filesystem = Server(proxy.port).pyarrow()
        analysis = tune.ExperimentAnalysis(f"{bucket.name}/exp", storage_filesystem=filesystem)
    assert [len(frame) for frame in analysis.trial_dataframes.values()] == [1] * 60
    assert len(proxy.requests) < 12


@pytest.mark.parametrize(
    "way", ["bare", pytest.param("install", marks=pytest.mark.variant), "auto_resume"]
)
def test_restoring_a_finished_search_writes_no_state(here, bucket, way):
    spec = {"samples": 2, "keep": 1, "config": {"steps": 12}}
    config = DurableSyncConfig(auto_resume=True, commit_period=0)
    searches.tuner_of(spec, bucket.name, config, bucket.server.pyarrow()).fit()
    tune_durable.install() if way == "install" else tune_durable.uninstall()
    with Proxy(bucket.server.port) as proxy:
        filesystem = Server(proxy.port).pyarrow()
        if way == "auto_resume":
            results = searches.tuner_of(spec, bucket.name, config, filesystem).fit()
        else:
            results = searches.restore(
                spec, f"{bucket.name}/exp", storage_filesystem=filesystem
            ).fit()

    assert [len(result.metrics_dataframe) for result in results] == [12, 12]
    writes = [line for line in proxy.requests if not line.startswith(("GET", "HEAD"))]
    assert writes == [line for line in writes if "/claims/" in line or "/beats/" in line]
    assert len(proxy.requests) <= 100


def test_a_commit_costs_what_changed_and_finished_trials_leave_staging(here, tmp_path):
    driven = Driven(tmp_path, DurableSyncConfig())
    trial, sizes = driven.start_trial(), []
    for count in 10, 300:
        driven.finish_trials(count)
        driven.flush()
        sizes.append(driven.commit_bytes(lambda: driven.report(trial))[0])
    assert max(sizes) < 2 * min(sizes)
    staged = list(Path(trial.local_experiment_path).glob("*/result.json"))
    assert len(staged) == FINISHED_TRIALS_STAGED + 1
    assert len(checks.trial_folders(tmp_path / "exp")) >= 310


def test_a_commit_does_not_repeat_a_trials_checkpoint_history(here, tmp_path):
    driven = Driven(tmp_path, DurableSyncConfig())
    trial, sizes = driven.start_trial(), []

    def step():
        driven.report(trial)
        driven.checkpoint(trial)

    for count in 10, 1000:
        for _ in range(count):
            step()
        driven.flush()
        sizes.append(driven.commit_bytes(step)[0])
    assert max(sizes) < 2 * min(sizes)


def test_a_commit_does_not_repeat_the_rest_of_a_grid(here, tmp_path):
    sizes = []
    for points in 20, 10_000:
        space = (
            {"x": tune.grid_search(list(range(points)))}
            if points < 100
            else {n: tune.grid_search(list(range(100))) for n in "xy"}
        )
        driven = Driven(tmp_path / str(points), DurableSyncConfig(), space)
        driven.start_trial()
        driven.flush()
        sizes.append(driven.commit_bytes(driven.start_trial)[0])
    assert max(sizes) < 2 * min(sizes)


@pytest.mark.parametrize("rows", [100, 1000])
def test_bytes_sent_grow_linearly_with_a_long_wide_log(here, tmp_path, rows):
    driven = Driven(tmp_path, DurableSyncConfig(sync_period=0), metrics=300)
    trial = driven.start_trial()
    driven.flush()
    session = driven.manager.stage.threads
    for row in range(1, rows + 1):
        driven.report(trial)
        if row % 25 == 0:
            driven.commit_bytes(lambda: None)
            session._publisher.wake()
            assert session._publisher.wait(60)
    driven.controller.stop_trial(trial)
    driven.flush()
    final = sum(len(data) for data in checks.files_of(Path(trial.path)).values())
    assert len(checks.rows_of(Path(trial.path))) == rows
    assert (
        sum(driven.manager.meters[phase].read().bytes for phase in ("commit", "view")) < 5 * final
    )


def test_an_artifact_is_sent_once_unless_it_changes(here, bucket):
    def train(config):
        Path("constant.bin").write_bytes(b"x")
        for step in range(1, 5):
            Path("changing.txt").write_text(str(step))
            searches.api.report({"step": step}, checkpoint=searches.api.Checkpoint(config["empty"]))

    with Proxy(bucket.server.port) as proxy, tempfile.TemporaryDirectory() as empty:
        analysis = tune.run(
            train,
            config={"empty": empty},
            storage_path=bucket.name,
            storage_filesystem=Server(proxy.port).pyarrow(),
            sync_config=DurableSyncConfig(sync_artifacts=True),
            verbose=0,
        )
    assert len([line for line in proxy.requests if "constant.bin" in line]) == 1
    assert bucket.contents(analysis.trials[0].path.partition("/")[2])["/changing.txt"] == b"4"


def test_while_storage_is_away_changes_wait_on_disk_and_go_as_one_commit(here, bucket):
    with Proxy(bucket.server.port) as proxy:
        config, filesystem = DurableSyncConfig(commit_period=0), Server(proxy.port).pyarrow()
        driven = Driven(bucket.name, config, filesystem=filesystem)
        trial, manager = driven.start_trial(), driven.manager
        driven.flush()
        before = {phase: meter.read() for phase, meter in manager.meters.items()}
        proxy.refuse = lambda line: True
        for _ in range(200):
            driven.report(trial)
            manager.schedule.next_capture = 0  # However slow this machine is, a capture is due.
            driven.controller.checkpoint()
        assert manager.meters["capture"].read().rounds - before["capture"].rounds == 1
        proxy.refuse = lambda line: False
        driven.flush()
        assert manager.meters["commit"].read().rounds - before["commit"].rounds <= 2
        manager.abandon()
    assert len(tune_durable.open_experiment(bucket.uri("exp")).results()) == 200
