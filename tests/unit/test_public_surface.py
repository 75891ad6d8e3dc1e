"""A program written against a release keeps working: all that one offered is recorded here.

Additions pass. Add them here when they are released, and never take an entry out. Only public
names are used, so that private modules are free to move.
"""

import importlib
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pandas
import pyarrow
import pytest

import tune_durable
from tests.support import searches
from tune_durable.cli.app import run

STORED = Path(__file__).parents[1] / "formats/1"
FINISHED = STORED / "finished"


def _sync_config(
    sync_period=30,
    *,
    sync_timeout=1800,
    sync_artifacts=False,
    sync_artifacts_on_checkpoint=True,
    commit_period=1,
    lease_timeout=15,
    auto_resume=False,
    mirrors=(),
    local_checkpoints=None,
): ...


# Each function stands for the parameters of the name before it.
EXPORTED = {
    "DurableCallback": lambda: ...,
    "DurableExperimentStateManager": lambda *, storage, checkpoint_period: ...,
    "DurableSyncConfig": _sync_config,
    "DurableSyncer": lambda storage_filesystem=None, sync_period=30, sync_timeout=1800: ...,
    "LocalCheckpoints": lambda folder, keep="best", *, metric=None, mode=None: ...,
    "Mirror": lambda target, sync=None, *, storage_filesystem=None, timeout=None: ...,
    "install": lambda sync_config=None: ...,
    "open_experiment": lambda path, storage_filesystem=None, *, run=None: ...,
    "uninstall": lambda: ...,
}
SYNCER_METHODS = {
    "sync_up": lambda local_dir, remote_dir, exclude=None: ...,
    "sync_down": lambda remote_dir, local_dir, exclude=None: ...,
    "delete": lambda remote_dir: ...,
    "wait": lambda timeout=None: ...,
    "retry": lambda: ...,
    "reset": lambda: ...,
    "close": lambda: ...,
}
EXPERIMENT_METHODS = {
    "trial": lambda trial_id: ...,
    "results": lambda trial_id=None: ...,
    "results_table": lambda trial_id=None: ...,
    "best_trial": lambda metric=None, mode=None: ...,
    "best_checkpoint": lambda metric=None, mode=None: ...,
    "download": lambda checkpoint, folder: ...,
    "diagnosis": lambda: ...,
    "refresh": lambda: ...,
}
# Stored pickles hold these names, and the positional arguments of the functions.
PICKLED = {
    "tune_durable.tune.pickling.bind": [("filesystem",), ("storage", "folder", 0)],
    "tune_durable.tune.tuner.load_tuner": [(b"stored",), (b"stored", b"param_space")],
    "tune_durable.tune.callback.DurableCallback": [()],
}
ERRORS = {
    "TuneDurableError": [],
    "OptionError": ["ValueError"],
    "UnsupportedRayError": [],
    "StorageError": [],
    "StorageFullError": ["StorageError"],
    "UnsafePathError": [],
    "NoExperimentError": ["ValueError", "FileNotFoundError"],
    "DamagedJournalError": [],
    "NewerFormatError": [],
    "LeaseHeldError": [],
    "LeaseLostError": [],
    "ResumeError": [],
    "FlushError": [],
}
FLAGS = {
    "status": "--json --watch --interval=1 --metric=m --mode=min --run=1",
    "verify": "--json --run=1",
    "pull": "--best --trial=t --all --metric=m --mode=max --replace --run=1",
    "doctor": "--json",
    "export": "--run=1 --before-damage",
}

# A shape is a type, a dict of the shapes of keys or attributes, or a list with that of each item.
NUMBER, NONE = int | float, type(None)
PHASE = {
    **dict.fromkeys(["rounds", "requests", "bytes", "retries"], int),
    **dict.fromkeys(["seconds", "slowest_round", "request_seconds"], NUMBER),
    **dict.fromkeys(["bulk_seconds", "retry_seconds"], NUMBER),
    **dict.fromkeys(["largest", "slowest"], dict),
}
FIGURES = dict.fromkeys(
    ["capture", "queue", "commit", "view", "checkpoint upload", "delete", "mirror"], PHASE
)
DIAGNOSIS = dict.fromkeys(["phase", "cause", "item", "message"], str)
VERSIONS = dict.fromkeys(["python", "ray", "tune_durable"], str)
TRIAL = {"id": str, "status": str, "folder": str, "config": dict, "last_result": dict}
CHECKPOINT = {"trial_id": str, "path": str, "metrics": dict, "files": {"state.json": int}}
RUN = {
    **dict.fromkeys(["path", "metric", "mode"], str),
    "run": int,
    "finished": bool,
    "committed_at": NUMBER,
    "versions": VERSIONS,
}
EXPERIMENT = {
    **RUN,
    "runs": [int],
    "trials": [{**TRIAL, "checkpoints": [CHECKPOINT]}],
    "figures": FIGURES,
}
STATUS = {
    **RUN,
    "writer": {"state": str, "host": str, "pid": int, "last_heard_seconds": NUMBER | NONE},
    "commit_age_seconds": NUMBER,
    "trials": int,
    "trials_by_state": {"TERMINATED": int},
    "best_trial": {**TRIAL, "value": NUMBER, "latest_checkpoint": str},
    "other_runs": list,
    "notices": list,
}
OTHER_RUN = {
    "run": int,
    "trials": int,
    "finished": bool,
    "commit_age_seconds": NUMBER,
    "error": str | NONE,
}
FINDING = {"part": str, "path": str, "problem": str}
VERIFY = {
    **dict.fromkeys(["run", "journal_objects", "checkpoints", "view_files"], int),
    "ok": bool,
    "path": str,
    "damage": [FINDING],
    "notes": [FINDING],
    "advice": [str],
}
DOCTOR = {
    "path": str,
    "store": {
        **dict.fromkeys(["write_seconds", "read_seconds", "list_seconds", "parallel_gain"], NUMBER),
        **dict.fromkeys(["upload_bytes_per_second", "download_bytes_per_second"], NUMBER),
        "abilities": dict.fromkeys(
            ["write", "read_after_write", "list_after_write", "create_if_absent", "delete"], bool
        ),
        "problems": list,
    },
    "figures": FIGURES,
    "diagnosis": DIAGNOSIS,
    "notice": str | NONE,
}


