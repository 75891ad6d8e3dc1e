"""Prints what `pull` did."""

from pathlib import Path

from tune_durable.cli import output
from tune_durable.commands.pull import Pulled
from tune_durable.figures import format_bytes
from tune_durable.journal.records import metric_value


def show(pulled: Pulled, folder: Path, everything: bool) -> None:
    first = pulled.checkpoints[0]
    what = output.count(len(pulled.checkpoints), "checkpoint") if everything else first.path
    if pulled.metric:
        what += f" ({pulled.metric} = {metric_value(first.metrics, pulled.metric):.6g})"
    files, size = output.count(pulled.fetched_files, "file"), format_bytes(pulled.fetched_bytes)
    had = f"; {pulled.files_already_there} already there" if pulled.files_already_there else ""
    outcome = f"Fetched {files} ({size}){had}."
    if pulled.gone:
        outcome += f" The experiment has let go of {len(pulled.gone)} more meanwhile."
    output.show(output.line(f"Pulled {what} into {folder}"), output.line(outcome))
