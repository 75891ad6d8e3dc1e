"""Decides what it means that a script differs from the one that its run has stored.

A *budget* says how much work to do. It leaves the old results valid, and simply applies. A *change*
may make them mean something else. What differs by chance, or has only moved, is no edit at all.
"""

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tune_durable.experiment.masking import is_secret, masked
from tune_durable.model.revisions import Edit
from tune_durable.tune.rules import script as s
from tune_durable.tune.rules.paths import Places, is_path, moved
from tune_durable.tune.rules.script import Part, Script
from tune_durable.tune.rules.space import SEARCHED, KeyPath, Space, differs, name_of, shown

#: An edit of one of these may give a finished search more to do.
_MORE_WORK = {s.STOP, s.STOPPER, s.TIME_BUDGET, s.SAMPLES, s.POINTS}
_DEFAULTS = {
    s.SAMPLES: 1,
    s.SCHEDULER: "FIFOScheduler",
    s.SEARCHER: "BasicVariantGenerator",
    "checkpoint_score_order": "max",
}
_LINES_SHOWN = 3
_LONGEST_SHOWN = 200


@dataclass(frozen=True)
class Situation:
    is_finished: bool
    #: Whether the new searcher can take another space, and keep what it has learned.
    searcher_adapts: bool = True
    #: Whether the new scheduler can be given the stored results.
    scheduler_replays: bool = True
    #: A restore hands over objects anew, and an old format knows only their classes.
    takes_objects_by_place: bool = False
    #: None where that cannot be seen from here.
    exists: Callable[[str], bool | None] = lambda _: None


@dataclass
class Verdict:
    #: What the run stores from now on.
    script: Script
    budgets: list[Edit] = field(default_factory=list)
    changes: list[Edit] = field(default_factory=list)
    #: The settings that take the script's value.
    settings: set[str] = field(default_factory=set)
    #: The parameters that do, for old trials too; those that old trials lack; and those to drop.
    constants: list[KeyPath] = field(default_factory=list)
    added: list[KeyPath] = field(default_factory=list)
    removed: list[KeyPath] = field(default_factory=list)
    #: The searched parameters that new trials get from another range, or another grid.
    ranges: list[KeyPath] = field(default_factory=list)
    grids: list[KeyPath] = field(default_factory=list)
    #: Those of them whose objects cannot be told apart.
    ambiguous: list[KeyPath] = field(default_factory=list)
    #: What the script draws anew at each start, and the run keeps as it was first drawn.
    kept: dict[KeyPath, Any] = field(default_factory=dict)
    moves: dict[str, str] = field(default_factory=dict)
    #: The stored searcher cannot go on, and the script's begins with what it can be taught.
    replaces_searcher: bool = False

    @property
    def edits(self) -> list[Edit]:
        return [*self.changes, *self.budgets]

    @property
    def needs_new_run(self) -> bool:
        return any(each.name.startswith(s.FIXED) for each in self.changes)

    def concerns(self, owner: str) -> bool:
        """Whether the scheduler or the searcher is another, or has other settings."""
        return any(name.startswith(owner) for name in self.settings)


def without_defaults(given: Script) -> Script:
    """For `resume=`, where a setting at its default was left out, and not changed."""
    settings = {
        name: value
        for name, value in given.settings.items()
        if value and value != _DEFAULTS.get(name) and not name.startswith(s.FIXED)
    }
    for owner in {s.SCHEDULER, s.SEARCHER} - settings.keys():
        settings = {name: value for name, value in settings.items() if not name.startswith(owner)}
    return replace(given, space=given.space or None, settings=settings)


def judge(stored: Script, given: Script, situation: Situation) -> Verdict:
    places = Places(stored.anchors, given.anchors, situation.exists)
    space, anchors = given.space, given.anchors
    if space is None and stored.space is not None:
        space, anchors = stored.space, stored.anchors
    # What cannot be read at this start may be readable again at the next.
    known = (
        stored.settings | given.settings,
        stored.parts | given.parts,
        stored.chance | given.chance,
    )
    verdict = Verdict(Script(None if space is None else dict(space), *known, anchors))

    def chance(name: str) -> set[str]:
        """Only while the expression that makes it is the same."""
        marks = set(given.chance.get(name, ()))
        shared = marks.intersection(stored.chance.get(name, ())) if stored.anchors else marks
        return {mark.partition(":")[0] for mark in shared}

    if stored.space is not None and given.space is not None:
        _judge_space(stored.space, given.space, verdict, situation, places, chance)
    for name, new in given.parts.items():
        if name in stored.parts:
            _judge_part(name, stored.parts[name], new, verdict, situation, places, chance(name))
    _judge_settings(stored, given, verdict, situation, chance)
    return verdict


