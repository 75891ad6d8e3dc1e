"""What a run has left, as its user would find it. Nothing is left out here; see `allowed`."""

import csv
import json
from pathlib import Path

from ray import tune

from tests.differential.content import describe
from tests.differential.stage import PLAIN

_OWN_ASPECT = ("result.json", "progress.csv", "set_aside.jsonl")


def outcome_of(stage, results):
    """Plain data: for each trial, a dict of aspects."""
    reopened = tune.ResultGrid(tune.ExperimentAnalysis(str(stage.storage / stage.script.name)))
    ends = {result.config["trial"]: _end(result) for result in reopened}
    trials = sorted(results, key=lambda result: result.config["trial"])
    folders = {Path(result.path) for result in trials}
    others = [path for path in stage.storage.glob("*/*") if path not in folders]
    names = sorted(str(path.relative_to(stage.storage)) for path in others)
    return [
        {
            **_trial(stage, each),
            "end, reopened": ends.get(each.config["trial"]),
            "other names": names,
        }
        for each in trials
    ]


def _trial(stage, result):
    index, folder = result.config["trial"], Path(result.path)
    told = [each[1:] for each in stage.noted("callback") if each[0] == index]
    checkpoints = [_checkpoint(each, metrics) for each, metrics in result.best_checkpoints]
    saved = {name: _files(folder / name) for name in stage.noted(f"saved {index}", [])}
    latest = result.checkpoint and Path(result.checkpoint.path).name
    known = {*saved, *(each["name"] for each in checkpoints), latest}
    staging = Path(stage.noted(f"staging {index}"))
    return {
        "folder": str(folder.relative_to(stage.storage)),
        "end": _end(result),
        **_contents(folder, known),
        "left on the driver": _contents(staging) if stage.side == PLAIN else None,
        "checkpoints": checkpoints,
        "saved by itself": saved,
        "results told to the callback": [detail for event, detail in told if event == "result"],
        "checkpoints told to the callback": [step for event, step in told if event == "checkpoint"],
        "events told to the callback": [event for event, detail in told if detail is None],
        "shown to the scheduler": [
            s for trial, s in stage.noted("scheduler", []) if trial == index
        ],
    }


def _contents(folder, checkpoints=()):
    errors, elsewhere = folder / "error.txt", {*_OWN_ASPECT, *checkpoints}
    return {
        "rows": _rows(folder / "result.json"),
        "rows set aside": _rows(folder / "set_aside.jsonl"),
        "progress.csv": _scores(folder / "progress.csv"),
        "failures in error.txt": errors.read_text().count("Failure #") if errors.exists() else 0,
        "files": {k: v for k, v in _files(folder).items() if k.partition("/")[0] not in elsewhere},
    }


def _end(result):
    cause = getattr(result.error, "cause", None)
    return {
        **{key: result.metrics.get(key) for key in ("score", "training_iteration")},
        "error": result.error and repr(cause or type(result.error)),
        "config": result.config,
        "latest checkpoint": result.checkpoint and _files(Path(result.checkpoint.path)),
    }


def _checkpoint(checkpoint, metrics):
    folder = Path(checkpoint.path)
    return {"name": folder.name, "score": metrics["score"], "files": _files(folder)}


def _files(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): describe(path.read_bytes()) for path in files}


def _rows(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


def _scores(file):
    if not file.exists():
        return []
    with file.open(newline="") as stream:
        return [row["score"] for row in csv.DictReader(stream)]
