"""Ends a search: releases what lost workers have uploaded, and drops the uploads' marks."""

import logging
import math

from tune_durable.checkpoints import upload_marks
from tune_durable.checkpoints.partial_uploads import abort_abandoned
from tune_durable.errors import StorageError
from tune_durable.journal.experiment_state import Change
from tune_durable.session.writer_session import CommitPipeline, WriterSession
from tune_durable.threads import Job
from tune_durable.tune.state.capture import Capture

logger = logging.getLogger(__name__)


class UploadSweep:
    """It lists the marks at once, beside the last state's commit."""

    def __init__(self, hold: WriterSession) -> None:
        self._hold, self._store = hold, hold.store.with_options(math.inf)
        self._marks: list[upload_marks.UploadMark] = []
        self._listing = hold.tasks.start("marks", self._list, lambda _: None)
        self._listing.wake()
        self._dropping: Job | None = None
        self._lost_workers = False

    @property
    def has_begun(self) -> bool:
        return self._dropping is not None

    def begin(self, threads: CommitPipeline, capture: Capture, deadline: float) -> None:
        """For when the last state is stored."""
        tasks, registry, marks = self._hold.tasks, capture.registry, self._marks
        tasks.wait(self._listing, deadline)
        registry.note_orphans(marks)
        self._lost_workers = registry.release_train_orphans(marks)
        self._lost_workers |= any(each.progress.given_up for each in registry.tracked.values())
        released = Change(capture.references.changes(None))
        must_commit = bool(released)
        threads.settle(released)
        kept = {mark for some in registry.orphans.values() for mark in some}

        def drop() -> None:
            if must_commit:  # Until then, only its mark says that such a folder is ours.
                threads.flush_journal(deadline)
            self._hold.patient_lease.check()
            upload_marks.drop(self._store, marks, kept)

        self._dropping = tasks.start("marks", drop, lambda _: None)
        if marks:
            self._dropping.wake()

    def end(self, deadline: float) -> None:
        """For when all workers have stopped."""

        def abort() -> None:
            self._hold.patient_lease.check()
            abort_abandoned(self._store)

        if self._lost_workers:
            self._hold.tasks.call("parts", abort, deadline)
        assert self._dropping
        try:
            self._hold.tasks.wait(self._dropping, deadline)
        except StorageError as error:
            logger.warning("Some empty files remain in %s/. %s", upload_marks.MARKS, error)

    def _list(self) -> None:
        self._marks += upload_marks.list_marks(self._store)
