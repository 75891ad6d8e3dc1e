"""A worker's upload of a checkpoint: fenced by the driver's lease, and marked if it is Tune's."""

import math
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.tune import Trainable
from ray.tune.trainable import FunctionTrainable

from tune_durable.figures import Meter
from tune_durable.journal.lease import Lease
from tune_durable.journal.names import Driver
from tune_durable.storage.local import LocalStore
from tune_durable.storage.retry import RetryingStore
from tune_durable.threads import parallel_map
from tune_durable.transfer.folders import upload_folder
from tune_durable.transfer.upload_marks import UploadMark

#: A worker checks the lease while it uploads, so a replaced one can store this many more.
UPLOADS_IN_FLIGHT = 2
#: The attribute by which a worker tells the driver a checkpoint's files and what they cost.
UPLOAD_REPORT = "durable_upload"
_CHECK_STAYS_FRESH = 5.0

#: When this process last found each driver's claim to be the newest.
_checked_at: dict[Driver | None, float] = {}


def check_lease(store: RetryingStore, driver: Driver | None) -> None:
    if driver:
        Lease(store, driver).check()
        _checked_at[driver] = time.monotonic()


def upload(
    source: Path, store: RetryingStore, folder: str, driver: Driver | None
) -> dict[str, Any]:
    """Blocks until the checkpoint is stored, and returns its report."""
    meter, step = Meter(), _step_saved_for_tune()
    steps: list[Callable[[], Any]] = [
        lambda: check_lease(store, driver),
        lambda: None if step is None else store.put(UploadMark(folder, step).path, b""),
        lambda: upload_folder(source, store.with_options(store.patience, meter), folder),
    ]
    # Soon after the last check, neither this one nor the mark need cost a round trip.
    is_fresh = time.monotonic() - _checked_at.get(driver, -math.inf) < _CHECK_STAYS_FRESH
    overlap = is_fresh and not isinstance(store.inner, LocalStore)
    with meter.round():
        *_, files = parallel_map(lambda each: each(), steps, width=3 if overlap else 1)
    return {"files": files, "figures": meter.to_json()}


def calling_methods() -> tuple[list[str], Any]:
    """The running methods of a class Trainable, outermost first, and any running trainable."""
    methods: list[str] = []
    trainable = None
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainable):
            trainable = frame.f_locals["self"]
            if hasattr(trainable, code.co_name) and not isinstance(trainable, FunctionTrainable):
                methods.insert(0, code.co_name)
    return methods, trainable


def _step_saved_for_tune() -> int | None:
    """The step whose checkpoint is being saved, or None if the trainable saves it for itself."""
    methods, trainable = calling_methods()
    if not methods:  # A function, which is reporting its next step.
        return int(trainable.iteration) + 1 if trainable else 0
    is_tunes_call = methods[0] == "save" and threading.current_thread() is threading.main_thread()
    return int(trainable.iteration) if is_tunes_call else None
