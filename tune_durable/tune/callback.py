"""`DurableCallback`: the way in for scripts that cannot be changed. Stored pickles name it."""

from tune_durable.tune.config import OptIn
from tune_durable.tune.hooks.switch import arm


class DurableCallback(OptIn):
    """Makes the experiment that has it among its callbacks durable.

    Meant for `RAY_TUNE_CALLBACKS=tune_durable.DurableCallback` (Ray 2.48 and later). Ray builds it
    only after a Tuner has written `tuner.pkl`, so that one write is plain Ray's.
    """

    def __init__(self) -> None:
        arm()