def _judge_space(
    stored: Space,
    given: Space,
    verdict: Verdict,
    situation: Situation,
    places: Places,
    chance: Callable[[str], set[str]],
) -> None:
    space = verdict.script.space or {}
    for path in (path for path in stored if path not in given):
        verdict.removed.append(path)
        verdict.changes.append(_edit(name_of(path), shown(*stored[path]), "gone"))
    for path, (kind, new) in given.items():
        name, (old_kind, old) = name_of(path), stored.get(path, (None, None))
        edit = _edit(name, shown(old_kind, old) if old_kind else "not there", shown(kind, new))
        verdict.moves |= (moves := places.moves(old, new))
        is_same = old_kind == kind and not differs(old, new)
        is_alike = not differs(moved(old, moves), new) and old_kind is not None
        kinds = chance(name) if old_kind == kind else set()
        is_reordered = (kind in SEARCHED or s.UNORDERED in kinds) and _is_reordered(old, new)
        if situation.takes_objects_by_place and kind == old_kind and kind in SEARCHED:
            is_same = _is_same_but_for_objects(old, new)
        if is_same:
            continue
        if kinds == {s.DRAWN} and kind in ("constant", "grid") and not is_path(new):
            space[path] = stored[path]
            verdict.kept[path] = {"grid_search": old} if kind == "grid" else old
        elif kind not in SEARCHED and is_reordered:  # Its checkpoints may rest on the order.
            space[path], verdict.kept[path] = stored[path], old
        elif kind not in SEARCHED:
            verdict.constants.append(path)
            is_renewed = isinstance(new, str) and is_secret(name.strip("'"), new) and old_kind
            if not (is_alike or is_renewed or kinds - {s.UNORDERED}):
                verdict.changes.append(edit)
            verdict.ranges += [path] * (old_kind in SEARCHED)
        elif old_kind == kind and (is_alike or is_reordered or kinds - {s.UNORDERED}):
            verdict.grids.append(path)  # No trial is the worse for it, but Tune's ids have moved.
        else:
            (verdict.grids if kind == old_kind == "grid" else verdict.ranges).append(path)
            verdict.added += [path] * (old_kind is None)
            is_budget = old_kind is not None and situation.searcher_adapts
            labels = (list(map(repr, _objects_in(each))) for each in (old, new))
            if any(len(each) > len(set(each)) for each in labels):
                verdict.ambiguous.append(path)
                is_budget = False
                edit = replace(edit, new=f"{edit.new}, whose objects cannot be told apart")
            (verdict.budgets if is_budget else verdict.changes).append(edit)
    verdict.replaces_searcher = not situation.searcher_adapts and (
        bool(verdict.ranges) or any(stored[path][0] in SEARCHED for path in verdict.removed)
    )


def _is_object(outline: Any) -> bool:
    return isinstance(outline, dict) and len(outline) == 1 and str(*outline).startswith("<")


def _objects_in(outline: Any) -> list[Any]:
    """Each option that is or holds an object."""
    if isinstance(outline, dict) and not _is_object(outline):
        return [found for each in outline.values() for found in _objects_in(each)]
    if isinstance(outline, list | tuple):
        return [each for each in outline if _objects_in(each)]
    return [outline] * _is_object(outline)


