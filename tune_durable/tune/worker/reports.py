"""What a worker and its driver tell each other about a checkpoint.

Each message is plain data, in an attribute of the `Checkpoint` that Tune passes between them. An
actor takes no call during a step, so the end of a background upload goes through Ray's key-value
store instead, under the key of its ticket.
"""

from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from tune_durable.tune import compat

#: On a saved checkpoint, its `Report` or its `Ticket`. On one to restore, its manifest.
MESSAGE = "durable_message"
_NAMESPACE = b"tune_durable"


@dataclass(frozen=True)
class Report:
    """The checkpoint is whole in storage."""

    files: dict[str, int] | None
    checksums: dict[str, str] | None
    figures: dict[str, Any]


@dataclass(frozen=True)
class Ticket:
    """The checkpoint is copied aside, and waits for its upload."""

    key: str
    files: dict[str, int]
    #: How long the trainable had to wait for a place in the queue.
    waited_seconds: float


def announce(key: str, outcome: Report | Exception) -> None:
    compat.internal_kv._internal_kv_put(key, cloudpickle.dumps(outcome), namespace=_NAMESPACE)


def collect(ticket: Ticket) -> Report | Exception | None:
    """None while the upload has not ended. An outcome is given out once."""
    if not (data := compat.internal_kv._internal_kv_get(ticket.key, namespace=_NAMESPACE)):
        return None
    compat.internal_kv._internal_kv_del(ticket.key, namespace=_NAMESPACE)
    outcome: Report | Exception = cloudpickle.loads(data)
    return outcome
