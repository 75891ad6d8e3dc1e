"""`DurableCallback`: the way in for scripts that cannot be changed."""

from ray.tune import Callback


class DurableCallback(Callback):
    """Makes the experiment that has it among its callbacks durable.

    Meant for `RAY_TUNE_CALLBACKS=tune_durable.DurableCallback` (Ray 2.48 and later). Ray builds it
    only after a Tuner has written `tuner.pkl`, so that one write is plain Ray's.
    """

    def __init__(self) -> None:
        from tune_durable.tune import hooks  # The hooks need this module, so not at the top.

        hooks.arm()
