"""Time as an argument, so that a simulation can replace it."""

import time


class Clock:
    def monotonic(self) -> float:
        """The only time that decisions may rest on."""
        return time.monotonic()

    def wall(self) -> float:
        """For people to read: machines disagree about it."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


SYSTEM_CLOCK = Clock()