def assert_takes_every_call_of(released, function):
    before, now = (inspect.signature(each).parameters for each in (released, function))
    for position, (name, old) in enumerate(before.items()):
        assert name in now, f"{name} is gone"
        if old.kind is old.KEYWORD_ONLY:
            assert now[name].kind in (old.KEYWORD_ONLY, old.POSITIONAL_OR_KEYWORD), name
        else:
            assert (list(now).index(name), now[name].kind) == (position, old.kind), name
        assert old.default is old.empty or now[name].default == old.default, name
    required = [name for name, old in before.items() if old.default is old.empty]
    inspect.signature(function).bind(**dict.fromkeys(required))


def assert_shape(value, shape, where="it"):
    if isinstance(shape, dict):
        for name, inner in shape.items():
            member = value[name] if isinstance(value, dict) else getattr(value, name)
            assert_shape(member, inner, f"{where}.{name}")
    elif isinstance(shape, list):
        assert isinstance(value, list), where
        assert value, f"{where} is empty"
        for item in value:
            assert_shape(item, shape[0], f"{where}[]")
    else:
        assert isinstance(value, shape), where


def code_of(*arguments):
    return run([str(each) for each in arguments])


@pytest.fixture
def json_of(capsys):
    def json_of(*arguments, code=0):
        assert code_of(*arguments, "--json") == code
        return json.loads(capsys.readouterr().out)

    return json_of


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FINISHED, tmp_path / "exp")


@pytest.fixture
def _uninstalled():
    yield
    tune_durable.uninstall()


def test_every_name_is_still_exported():
    assert {*EXPORTED, "TuneDurableError", "__version__"} <= set(tune_durable.__all__)
    assert isinstance(tune_durable.__version__, str)


@pytest.mark.parametrize("name", EXPORTED)
def test_functions_and_classes_take_the_same_calls(name):
    assert_takes_every_call_of(EXPORTED[name], getattr(tune_durable, name))


@pytest.mark.parametrize("name", SYNCER_METHODS)
def test_a_syncers_methods_take_the_same_calls(name):
    assert_takes_every_call_of(SYNCER_METHODS[name], getattr(tune_durable.DurableSyncer(), name))


@pytest.mark.parametrize("name", EXPERIMENT_METHODS)
def test_an_experiments_methods_take_the_same_calls(name):
    method = getattr(tune_durable.open_experiment(FINISHED), name)
    assert_takes_every_call_of(EXPERIMENT_METHODS[name], method)


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("DurableCallback", "Callback"),
        ("DurableExperimentStateManager", "_ExperimentCheckpointManager"),
        ("DurableSyncConfig", "SyncConfig"),
        ("DurableSyncer", "Syncer"),
    ],
)
def test_classes_still_extend_those_of_ray(name, base):
    bases = getattr(tune_durable, name).__mro__
    assert base in [each.__name__ for each in bases if each.__module__.startswith("ray.")]


@pytest.mark.usefixtures("_uninstalled")
def test_options_can_be_read_back(tmp_path):
    mirror = {"target": "copy", "sync": None, "storage_filesystem": None, "timeout": 5}
    local = {"folder": str(tmp_path), "keep": "latest", "metric": "loss", "mode": "min"}
    config = {
        "sync_period": 2,
        "sync_timeout": 3,
        "sync_artifacts": True,
        "sync_artifacts_on_checkpoint": False,
        "commit_period": 4,
        "lease_timeout": 5,
        "auto_resume": True,
        "mirrors": [tune_durable.Mirror(**mirror)],
        "local_checkpoints": tune_durable.LocalCheckpoints(**local),
    }
    for name, given in (
        ("Mirror", mirror),
        ("LocalCheckpoints", local),
        ("DurableSyncConfig", config),
    ):
        made = getattr(tune_durable, name)(**given)
        assert {option: getattr(made, option) for option in given} == given
    assert isinstance(made, searches.api.SyncConfig)


