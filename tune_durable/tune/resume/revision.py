"""Carries out a verdict on the script: in Tune's objects, and in the next commit with them."""

import functools
import json
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ray.tune import schedulers
from ray.tune.experiment import Trial
from ray.tune.result import DONE
from ray.tune.search.sample import Domain
from ray.tune.stopper import FunctionStopper
from ray.tune.utils import flatten_dict

from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.model import endings, layout, revisions
from tune_durable.tune import trial_events as e
from tune_durable.tune.resume.launch import Launch
from tune_durable.tune.resume.searcher_edits import SearcherEdits
from tune_durable.tune.resume.stopper_edits import StopperEdits
from tune_durable.tune.rules import edits, plan, space
from tune_durable.tune.rules import script as s
from tune_durable.tune.rules.extension import Outcome, Standing, outcome
from tune_durable.tune.rules.naming import listed
from tune_durable.tune.script import describe
from tune_durable.tune.state import parts, replay, stoppers
from tune_durable.tune.state.capture import Capture
from tune_durable.tune.state.patches import Patch, bring_up_to_date
from tune_durable.tune.state.placeholders import Resolvers
from tune_durable.tune.state.searcher import SEARCHER, concurrency_limit, ignore_trials
from tune_durable.tune.state.tracked import Tracked

logger = logging.getLogger(__name__)

#: Gives the files whose paths it is asked for.
ReadFiles = Callable[[Callable[[str], bool]], Mapping[str, bytes]]


class Revised(NamedTuple):
    trials: list[Tracked]
    #: Those whose end the searcher and the scheduler have yet to hear of.
    ended: list[Any]
    has_scheduler: bool


