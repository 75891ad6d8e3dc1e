"""Runs one mirror: off the control loop, never twice at once, within a time limit."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tune_durable.errors import OptionError, TuneDurableError
from tune_durable.figures import Meter
from tune_durable.journal.moment import Moment
from tune_durable.storage.credentials import redact
from tune_durable.storage.location import Location, locate
from tune_durable.storage.retry import Health, RetryingStore
from tune_durable.transfer.mirror import Mirror
from tune_durable.transfer.replica import Replica

_QUOTED_OUTPUT = 400


class MirrorFollower:
    def __init__(
        self, mirror: Mirror, experiment: Location, scratch: Path, timeout: float, meter: Meter
    ) -> None:
        mirror.check_program()
        self.label = f"The mirror to {mirror.label}"
        self.timeout = mirror.timeout or timeout
        self._mirror, self._source_folder, self._meter = mirror, scratch, meter
        own = mirror.sync is None
        target = locate(mirror.target, mirror.storage_filesystem) if own else locate(scratch)
        same_store = own and target.filesystem.equals(experiment.filesystem)
        #: True after a resume from the mirror, with the options that were stored in it.
        self.is_the_experiment = same_store and target.path == experiment.path
        if same_store and target.path.startswith(f"{experiment.path}/"):
            raise OptionError(f"{mirror!r} lies inside the experiment. Give it a place outside.")
        self._target = replace(target.open(), meter=meter)
        self._replica = Replica()
        self._round: threading.Thread | None = None
        self._health = Health()
        self._process: subprocess.Popen[bytes] | None = None

    def follow(self, source: RetryingStore, moment: Moment) -> None:
        if self._round and self._round.is_alive():
            raise TuneDurableError("its last round, which ran out of time, has still not ended")
        errors: list[BaseException] = []
        health = self._health = Health()

        def work() -> None:
            try:
                stores = (replace(store, health=health) for store in (source, self._target))
                self._replica.update(next(stores), next(stores), moment)
                if self._mirror.sync is not None and not health.abandoned:
                    self._call_user(self._mirror.sync)
            except BaseException as error:
                errors.append(error)

        self._round = threading.Thread(target=work, name="tune-durable-mirror", daemon=True)
        with self._meter.round():
            self._round.start()
            self._round.join(min(self.timeout, threading.TIMEOUT_MAX))
        if self._round.is_alive():
            self.cancel()
            raise TuneDurableError(f"it took longer than its limit of {self.timeout:g} s")
        if errors:
            known = isinstance(errors[0], TuneDurableError)
            raise TuneDurableError(redact(str(errors[0]) if known else repr(errors[0])))

    def cancel(self) -> None:
        """Ends copying and commands. A user's function cannot be interrupted, and runs on."""
        self._health.abandoned = True
        if (process := self._process) and process.poll() is None:
            if os.name == "posix":
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()

    def _call_user(self, sync: Callable[[str, object], object] | str) -> None:
        if not isinstance(sync, str):
            sync(str(self._source_folder), self._mirror.target)
            return
        command = self._mirror.command(str(self._source_folder))
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        output = " ".join(self._process.communicate()[0].decode(errors="replace").split())
        if status := self._process.returncode:
            tail = redact(output)[-_QUOTED_OUTPUT:]
            raise TuneDurableError(f"{command[0]} exited with status {status}: {tail!r}")
