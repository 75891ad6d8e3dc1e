"""Lets a process that was told to end do so, although a request to storage still hangs.

pyarrow's exit hook waits for each S3 request under way, which takes most of a minute at a silent
store, and without that hook the interpreter's teardown crashes. So in this one case all other exit
hooks run, and then the process ends without a teardown.
"""

import atexit
import os
import signal
import sys
from collections.abc import Sequence

import pyarrow.fs

from tune_durable.threads import Job


def hurry_exit(jobs: Sequence[Job], cause: BaseException | None) -> None:
    """Does nothing unless `cause` asks the process to end, and `jobs` still hang when it does."""
    if jobs and isinstance(cause, KeyboardInterrupt):
        atexit.register(_Exit(jobs, 128 + signal.SIGINT))
    elif jobs and isinstance(cause, SystemExit):
        code = cause.code or 0
        atexit.register(_Exit(jobs, code if isinstance(code, int) else 1))


class _Exit:
    def __init__(self, jobs: Sequence[Job], status: int) -> None:
        self._jobs, self._status, self._is_due = jobs, status, False

    def __call__(self) -> None:
        self._is_due = any(job.busy for job in self._jobs)
        if self._is_due and (pyarrows := vars(pyarrow.fs).get("ensure_s3_finalized")):
            atexit.unregister(pyarrows)

    def __del__(self) -> None:
        """`atexit` lets go of its hooks once the last of them has run."""
        if self._is_due:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(self._status)
