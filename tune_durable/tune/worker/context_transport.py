"""How a storage context reaches a worker, which may lack this package or have another version.

Such a worker could neither check the lease nor vouch for its checkpoints, so it trains nothing.
"""

import functools
import pickle
import re
from typing import Any

from ray import cloudpickle

from tune_durable.errors import TuneDurableError
from tune_durable.version import __version__

# By its text, since the worker has none of our classes to raise.
_REFUSAL = re.compile(r"The worker on \S+ has .*?, and the driver has tune_durable \d.*")


class Arrival:
    """Pickles as a function that rebuilds the context, and needs no import of ours to load."""

    def __call__(self) -> None:
        raise NotImplementedError("Pickle asks only that it be callable.")

    def __reduce__(self) -> Any:
        return pickle.loads, (_pickled_arrival(__version__),)


@functools.cache
def _pickled_arrival(version: str) -> bytes:
    return bytes(cloudpickle.dumps(arrival_from(version)))


def arrival_from(drivers_version: str) -> Any:
    """A local function pickles by value."""

    def arrive(plain_class: Any, state: dict[str, Any], driver: Any) -> Any:
        import importlib.util
        import socket

        version = None
        if importlib.util.find_spec("tune_durable"):
            version = importlib.import_module("tune_durable").__version__
        if version == drivers_version:
            hooks = importlib.import_module("tune_durable.tune.hooks.worker")
            return hooks.receive(plain_class, state, driver)
        problem = (
            f"The worker on {socket.gethostname()} has "
            f"{f'tune_durable {version}' if version else 'no tune_durable'}, and the driver has "
            f"tune_durable {drivers_version}. Install the same version on every node, or add it to "
            "the job's runtime_env, and then resume the search."
        )

        def refuse(_: Any) -> str:
            raise RuntimeError(problem)

        # A trainable asks for this before its setup. Whoever only reads a trial never does.
        members = {"trial_working_directory": property(refuse)} if driver else {}
        storage: Any = object.__new__(type(plain_class.__name__, (plain_class,), members))
        vars(storage).update(state)
        return storage

    return arrive


def refusal_in(failure: BaseException) -> TuneDurableError | None:
    """The error for the driver to raise, if a trial has failed because its worker is unfit."""
    found = _REFUSAL.search(str(failure))
    return TuneDurableError(found[0]) if found else None
