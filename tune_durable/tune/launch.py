"""How an experiment was started, and what of that stays fixed for the whole run."""

from dataclasses import dataclass, field
from typing import Any

from tune_durable.journal import records
from tune_durable.tune import compat, settings, space
from tune_durable.tune.searcher import searchers_inside

ORIGIN = f"{records.PICKLE}origin"
RESOLVERS = f"{records.PICKLE}resolvers"


@dataclass(frozen=True)
class Launch:
    """What `tune.run` knows and does not tell its controller."""

    experiments: tuple[Any, ...] = ()
    mode: str | None = None
    is_named: bool = True
    #: `resume="AUTO"`. A controller that is driven by hand has always behaved so, too.
    may_start_fresh: bool = True
    tuner: Any = None
    resolvers: Any = None

    @classmethod
    def find(cls, storage: Any) -> "Launch":
        frame = compat.calling_frame("run", compat.tune_module)
        variables = frame.f_locals if frame else {}
        experiments = tuple(variables.get("experiments", ()))
        if not experiments or experiments[0].storage is not storage:
            return cls()
        return cls(
            experiments,
            variables["mode"],
            bool(variables["name"]) or variables["run_or_experiment"] is variables["experiments"],
            str(variables["resume"]).upper().startswith("AUTO"),
            compat.calling_tuner(frame),
            variables["placeholder_resolvers"],
        )

    @property
    def space(self) -> space.Space | None:
        only = len(self.experiments) == 1
        return space.describe(self.experiments[0].spec["config"], self.resolvers) if only else None

    def settings(self, controller: Any) -> settings.Settings:
        """Call it before a stored state has been put into the scheduler and the rest."""
        if len(self.experiments) != 1:
            return {}
        spec, algorithm = self.experiments[0].spec, controller._search_alg
        found = settings.of_trials(
            spec["stop"], spec["checkpoint_config"], spec["max_failures"], spec["log_to_file"]
        )
        found |= settings.of_values(
            time_budget_s=spec["time_budget_s"],
            export_formats=spec["export_formats"],
            resources_per_trial=spec["resources_per_trial"],
        )
        for searcher in algorithm, *searchers_inside(algorithm):
            found |= settings.of_object("searcher", searcher)
        found.pop("the searcher's searcher", None)
        found |= settings.of_object("scheduler", controller._scheduler_alg)
        return found | settings.of_object("stopper", controller._stopper)


@dataclass
class Origin:
    """Stored once for a run, as a plain dict."""

    #: Names the workers' working directories, which a resume on the same cluster finds again.
    timestamp: str
    #: What lay in the experiment's folder before this run. Its trials must not use these names.
    taken_names: list[str] = field(default_factory=list)
    space: dict[Any, Any] | None = None
    #: The settings that it began with, as text.
    settings: dict[str, str] = field(default_factory=dict)