def test_an_opened_experiment_gives_the_same_kinds_of_things(tmp_path):
    experiment = tune_durable.open_experiment(FINISHED)

    assert_shape(experiment, EXPERIMENT)
    assert_shape(experiment.trial(experiment.best_trial().id), TRIAL)
    assert_shape(experiment.best_checkpoint(), CHECKPOINT)
    assert_shape(experiment.diagnosis(), DIAGNOSIS)
    assert str(experiment.diagnosis()) == experiment.diagnosis().message
    assert isinstance(experiment.results(), pandas.DataFrame)
    assert isinstance(experiment.results_table(), pyarrow.Table)
    assert {"trial_id", "score", "config/x"} <= set(experiment.results().columns)
    assert experiment.download(experiment.best_checkpoint(), tmp_path) == tmp_path
    assert (tmp_path / "state.json").is_file()


@pytest.mark.parametrize("name", PICKLED)
def test_what_stored_pickles_call_is_where_they_look(name):
    module, _, attribute = name.rpartition(".")
    signature = inspect.signature(getattr(importlib.import_module(module), attribute))
    for arguments in PICKLED[name]:
        signature.bind(*arguments)


@pytest.mark.parametrize("name", ERRORS)
def test_errors_unpickle_and_are_caught_as_before(name):
    error = getattr(importlib.import_module("tune_durable.errors"), name)("why")

    assert isinstance(error, tune_durable.TuneDurableError)
    assert {"Exception", *ERRORS[name]} <= {base.__name__ for base in type(error).__mro__}
    assert str(error) == "why"


@pytest.mark.parametrize("command", FLAGS)
def test_commands_know_their_flags(command):
    for flag in [*FLAGS[command].split(), "--endpoint-url=http://127.0.0.1", "-h"]:
        assert code_of(command, flag, "--help") == 0, flag
    assert code_of(command, "--no-such-flag", "--help") == 2


def test_commands_take_their_arguments_in_the_same_order(copy, tmp_path):
    assert code_of("pull", copy, tmp_path / "best") == 0
    assert (tmp_path / "best/state.json").is_file()
    assert code_of("export", copy, tmp_path / "plain") == 0
    assert (tmp_path / "plain/tuner.pkl").is_file()
    assert code_of("export", copy) == 0


def test_the_command_tells_its_version(capsys):
    assert code_of("--version") == 0
    assert capsys.readouterr().out.split() == ["tune-durable", tune_durable.__version__]


def test_status_keeps_its_json_keys(json_of):
    assert_shape(json_of("status", FINISHED), STATUS)
    assert_shape(json_of("status", STORED / "two-runs")["other_runs"], [OTHER_RUN])


def test_verify_keeps_its_json_keys(json_of, copy):
    weights = next(copy.glob("*/checkpoint_000000/weights.bin"))
    shutil.copytree(weights.parent, weights.parent.with_name("checkpoint_000009"))
    weights.unlink()

    report = json_of("verify", copy, code=1)

    assert_shape(report, VERIFY)
    assert (report["damage"][0]["part"], report["notes"][0]["part"]) == ("checkpoint", "leftover")


def test_doctor_keeps_its_json_keys(json_of, copy):
    assert_shape(json_of("doctor", copy), DOCTOR)


def test_a_journal_too_damaged_to_read_exits_with_1(copy):
    for snapshot in copy.glob("_tune_durable/journal/*.snapshot"):
        snapshot.write_bytes(snapshot.read_bytes()[:-1])

    assert [code_of(command, copy) for command in ("status", "verify", "export")] == [1, 1, 1]


def test_other_errors_exit_with_2(tmp_path):
    assert [code_of(command, tmp_path) for command in ("status", "verify", "export")] == [2, 2, 2]
    assert code_of("pull", FINISHED, tmp_path, "--trial", "unknown") == 2
    assert code_of("no-such-command") == 2


def test_ctrl_c_exits_with_130(monkeypatch):
    class Interrupted(io.StringIO):
        def write(self, text):
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdout", Interrupted())
    assert code_of("status", FINISHED, "--json") == 130


def test_the_module_runs_as_the_command_and_exits_with_141_once_its_reader_is_gone():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        command = [sys.executable, "-m", "tune_durable", "status", FINISHED]
        assert subprocess.run(command, stdout=pipe, check=False).returncode == 141


def test_the_command_and_the_pytest_flag_are_installed(pytestconfig):
    (script,) = metadata.entry_points(group="console_scripts", name="tune-durable")
    assert callable(script.load())
    assert isinstance(pytestconfig.getoption("--tune-durable"), bool)
