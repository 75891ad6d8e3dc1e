"""Who is saving a checkpoint: Tune, or the trainable for itself.

Ray wraps an actor's methods before any hook of ours exists there, so the stack has to tell.
"""

import threading
import traceback
from typing import NamedTuple

from ray.tune import Trainable
from ray.tune.trainable import FunctionTrainable


class Saver(NamedTuple):
    is_class: bool
    is_for_tune: bool
    #: The step that is being saved. 0 outside a trainable, as on a worker of an older Ray Train.
    step: int


def current_saver() -> Saver:
    outermost, trainable = None, None
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainable):
            trainable = frame.f_locals["self"]
            if hasattr(trainable, code.co_name) and code.co_name != "__ray_call__":
                outermost = code.co_name
    if trainable is None:
        return Saver(False, True, 0)
    if isinstance(trainable, FunctionTrainable):  # It is reporting its next step.
        return Saver(False, True, trainable.iteration + 1)
    is_main_thread = threading.current_thread() is threading.main_thread()
    return Saver(True, outermost == "save" and is_main_thread, trainable.iteration)
