"""What must hold of a stored experiment, checked from its files alone."""

import base64
import csv
import json
import pickle
import pickletools
import re
from pathlib import Path

from tests.support import s3
from tests.support.searches import advance
from tune_durable.journal.frame import unseal
from tune_durable.tune.state.logs import event_steps


def trial_folders(experiment):
    return sorted(path.parent for path in Path(experiment).glob("*/result.json"))


def rows_of(folder, name="result.json"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def checkpoints_of(folder):
    return sorted(folder.glob("checkpoint_*"))


def tensorboard_steps(folder):
    """The step of each point of the `score` curve."""
    steps = []
    for file in sorted(folder.glob("events.out.tfevents.*")):
        data, start = file.read_bytes(), 0
        for step, end in event_steps(data):
            if b"ray/tune/score" in data[start:end] and b"hparams" not in data[start:end]:
                steps.append(step)
            start = end
    return steps


def assert_logs_agree(folder, uncharted=()):
    rows = rows_of(folder)
    with (folder / "progress.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert [(int(r["step"]), float(r["score"])) for r in table] == [
        (row["step"], row["score"]) for row in rows
    ]
    steps = (row["training_iteration"] for row in rows)
    assert tensorboard_steps(folder) == [step for step in steps if step not in uncharted]


def assert_each_step_once(experiment, trials, steps, uncharted=None):
    """`uncharted`: by trial folder, the steps that TensorBoard had lost before the test began."""
    folders = trial_folders(experiment)
    assert len(folders) == trials
    for folder in folders:
        rows, value = rows_of(folder), 0.0
        assert [row["step"] for row in rows] == list(range(1, steps + 1))
        for row in rows:
            value = advance(value, row["step"], row["config"])
            assert row["score"] == value
        assert_logs_agree(folder, (uncharted or {}).get(folder, ()))


def files_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_files(files, folder):
    for name, data in files.items():
        if name and not name.endswith("/"):  # Others are the folder markers of plain Ray.
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
    return Path(folder)


def files_holding(files, text):
    """Also where the text is compressed, or in hex or base64, as Ray nests its pickles."""
    forms = [text.encode()]
    for _ in range(3):
        forms.append(forms[-1].hex().encode())
    forms += [base64.b64encode(b"x" * shift + text.encode())[4:-4] for shift in range(3)]
    is_journal = re.compile(r".*\.(commit|snapshot|segment)").fullmatch
    unpacked = {name: unseal(data) if is_journal(name) else data for name, data in files.items()}
    return [name for name, data in unpacked.items() if any(form in data for form in forms)]


def assert_is_finished_tuner(data):
    """Plain Ray's file, inside a call that needs the package only where it is installed."""
    *_, plain = (value for _, value, _ in pickletools.genops(data) if isinstance(value, bytes))
    assert b"load_finished_tuner" in data
    assert b"tune_durable" not in plain
    assert "_run_config" in pickle.loads(plain)


def assert_no_credentials(files):
    assert files
    assert files_holding(files, s3.SECRET_KEY) == files_holding(files, s3.ACCESS_KEY) == []