class Reviser:
    """Make it before the stored state is loaded, which overwrites the script's settings."""

    def __init__(
        self,
        verdict: edits.Verdict,
        unrecorded: s.Script,
        on_change: str | None,
        launch: Launch,
        capture: Capture,
        base: ExperimentState | None,
    ) -> None:
        """`unrecorded` has the script's settings that the run has no record of."""
        self.verdict, self._unrecorded, self._on_change = verdict, unrecorded, on_change
        self._launch, self._capture, self._base = launch, capture, base
        self._state, self._search = capture.controller_state, capture.parts.search
        self._searcher = SearcherEdits(launch, capture, verdict)
        self._stopper = StopperEdits(capture.parts, verdict, base)
        self._keep_a_scheduler_that_was_left_out()
        self._given_scheduler = dict(vars(self._search.scheduler))
        #: The parts that the script's own replace.
        self.replaced = {SEARCHER} if verdict.replaces_searcher else set()
        self.replaced |= {parts.SCHEDULER} if verdict.concerns(s.SCHEDULER) else set()

    def _keep_a_scheduler_that_was_left_out(self) -> None:
        stored = getattr(schedulers, self.verdict.script.settings.get(s.SCHEDULER, ""), None)
        is_left_out = type(self._search.scheduler) is schedulers.FIFOScheduler
        is_stored = self._base and parts.SCHEDULER not in self._state.behind
        if is_left_out and is_stored and stored not in (None, schedulers.FIFOScheduler):
            self._capture.parts.use_scheduler(object.__new__(stored))

    def apply(
        self, trials: list[Tracked], has_scheduler: bool, resolvers: Resolvers, read: ReadFiles
    ) -> Revised:
        verdict, registry = self.verdict, self._capture.registry
        self._observe(trials, has_scheduler)
        extends = self._on_change == "extend"
        if extends and self._state.unextended and not verdict.changes:
            verdict.budgets.append(revisions.Edit("on_change", "'continue'", "'extend'"))
        self._state.revision += bool(verdict.edits)
        patch = self._patch(trials, resolvers)
        rows = functools.cache(lambda: _rows(trials, read))
        stopped, is_over = self._stopper.apply(rows)
        if verdict.edits:
            criteria = verdict.script.settings.get(s.STOP) or {}
            stopped |= {each.trial for each in trials if _meets(criteria, each.trial.last_result)}
        is_replayed = self._needs_replay(has_scheduler)
        if is_replayed:
            stopped |= replay.to_scheduler(self._search.scheduler, rows())
        fates = self._settle_fates(trials, stopped, is_over) if verdict.edits else {}
        if extends or verdict.changes:
            self._state.unextended = 0 if extends else self._state.revision
        ended = self._end_for_good(trials, fates) if verdict.edits else []
        if is_replayed:
            self._complete(trials, ended)
        for tracked in trials:
            if not tracked.trial.is_finished():
                bring_up_to_date(tracked, self._state.patches, resolvers)
        if not is_over and any(each.name in (s.TIME_BUDGET, s.STOPPER) for each in verdict.budgets):
            self._search.searcher._finished = False
        for trial_id in self._searcher.apply(patch, trials, resolvers):
            ended.append(trial := registry.tracked[trial_id].trial)
            trial.set_status(Trial.TERMINATED)
            registry.remove(trial)
        ignore_trials(self._search.searcher, self._state.strangers)
        if is_over:
            self._search.searcher.set_finished()
        if verdict.edits:
            self._record(fates)
        kept = [each for each in trials if each.trial.trial_id in registry.tracked]
        return Revised(kept, ended, is_replayed or has_scheduler)

    def _observe(self, trials: list[Tracked], has_scheduler: bool) -> None:
        """What formats 1 and 2 and plain Ray have not recorded, their objects show."""
        if not self._unrecorded.settings:
            return
        search, verdict = self._search, self.verdict
        seen = describe.of_stopper(search.stopper) | self._searcher.observed()
        if isinstance(stoppers.split(search.stopper)[0], FunctionStopper):
            del seen[s.STOPPER]  # It has lost its source.
        seen[s.CONCURRENCY] = concurrency_limit(search.searcher)
        if has_scheduler and replay.can_replay(search.scheduler):
            seen |= describe.of_object(s.SCHEDULER, search.scheduler)
        for each in trials[-1:]:
            own = {"stop": each.trial.stopping_criterion}
            own["checkpoint_config"] = each.manager.checkpoint_config
            seen |= describe.of_trials(vars(each.trial) | own)
        found = edits.judge(s.Script(settings=seen), self._unrecorded, edits.Situation(False))
        verdict.settings |= found.settings
        verdict.budgets += found.edits
        if found.concerns(s.SCHEDULER):
            vars(search.scheduler).update(self._given_scheduler)

    def _patch(self, trials: list[Tracked], resolvers: Resolvers) -> Patch:
        verdict, state, spec = self.verdict, self._state, self._launch.spec or {}
        # Format 2 kept its paths so. Its other entries were values that Tune has resolvers for.
        values = {path: each for path, each in state.moved_paths.items() if path not in resolvers}
        state.moved_paths = {}
        values |= {path: space.value_at(spec["config"], path) for path in verdict.constants}
        values |= {path: _one_of(space.value_at(spec["config"], path)) for path in verdict.added}
        of_trials = {name: spec[name] for name in s.OF_TRIALS if name in verdict.settings}
        if "resources" in verdict.settings:
            of_trials["resources_per_trial"] = spec["resources_per_trial"]
        if isinstance(name := spec.get("run"), str):
            for trial in (each.trial for each in trials if each.trial.trainable_name != name):
                trial.trainable_name = of_trials["run"] = name  # Tune finds the code by it.
                self._capture.registry.mark_dirty(trial)
        names = verdict.settings.intersection(s.CHECKPOINTING)
        checkpointing = {name: getattr(spec["checkpoint_config"], name) for name in names}
        relisted = [path for path in (*verdict.grids, *verdict.ranges) if path not in values]
        patch = Patch(
            verdict.removed,
            values,
            verdict.moves,
            relisted,
            verdict.ambiguous,
            of_trials,
            checkpointing,
        )
        if patch != Patch():
            state.patches.append(vars(patch))
        return patch

    def _needs_replay(self, has_scheduler: bool) -> bool:
        """Also to hear its verdict on the results that the old `stop` has kept from it."""
        scheduler, verdict = self._search.scheduler, self.verdict
        is_edited = verdict.concerns(s.SCHEDULER) or verdict.settings & {s.STOP, s.STOPPER}
        is_judge = replay.can_replay(scheduler) and type(scheduler) is not schedulers.FIFOScheduler
        return is_judge and bool(is_edited or not has_scheduler)

    def _settle_fates(
        self, trials: list[Tracked], stopped: set[Any], is_over: bool
    ) -> dict[str, Outcome]:
        fates: dict[str, Outcome] = {}
        for tracked in trials:
            trial, trial_id = tracked.trial, tracked.trial.trial_id
            if trial.status == Trial.TERMINATED and not tracked.progress.ended_by:
                self._infer_ending(tracked)
            is_ending = tracked.progress.pending == e.STOP and not trial.is_finished()
            reason = tracked.progress.ended_by if is_ending else tracked.ended_by
            can_go_on = is_ending or tracked.has_checkpoint or not tracked.progress.logged
            is_behind = max(tracked.progress.revisions, default=1) < self._state.unextended
            standing = Standing(reason, can_go_on, trial in stopped, is_behind)
            fate = outcome(standing, self.verdict, self._on_change)
            if fate is Outcome.STAYS or trial_id in self._state.waiting:
                continue
            self._capture.registry.mark_dirty(trial)
            if is_over:  # More time, later, is all that it lacks.
                if fate is Outcome.GOES_ON and reason in (endings.STOP, endings.MAX_T):
                    tracked.handle(e.Ending(endings.TIME_BUDGET))
                continue
            fates[trial_id] = fate
            if fate is Outcome.RETRIES:
                trial.run_metadata.num_failures = 0
                self._state.waiting[trial_id] = "resume"
            elif fate is Outcome.GOES_ON and (is_ending or tracked.progress.ended_in):
                # Searcher and scheduler never heard of its end, so it is as after a kill.
                trial.status = tracked.progress.ended_in or trial.status
                tracked.handle(e.Extended())
            elif fate is Outcome.GOES_ON:
                self._state.waiting[trial_id] = plan.EXTEND
        return fates

    def _infer_ending(self, tracked: Tracked) -> None:
        """For formats 1 and 2 and plain Ray, as far as its last result proves the reason."""
        trial, scheduler = tracked.trial, self._search.scheduler
        is_done = trial.last_result.get(DONE)
        has_said_so = bool(tracked.latest and tracked.latest.metrics.get(DONE))
        if is_done and not has_said_so and _meets(trial.stopping_criterion, trial.last_result):
            tracked.handle(e.Ending(endings.STOP))
        elif is_done and (has_said_so or type(scheduler) is schedulers.FIFOScheduler):
            tracked.handle(e.Ending(endings.ITSELF))
        elif (
            not is_done and replay.can_replay(scheduler) and s.TIME_BUDGET in self.verdict.settings
        ):
            status = Trial.RUNNING if tracked.progress.logged else Trial.PENDING
            tracked.handle(e.Ending(endings.TIME_BUDGET, status))

    def _end_for_good(self, trials: list[Tracked], fates: Mapping[str, Outcome]) -> list[Any]:
        """Those that would hold a place in a search that goes on, or do one step too many."""
        ended, criteria = [], self.verdict.script.settings.get(s.STOP) or {}
        lets_go = s.STOP in self.verdict.settings and replay.can_replay(self._search.scheduler)
        for tracked in trials:
            trial, progress = tracked.trial, tracked.progress
            is_saved = tracked.latest and progress.mark.steps == progress.logged
            if fates.get(trial.trial_id) is Outcome.LACKS_CHECKPOINT and progress.ended_in:
                tracked.handle(e.Ending(progress.ended_by or endings.STOP_ALL))
            elif lets_go and is_saved and not trial.is_finished():
                if not _meets(criteria, trial.last_result):
                    continue
                trial.set_status(Trial.TERMINATED)
                tracked.handle(e.Ending(endings.STOP))
            else:
                continue
            self._capture.registry.mark_dirty(trial)
            ended.append(trial)
        return ended

    def _complete(self, trials: list[Tracked], ended: list[Any]) -> None:
        controller = replay.onlooker([each.trial for each in trials])
        for tracked in trials:
            trial = tracked.trial
            has_ended = trial.status == Trial.TERMINATED and not tracked.progress.ended_in
            if has_ended and trial not in ended and trial.trial_id not in self._state.waiting:
                result = flatten_dict(trial.last_result)
                if tracked.progress.logged:
                    self._search.scheduler.on_trial_complete(controller, trial, result)

    def _record(self, fates: Mapping[str, Outcome]) -> None:
        lacking = [i for i, fate in fates.items() if fate is Outcome.LACKS_CHECKPOINT]
        going_on = [trial_id for trial_id in fates if trial_id not in lacking]
        number, edited = self._state.revision, self.verdict.edits
        entry = revisions.entry(revisions.Revision(number, time.time(), edited, going_on))
        self._capture.add_records(entry)
        line = f"Revision {number} of the script applies: {'; '.join(map(str, edited))}. "
        line += f"Ended trials that go on: {listed(going_on)}."
        if lacking:
            line += f" These cannot, since they have no checkpoint: {listed(lacking)}."
        logger.log(logging.WARNING if lacking else logging.INFO, "%s", line)


def _rows(trials: list[Tracked], read: ReadFiles) -> replay.Rows:
    """Those that the scheduler has seen. Without Tune's JSON logger, only the last is known."""
    paths = {f"{each.trial.relative_logdir}/{layout.RESULT_FILE}": each for each in trials}
    files, rows = read(paths.__contains__), {}
    for path, tracked in paths.items():
        lines = files.get(path, b"").splitlines()
        seen = lines if tracked.trial.is_finished() else lines[: tracked.progress.delivered]
        last = [tracked.trial.last_result] if tracked.progress.logged and not lines else []
        rows[tracked.trial] = [*map(json.loads, seen), *last]
    return rows


def _meets(criteria: Mapping[str, Any], result: Mapping[str, Any]) -> bool:
    flat = flatten_dict(dict(result))
    return any(flat.get(key) is not None and flat[key] >= at for key, at in criteria.items())


def _one_of(searched: Any) -> Any:
    """A value for the old trials, of a parameter that is new."""
    if isinstance(searched, dict):
        return searched["grid_search"][0]
    return searched.sample() if isinstance(searched, Domain) else searched