def _is_same_but_for_objects(old: Any, new: Any) -> bool:
    if _is_object(new):
        return isinstance(old, str) or _is_object(old)
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return all(_is_same_but_for_objects(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(map(_is_same_but_for_objects, old, new))
    return not differs(old, new)


def _is_reordered(old: Any, new: Any) -> bool:
    def in_order(value: Any, levels: int) -> Any:
        if isinstance(value, dict) and levels:
            return {key: in_order(each, levels - 1) for key, each in value.items()}
        return sorted(map(repr, value)) if isinstance(value, list | tuple) else value

    return not differs(in_order(old, 2), in_order(new, 2))


def _judge_part(
    name: str,
    old: Part,
    new: Part,
    verdict: Verdict,
    situation: Situation,
    places: Places,
    chance: set[str],
) -> None:
    kinds = {old.kind, new.kind}
    if kinds == {s.DATA} and (old.value, old.outline) != (new.value, new.outline):
        is_split_again = old.outline == new.outline or (
            s.DRAWN in chance and _is_near(old.outline, new.outline)
        )
        goes_on = is_split_again and not situation.is_finished
        after = "other values" if old.outline == new.outline else _shown_part(new)
        edit = Edit(f"the data in {name}", _shown_part(old), after)
        (verdict.budgets if goes_on else verdict.changes).append(edit)
    elif kinds == {s.CODE} and old.value != new.value:
        verdict.changes.append(Edit(f"the code of {name}", *_changed_lines(old, new)))
    elif differs(moved(old.value, places.moves(old.value, new.value)), new.value):
        is_reordered = s.UNORDERED in chance and _is_reordered(old.value, new.value)
        if not (is_reordered or (chance - {s.UNORDERED} and kinds == {s.CONSTANT})):
            verdict.changes.append(_edit(name, _shown_part(old), _shown_part(new)))


def _is_near(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """A split by a random mask has a few rows more or fewer each time."""
    return old[1:] == new[1:] and all(
        abs(a - b) <= 6 * math.sqrt(a + b) for a, b in zip(old[:1], new[:1], strict=False)
    )


def _shown_part(part: Part) -> str:
    if part.kind == s.DATA:
        return f"{' x '.join(map(str, part.outline)) or 1} values"
    return "the script's own code" if part.kind == s.CODE else repr(part.value)


def _changed_lines(old: Part, new: Part) -> tuple[str, str]:
    lines = list(difflib.ndiff(old.outline.split("\n"), new.outline.split("\n")))

    def marked(sign: str) -> str:
        found = [f"`{line[2:][:_LONGEST_SHOWN]}`" for line in lines if line[0] == sign]
        more = len(found) - _LINES_SHOWN
        return ", ".join(found[:_LINES_SHOWN]) + (f" and {more} more line(s)" if more > 0 else "")

    before, after = marked("-"), marked("+")
    if not (before or after):
        return "with one text", "with another"
    return f"with {before}" if before else f"without {after}", (
        f"with {after}" if after else "without"
    )


def _judge_settings(
    stored: Script,
    given: Script,
    verdict: Verdict,
    situation: Situation,
    chance: Callable[[str], set[str]],
) -> None:
    edited = {
        name: (stored.settings[name], new)
        for name, new in given.settings.items()
        if differs(moved(stored.settings.get(name, new), verdict.moves), new)
    }
    for owner in s.SCHEDULER, s.SEARCHER:
        if owner in edited:  # Another kind has other settings.
            edited = {n: pair for n, pair in edited.items() if not n.startswith(f"{owner}'s")}
    aims = {n for n in edited if n.endswith(("'s metric", "'s mode"))}
    steering = {n for n in edited if n.startswith((s.SCHEDULER, s.SEARCHER))}
    more_work = edited.keys() & (_MORE_WORK | steering - aims)
    has_work = not situation.is_finished or verdict.edits or more_work
    for name, (old, new) in edited.items():
        # An idle searcher or scheduler keeps its aim, to be judged when it has work again.
        is_chance = name in steering and chance(name) and not is_time_left(name)
        if (name in aims and not has_work) or is_chance:
            verdict.script.settings[name] = old
            continue
        verdict.settings.add(name)
        if is_time_left(name):
            if not _is_worked_out(old, new):
                verdict.budgets.append(_edit(name, _shown_setting(old), _shown_setting(new)))
            continue
        if name.startswith(s.SCHEDULER):
            is_change = name in aims or not situation.scheduler_replays
        elif name.startswith(s.SEARCHER) or name == s.POINTS:
            cannot = name == s.SEARCHER or not situation.searcher_adapts
            verdict.replaces_searcher |= cannot
            is_change = cannot or name in aims
        else:
            is_change = name.startswith(s.FIXED)
        edit = _edit(name, _shown_setting(old), _shown_setting(new))
        (verdict.changes if is_change else verdict.budgets).append(edit)


def is_time_left(name: str) -> bool:
    is_searchers = name.startswith(s.SEARCHER) and "time" in name and "budget" in name
    return is_searchers or name == s.TIME_BUDGET


def _shown_setting(value: Any) -> str:
    return "not set" if value is None else repr(masked(value))


def _is_worked_out(old: Any, new: Any) -> bool:
    """The time that is left, as a library finds it at each start."""
    are_odd = all(isinstance(each, float) and round(each, 1) != each for each in (old, new))
    return are_odd and math.isclose(old, new, rel_tol=0.1)


def _edit(name: str, old: str, new: str) -> Edit:
    def cut(text: str) -> str:
        is_hidden = is_secret(name.strip("'"), text.strip("'")) and text[:1] == "'"
        text = "***" if is_hidden else masked(text)
        return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."

    return Edit(name, cut(old), cut(new))


def refusal(label: str, verdict: Verdict) -> str:
    listed = "".join(f"\n  - {each}" for each in verdict.changes[:20])
    ways = {
        "continue": "unfinished, failed and new trials run under the new script",
        "extend": "the same, and trials that ran to their end go on from their last checkpoint",
        "new_run": "a new run starts, and the old one stays whole",
    }
    offered = ["new_run"] if verdict.needs_new_run else list(ways)
    return (
        f"The script has changed since it ran {label}, so the results there may mean something "
        f"else. Nothing was written.{listed}\nUndo that, or choose with "
        "DurableSyncConfig(on_change=...), or the launcher's --on-change:"
        + "".join(f'\n  "{n}": {ways[n]}' for n in offered)
    )
