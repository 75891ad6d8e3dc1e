"""Prints the trials of an experiment, or their steps."""

from tune_durable.cli import output, table
from tune_durable.cli.table import Column
from tune_durable.commands.results import Results
from tune_durable.commands.tables import columns_of
from tune_durable.experiment.ranking import STEP
from tune_durable.experiment.rows import Row

_LONGEST_ID = 24
_MOST_NAMED = 6


def show_trials(results: Results, as_json: bool) -> None:
    trials = results.trials
    if as_json:
        output.show_json({**vars(results), "trials": [vars(each) for each in trials]})
        return
    if not trials:
        output.show(output.line("No trials yet."))
        return
    value = [Column(results.metric, [each.value for each in trials])] if results.metric else []
    hidden = table.show(
        [
            *([Column("#", [each.rank for each in trials])] if results.mode else []),
            Column("trial", [each.id for each in trials], _LONGEST_ID),
            Column("status", [each.status for each in trials]),
            Column("step", [each.step for each in trials]),
            *value,
            *(
                Column(name, [each.parameters.get(name) for each in trials], 16)
                for name in results.parameters
            ),
        ]
    )
    count = output.count(results.total, "trial")
    count = count if len(trials) == results.total else f"{len(trials)} of {count}"
    if results.metric and results.mode:
        order = f"best first by their {results.by} {results.metric} ({results.mode})"
    else:
        order = f"not ranked: give {'' if results.metric else '--metric and '}--mode"
    output.show_wrapped(f"{count}, {order}.", table.width())
    _name_hidden(hidden)


def show_steps(rows: list[Row], metric: str | None, as_json: bool) -> None:
    if as_json:
        output.show_json(rows)
    elif not rows:
        output.show(output.line("No results yet."))
    else:
        present = columns_of(rows)
        names = dict.fromkeys([*filter(present.__contains__, ["trial_id", STEP, metric]), *present])
        _name_hidden(table.show([Column(n, [row.get(n) for row in rows]) for n in names if n]))


def _name_hidden(titles: list[str]) -> None:
    if titles:
        rest = len(titles) - _MOST_NAMED
        named = ", ".join(titles[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
        output.show_wrapped(f"No room for {named}. --json and --output have all.", table.width())
