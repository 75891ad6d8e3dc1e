"""Exceptions that are not the store's: a value that does not pickle, memory that runs out."""

from contextlib import contextmanager
from unittest import mock

from greenlet import getcurrent

from tune_durable.journal import frame

# By task, since another one may run while this one waits for the store.
_exposed = {}


class Mishap(Exception):
    """Its text says where it struck."""


class Mishaps:
    def __init__(self, random, rate):
        self._random, self.rate = random, rate

    def strike(self, place):
        if self._random.random() < self.rate:
            raise Mishap(place)

    @contextmanager
    def inside(self, place):
        """Meanwhile, any packing of a patch or an object by this task may fail."""
        _exposed[getcurrent()] = lambda: self.strike(place)
        try:
            yield
        finally:
            del _exposed[getcurrent()]


def unreliable_packing():
    compress = frame.compress

    def unreliable(*arguments):
        if strike := _exposed.get(getcurrent()):
            strike()
        return compress(*arguments)

    return mock.patch.object(frame, "compress", unreliable)
