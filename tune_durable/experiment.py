"""Read-only access to a stored experiment: no cluster, no Ray, nothing unpickled."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tune_durable.errors import DamagedJournalError, NoExperimentError, OptionError
from tune_durable.figures import Diagnosis, PhaseFigures, diagnose
from tune_durable.journal import layout, reader, records
from tune_durable.journal.codec import expecting_shape, typed
from tune_durable.journal.frame import parse_json
from tune_durable.journal.moment import Moment
from tune_durable.journal.records import CheckpointRecord, TrialRecord
from tune_durable.storage.base import Store
from tune_durable.storage.location import Place, locate
from tune_durable.transfer.folders import download_folder

if TYPE_CHECKING:
    import pandas
    import pyarrow

_MOST_REFRESHES = 20
_MOST_IDS_NAMED = 5


def open_experiment(
    path: Place, storage_filesystem: Any = None, *, run: int | None = None
) -> "Experiment":
    """The last committed moment of the experiment at `path`, which may still be running.

    `run` picks an earlier run under the same name; see `Experiment.runs`.
    """
    return Experiment(locate(path, storage_filesystem).open(), run)


def require_moment(store: Store, run: int | None = None, before_damage: bool = False) -> Moment:
    if moment := layout.stored_moment(store, None, run, before_damage):
        return moment
    if run is not None and (runs := reader.list_runs(store)):
        known = ", ".join(map(str, runs))
        raise NoExperimentError(f"{store.label} has no run {run}. Choose one of: {known}.")
    raise layout.no_experiment(store)


class Experiment:
    """One consistent moment of an experiment. `refresh` moves on to the newest."""

    def __init__(self, store: Store, run: int | None = None) -> None:
        self.store = store
        self._wanted_run = run
        self.refresh()

    def refresh(self) -> None:
        moment = require_moment(self.store, self._wanted_run)
        record, trials = records.read_run(moment), records.read_trials(moment)
        #: The journal's own form of all that follows, for tools.
        self.moment = moment
        #: Tells this run from all others. It stays the same through resumes and moves.
        self.id: str = record.id
        #: Where it lies, without credentials.
        self.path: str = self.store.label
        self.run: int = self.moment.head.run
        self.finished: bool = record.finished
        self.metric: str | None = record.metric
        self.mode: str | None = record.mode
        #: The versions of Python, Ray and tune_durable that last wrote it.
        self.versions: dict[str, str] = record.versions
        #: Seconds since 1970, by the writer's clock.
        self.committed_at: float = self.moment.written_at
        self.trials: list[TrialRecord] = trials

    def __repr__(self) -> str:
        return f"Experiment({self.path!r}, run={self.run}, trials={len(self.trials)})"

    @property
    def runs(self) -> list[int]:
        """The numbers of all runs under this name."""
        return reader.list_runs(self.store)

    @property
    def figures(self) -> dict[str, PhaseFigures]:
        """What each phase of syncing cost the last driver."""
        return records.read_figures(self.moment)

    def diagnosis(self) -> Diagnosis | None:
        """The slowest phase of syncing, its cause and the remedy."""
        return diagnose(self.figures)

    def goal(self, metric: str | None = None, mode: str | None = None) -> tuple[str, str]:
        """The metric and mode to rank by: those given, or else the experiment's own."""
        metric, mode = metric or self.metric, (mode or self.mode or "").strip().lower()
        if not metric or mode not in ("min", "max"):
            raise OptionError(
                "To rank trials, give a metric and a mode of 'min' or 'max' "
                f"(got {metric!r} and {mode or None!r})."
            )
        return metric, mode

    def trial(self, trial_id: str) -> TrialRecord:
        """By its id, or by its folder's name."""
        for trial in self.trials:
            if trial_id in (trial.id, trial.folder):
                return trial
        known = ", ".join(trial.id for trial in self.trials[:_MOST_IDS_NAMED]) or "none yet"
        more = ", ..." if len(self.trials) > _MOST_IDS_NAMED else ""
        raise OptionError(f"{self.path} has no trial {trial_id!r}. Its trials are: {known}{more}")

    def best_trial(self, metric: str | None = None, mode: str | None = None) -> TrialRecord | None:
        """By each trial's last result. None if no trial has reported the metric."""
        return records.best_of(self.trials, lambda t: t.last_result, *self.goal(metric, mode))

    def best_checkpoint(
        self, metric: str | None = None, mode: str | None = None
    ) -> CheckpointRecord | None:
        """Among all kept checkpoints of all trials."""
        kept = (checkpoint for trial in self.trials for checkpoint in trial.checkpoints)
        return records.best_of(kept, lambda each: each.metrics, *self.goal(metric, mode))

    def download(self, checkpoint: CheckpointRecord, folder: Place) -> Path:
        """Copies a checkpoint's files into a local `folder`, and returns that."""
        target = Path(folder).expanduser()
        download_folder(self.store, checkpoint.path, target, expected=checkpoint.files)
        return target

    def results(self, trial_id: str | None = None) -> "pandas.DataFrame":
        """One row for each reported step, of one trial or all. Nested keys are joined by "/"."""
        import pandas

        return pandas.json_normalize(self._rows(trial_id), sep="/")

    def results_table(self, trial_id: str | None = None) -> "pyarrow.Table":
        """`results` as an Arrow table. A column of mixed types becomes text."""
        import pyarrow

        columns = {}
        for name, column in self.results(trial_id).items():
            try:
                columns[name] = pyarrow.array(column, from_pandas=True)
            except (pyarrow.ArrowException, OverflowError):
                columns[name] = pyarrow.array(column.map(str, na_action="ignore"), from_pandas=True)
        return pyarrow.table(columns)

    def _rows(self, trial_id: str | None) -> list[Any]:
        logs = self._read_files(
            lambda: [
                f"{trial.folder}/{layout.RESULT_FILE}"
                for trial in (self.trials if trial_id is None else [self.trial(trial_id)])
                if trial.folder
            ]
        )
        rows = []
        for path, content in logs.items():
            try:
                with expecting_shape():
                    rows += [typed(parse_json(row), dict) for row in content.splitlines() if row]
            except DamagedJournalError as error:
                raise DamagedJournalError(f"A row of {path!r} is damaged: {error}.") from None
        return rows

    def _read_files(self, paths: Callable[[], list[str]]) -> dict[str, bytes]:
        refreshes = 0
        while True:
            wanted = paths()
            try:
                files = reader.read_files(self.store, self.moment, set(wanted).__contains__)
                return {path: files[path] for path in wanted if path in files}
            except reader.VanishedError:
                # A live writer has compacted this moment away.
                if (refreshes := refreshes + 1) > _MOST_REFRESHES:
                    raise
                self.refresh()
