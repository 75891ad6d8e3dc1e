"""`Fork`, and what a forked trial's config becomes."""

from collections.abc import Collection, Iterable
from typing import Any

from tune_durable import options
from tune_durable.errors import OptionError
from tune_durable.storage.credentials import redact
from tune_durable.storage.location import Place
from tune_durable.tune.rules.space import KeyPath

_ABSENT: Any = object()


class Fork:
    """Starts a new experiment from some trials of another, each at its latest checkpoint.

    The source's pickles are loaded, which can run any code.

    Args:
        path: The source's folder or URI: `<storage_path>/<name>`.
        best: How many of its best trials to take, by their last results.
        trials: In place of `best`: their ids, or a unique part of each.
        metric, mode: What `best` ranks by. By default, the source's own.
        storage_filesystem: The source's, if it needs one.
    """

    def __init__(
        self,
        path: Place,
        best: int | None = None,
        *,
        trials: Iterable[str] | str | None = None,
        metric: str | None = None,
        mode: str | None = None,
        storage_filesystem: Any = None,
    ) -> None:
        if (best is None) == (trials is None):
            raise OptionError("Fork takes either best=N or trials=[ids], to say which trials.")
        self.path, self.storage_filesystem = path, storage_filesystem
        self.best = None if best is None else options.count("best", best)
        self.trials = None if trials is None else _ids(trials)
        self.metric = metric
        self.mode = None if mode is None else options.choice("mode", mode, ("min", "max"))
        if self.trials and (metric or mode):
            raise OptionError("Fork's metric and mode go with best=N. Drop them, or trials=.")

    @property
    def choice(self) -> str:
        """Which trials it asks for."""
        given = ((name, getattr(self, name)) for name in ("best", "trials", "metric", "mode"))
        return ", ".join(f"{name}={value!r}" for name, value in given if value)

    def __repr__(self) -> str:
        return f"Fork({redact(str(self.path))!r}, {self.choice})"


def _ids(given: Any) -> list[str]:
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not ids or not all(isinstance(each, str) and each.strip() for each in ids):
        raise OptionError(f"Fork's trials must be one or more ids, as text; got {ids!r}.")
    return ids


def overlaid(old: Any, new: Any, searched: Collection[KeyPath], path: KeyPath = ()) -> Any:
    """A trial's config with the constants of a new search space, whose `searched` keys it keeps."""
    if path in searched:
        return old
    is_constant = not any(each[: len(path)] == path for each in searched)
    if isinstance(new, dict) and (isinstance(old, dict) or (old is _ABSENT and not is_constant)):
        merged = {} if old is _ABSENT else dict(old)
        for key, inner in new.items():
            merged[key] = overlaid(merged.get(key, _ABSENT), inner, searched, (*path, key))
        return {key: value for key, value in merged.items() if value is not _ABSENT}
    if is_constant:
        return new
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return type(new)([overlaid(*pair, searched, (*path, index)) for index, pair in pairs])
    return old
