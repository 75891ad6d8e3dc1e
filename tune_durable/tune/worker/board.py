"""Where a driver and its functions leave notes for each other: in Ray's key-value store.

An actor takes no call during a step, so a notice cannot be sent to it. A trial goes by the name of
its folder. Each call can block for some seconds, so none is made on a thread that has other work.
"""

import secrets
from typing import Any

from tune_durable.journal.names import Driver
from tune_durable.tune import compat

_NAMESPACE = b"tune_durable"
_TIMEOUT = 3.0


class Board:
    def __init__(self, driver: Driver) -> None:
        self._all = f"board/{driver}/".encode()
        self._notices, self._polls = self._all + b"notice/", self._all + b"polls/"

    def post_notice(self, trial: str) -> None:
        self._put(self._notices + trial.encode(), secrets.token_bytes(8))

    def withdraw_notice(self, trial: str) -> None:
        _client().internal_kv_del(self._notices + trial.encode(), False, _NAMESPACE, _TIMEOUT)

    def notice_for(self, trial: str) -> bytes | None:
        """A value that differs from one notice to the next."""
        key = self._notices + trial.encode()
        return _client().internal_kv_get(key, _NAMESPACE, _TIMEOUT) or None

    def sign_as_polling(self, trial: str) -> None:
        self._put(self._polls + trial.encode(), b"1")

    def polling(self) -> frozenset[str]:
        keys = _client().internal_kv_keys(self._polls, _NAMESPACE, _TIMEOUT)
        return frozenset(key.removeprefix(self._polls).decode() for key in keys)

    def clear(self) -> None:
        _client().internal_kv_del(self._all, True, _NAMESPACE, _TIMEOUT)

    def _put(self, key: bytes, value: bytes) -> None:
        _client().internal_kv_put(key, value, True, _NAMESPACE, _TIMEOUT)


def _client() -> Any:
    return compat.internal_kv.internal_kv_get_gcs_client()
