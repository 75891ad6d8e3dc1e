import re
from collections import Counter

import pytest

from tests.simulation.driver import Driver
from tests.simulation.mishaps import Mishap
from tests.simulation.schedule import run_schedule
from tests.simulation.store import FAULTS
from tests.simulation.uploads import STAGES, UploadingTrial
from tune_durable.journal.experiment_state import GARBAGE, Change
from tune_durable.journal.lease import Lease
from tune_durable.journal.writer import JournalWriter

SCHEDULES = 2000
SITUATIONS = (
    "resumed",
    "early readings kept",
    "refused",
    "fenced",
    "commits of a replaced driver",
    "passed over damage",
    "collected",
    "mirrored",
    "reads",
    "reads by cursor",
    "digests",
    "files removed",
    "mishaps in a capture",
    "mishaps in a commit",
    "mishaps in a compaction",
    "mishaps in sending",
    "captures during an upload",
    "superseded uploads",
    *(f"uploads left {stage}" for stage in STAGES),
)


def run_all(driver_class=Driver):
    return sum((run_schedule(seed, driver_class) for seed in range(SCHEDULES)), Counter())


def failures_of(driver_class):
    for seed in range(SCHEDULES):
        try:
            run_schedule(seed, driver_class)
        except AssertionError as failure:
            yield str(failure)


def test_no_schedule_of_faults_loses_or_mixes_a_committed_state():
    seen = run_all()
    assert [each for each in (*FAULTS, *SITUATIONS) if seen[each] < 10] == []


def test_a_seed_replays_request_for_request():
    first, again, other = [], [], []
    for seed, lines in (7, first), (8, other), (7, again):
        run_schedule(seed, trace=lines.append)
    assert first == again != other


def test_the_simulation_goes_red_with_fencing_off(monkeypatch):
    monkeypatch.setattr(Lease, "check", lambda _: None)
    for problem in "deleted while it was needed", ".segment is damaged: it is missing":
        failure = next(each for each in failures_of(Driver) if problem in each)
        seed = re.match(r"Seed (\d+)", failure)[1]
        assert f"--replay {seed}" in failure


def test_the_simulation_goes_red_with_delete_before_commit():
    class DeletesFirst(Driver):
        trial_class = None

        def commit(self, change):
            self.lease.check()
            for key in change.records:
                if key.startswith(GARBAGE):
                    self.store.delete_folder(key.removeprefix(GARBAGE))
            super().commit(change)

    with pytest.raises(AssertionError, match="deleted while it was needed"):
        run_all(DeletesFirst)


def test_the_simulation_goes_red_when_the_journal_is_read_before_the_claim():
    class ReadsFirst(Driver):
        def may_keep(self, survey):
            return True

    with pytest.raises(AssertionError, match=r"stale state|lacks an acknowledged commit"):
        run_all(ReadsFirst)


def test_the_simulation_goes_red_when_a_failed_round_drops_its_change():
    class Drops(Driver):
        def commit(self, change):
            self.due = Change()
            super().commit(change)

    with pytest.raises(AssertionError, match=r"no one state|while it was needed|leaves a gap"):
        run_all(Drops)


def test_the_simulation_goes_red_when_a_failed_capture_keeps_its_releases():
    class KeepsReleases(Driver):
        def hand_over(self, state, change):
            self.due.records |= {key: b"" for key in change.records if key.startswith(GARBAGE)}
            super().hand_over(state, change)

    with pytest.raises(AssertionError, match="deleted while it was needed"):
        run_all(KeepsReleases)


def test_the_simulation_goes_red_when_the_writer_keeps_part_of_a_failed_change():
    class KeepsPart(JournalWriter):
        def stage(self, change):
            try:
                super().stage(change)
            except Mishap:
                self.state.apply(change)
                raise

    class Careless(Driver):
        writer_class = KeepsPart

    with pytest.raises(AssertionError, match=r"no one state|is damaged|leaves a gap"):
        run_all(Careless)


class RegistersEarly(UploadingTrial):
    def ready(self):
        return [*self.whole, *self.waiting]


class SweepsEveryMark(UploadingTrial):
    def may_go(self, orphans, state):
        return orphans


@pytest.mark.parametrize(
    ("faulty", "problem"),
    [(RegistersEarly, "is not whole"), (SweepsEveryMark, "before its trial had passed it")],
)
def test_the_simulation_goes_red_with_a_careless_background_upload(faulty, problem):
    class Careless(Driver):
        trial_class = faulty

    assert any(problem in failure for failure in failures_of(Careless))
