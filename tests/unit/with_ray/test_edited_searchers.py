"""Which trials Tune's real searchers make after the script has been edited."""

import functools
import inspect
from pathlib import PurePosixPath
from unittest import mock

import numpy
import optuna
import pytest
from ray import cloudpickle, tune
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

import tune_durable
from tests.support import checks
from tests.support.by_hand import search
from tests.support.searches import Climber
from tune_durable import ResumeError, ScriptChangedError
from tune_durable.tune import compat
from tune_durable.tune.state.placeholders import require_resolvable

grid = tune.grid_search


def values(configs, *keys):
    return sorted(
        tuple(each[key] for key in keys) if keys[1:] else each[keys[0]] for each in configs
    )


def stored(root):
    return [each.config for each in tune_durable.open_experiment(root / "exp").trials]


class Small:
    pass


class Large:
    pass


class Huge:
    pass


def test_exactly_the_new_points_of_a_grid_run_wherever_they_stand(tmp_path):
    search(tmp_path, {"a": grid([2, 4]), "b": grid(["u", "v"])}, 2, until=5)

    ran = search(tmp_path, {"a": grid([1, 2, 3, 4]), "b": grid(["v", "u"])}, 2)

    assert len(ran) == 11
    assert values(stored(tmp_path), "a", "b") == [(a, b) for a in (1, 2, 3, 4) for b in "uuvv"]


def test_objects_keep_their_trials_when_a_grid_grows_at_its_front(tmp_path):
    search(tmp_path, {"model": grid([Small, Large])}, until=1, queued=1)
    ran = search(tmp_path, {"model": grid([Huge, Small, Large])})
    assert [each["model"] for each in ran] == [Large, Huge]


class Noise:
    def __init__(self, level):
        self.strength = level


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda n: PurePosixPath(f"/data/{n}/train.csv"), lambda path: int(path.parent.name)),
        (Noise, lambda noise: noise.strength),
    ],
)
def test_objects_of_one_class_keep_their_trials_too(tmp_path, make, read):
    search(tmp_path, {"on": grid([make(1), make(2)])}, until=1, queued=1)
    ran = search(tmp_path, {"on": grid([make(3), make(1), make(2)])})
    assert [read(each["on"]) for each in ran] == [2, 3]


def test_a_grid_of_objects_that_cannot_be_told_apart_takes_no_edit(tmp_path):
    search(tmp_path, {"on": grid([Small(), Small()])})
    assert search(tmp_path, {"on": grid([Small(), Small()])}) == []
    with pytest.raises(ScriptChangedError, match="cannot be told apart"):
        search(tmp_path, {"on": grid([Small(), Small(), Small()])})


def test_in_a_space_that_is_code_a_range_is_a_budget_and_a_constant_a_change(tmp_path):
    def first(trial):
        return {"x": trial.suggest_float("x", 0, 1), "epochs": 3}

    def wider(trial):
        return {"x": trial.suggest_float("x", 2, 3), "epochs": 3}

    def longer(trial):
        return {"x": trial.suggest_float("x", 2, 3), "epochs": 30}

    def run(space, samples):
        searcher = optuna_search(space=space, metric="score", mode="max")
        with mock.patch("pickle.dump", cloudpickle.dump):  # They are no module's own.
            return search(tmp_path, {}, samples, searcher=searcher)

    run(first, 1)
    assert 2 <= run(wider, 2)[0]["x"] <= 3
    with pytest.raises(ScriptChangedError, match="'epochs': 30"):
        run(longer, 3)


def test_a_value_that_a_grid_repeats_runs_as_often(tmp_path):
    search(tmp_path, {"a": grid([0, 0])})
    assert values(search(tmp_path, {"a": grid([0, 1, 0, 0])}), "a") == [0, 1]


def test_a_grid_of_options_with_their_own_draws_grows(tmp_path):
    sgd, adam = ({"name": name, "lr": tune.uniform(0, 1)} for name in ("sgd", "adam"))
    search(tmp_path, {"opt": grid([sgd])})
    assert [each["opt"]["name"] for each in search(tmp_path, {"opt": grid([adam, sgd])})] == [
        "adam"
    ]


def test_a_queued_trial_whose_value_has_left_the_grid_never_starts(tmp_path):
    search(tmp_path, {"a": grid([1, 2, 3])}, until=1, queued=2)
    assert values(search(tmp_path, {"a": grid([1, 3])}), "a") == [3]
    assert values(stored(tmp_path), "a") == [1, 3]


def test_a_constant_that_becomes_a_grid_runs_only_its_other_values(tmp_path):
    search(tmp_path, {"a": grid([1, 2]), "depth": 2})
    ran = search(tmp_path, {"a": grid([1, 2]), "depth": grid([2, 3])})
    assert values(ran, "a", "depth") == [(1, 3), (2, 3)]


def test_a_new_point_of_a_constant_grid_has_the_draws_of_its_pass(tmp_path):
    def run(options):
        searcher = BasicVariantGenerator(constant_grid_search=True)
        return search(tmp_path, {"a": grid(options), "x": tune.uniform(0, 1)}, 2, searcher=searcher)

    draws = values(run([1]), "x")
    assert values(run([1, 2]), "x") == draws


def test_a_grid_of_paths_that_have_moved_runs_none_again(tmp_path):
    def run(mount, names, **how):
        files = grid([f"{tmp_path}/{mount}/{name}.csv" for name in names])
        return values(search(tmp_path / mount, {"file": files}, **how), "file")

    run("old", "abc", until=1, queued=1)
    (tmp_path / "old").rename(tmp_path / "new")

    assert run("new", "abc") == [f"{tmp_path}/new/{name}.csv" for name in "bc"]
    assert run("new", "dabc") == [f"{tmp_path}/new/d.csv"]


def optuna_search(**options):
    return OptunaSearch(sampler=optuna.samplers.TPESampler(seed=1, n_startup_trials=2), **options)


SEARCHERS = {"random": BasicVariantGenerator, "optuna": optuna_search}
each_searcher = pytest.mark.parametrize("make", SEARCHERS.values(), ids=SEARCHERS)


@each_searcher
def test_with_fewer_samples_none_starts_past_the_number(tmp_path, make):
    space = {"x": tune.uniform(0, 1)}
    search(tmp_path, space, 9, until=2, queued=3, searcher=make())

    assert len(search(tmp_path, space, 3, searcher=make())) == 1
    assert len(stored(tmp_path)) == 3
    assert len(search(tmp_path, space, 5, searcher=make())) == 2


@each_searcher
def test_new_trials_come_from_the_new_range_and_choices(tmp_path, make):
    old = {"x": tune.uniform(0, 1), "act": tune.choice(["relu", "tanh"])}
    search(tmp_path, old, 8, until=3, queued=1, searcher=make())

    new = {"x": tune.loguniform(2, 3), "act": tune.choice(["gelu", "silu"])}
    ran = search(tmp_path, new, 8, searcher=make())

    assert len(ran) == 5 and len(stored(tmp_path)) == 8
    assert all(2 <= each["x"] <= 3 and each["act"] in ("gelu", "silu") for each in ran)


@each_searcher
def test_exactly_the_new_preset_point_runs(tmp_path, make):
    space = {"x": tune.uniform(0, 1)}
    search(tmp_path, space, 3, searcher=make(points_to_evaluate=[{"x": 0.5}]))
    points = [{"x": 0.25}, {"x": 0.5}]

    assert search(tmp_path, space, 4, searcher=make(points_to_evaluate=points)) == [{"x": 0.25}]
    assert search(tmp_path, space, 4, searcher=make(points_to_evaluate=points)) == []


# Older Rays keep a study only in memory.
@pytest.mark.parametrize(
    "has_database", [False, *[True] * ("storage" in inspect.signature(OptunaSearch).parameters)]
)
def test_optuna_keeps_what_it_has_learned_when_it_gets_one_more_choice(tmp_path, has_database):
    def run(choices, samples):
        database = functools.partial(optuna.storages.RDBStorage, f"sqlite:///{tmp_path}/db")
        searcher = optuna_search(storage=database()) if has_database else optuna_search()
        space = {"x": tune.uniform(0, 1), "act": tune.choice(choices)}
        return search(tmp_path, space, samples, searcher=searcher), searcher._ot_study

    first, _ = run(["relu", "tanh"], 3)
    later, study = run(["gelu", "relu", "tanh"], 5)

    assert [(t.params, t.value) for t in study.trials] == [(c, c["x"]) for c in [*first, *later]]


@each_searcher
def test_choices_in_another_order_are_no_edit(tmp_path, make):
    for order, until in ("abc", 1), ("cab", None), ("bca", None):
        space = {"x": tune.uniform(0, 1), "act": tune.choice(list(order))}
        search(tmp_path, space, 3, until=until, searcher=make())
    trials = tune_durable.open_experiment(tmp_path / "exp").trials
    assert [each.revisions for each in trials] == [[1]] * 3


def test_another_metric_is_refused_while_optuna_has_work_and_else_rescores_its_study(tmp_path):
    space = {"x": tune.uniform(0, 1)}
    first = search(tmp_path, space, 2, searcher=optuna_search())

    assert search(tmp_path, space, 2, searcher=optuna_search(), metric="loss") == []
    assert tune_durable.open_experiment(tmp_path / "exp").metric == "loss"
    with pytest.raises(ScriptChangedError, match="metric was 'score', and is 'loss'"):
        search(tmp_path, space, 3, searcher=optuna_search(), metric="loss")
    searcher = optuna_search()
    later = search(tmp_path, space, 3, searcher=searcher, metric="loss", on_change="continue")

    assert [t.value for t in searcher._ot_study.trials] == [-c["x"] for c in [*first, *later]]


def test_a_searcher_that_cannot_take_a_new_range_makes_it_a_change(tmp_path):
    search(tmp_path, {"x": tune.uniform(0, 1)}, 4, until=2, searcher=Climber())
    before = checks.files_of(tmp_path)

    with pytest.raises(ScriptChangedError, match="'x' was from 0 to 1, and is from 0 to 2"):
        search(tmp_path, {"x": tune.uniform(0, 2)}, 4, searcher=Climber())

    assert checks.files_of(tmp_path) == before
    ran = search(tmp_path, {"x": tune.uniform(0, 2)}, 4, searcher=Climber(), on_change="continue")
    assert len(ran) == 2


def test_another_kind_of_searcher_is_taught_the_old_trials_and_spared_their_results(tmp_path):
    space = {"x": tune.uniform(0, 1)}
    first = search(tmp_path, space, 5, until=2, queued=1)
    search(tmp_path, space, 5, until=0, searcher=optuna_search(), on_change="continue")

    ran = search(tmp_path, space, 5, searcher=(searcher := optuna_search()))

    assert len(ran) == 3
    assert [t.value for t in searcher._ot_study.trials] == [c["x"] for c in first + ran[1:]]


def test_a_limit_that_is_new_lets_the_searcher_hear_of_the_trials_under_way(tmp_path):
    space = {"x": tune.uniform(0, 1)}
    search(tmp_path, space, 3, until=1, queued=1, searcher=optuna_search())
    search(tmp_path, space, 3, searcher=ConcurrencyLimiter(searcher := optuna_search(), 1))
    assert [t.state.name for t in searcher._ot_study.trials] == ["COMPLETE"] * 3


def test_queued_and_new_trials_get_the_changed_constants_and_finished_ones_keep_theirs(tmp_path):
    old = {"a": grid([1, 2, 3]), "epochs": 4, "gone": {"inner": 1}, "file": "/x"}
    search(tmp_path, old, until=1, queued=1)
    new = {"a": grid([1, 2, 3]), "epochs": 7, "log": {"every": 2}, "file": PurePosixPath("/y")}

    ran = search(tmp_path, new, on_change="continue")

    assert ran == [{**new, "a": 2}, {**new, "a": 3}]
    assert stored(tmp_path)[0] == {**old, "a": 1}
    trials = tune_durable.open_experiment(tmp_path / "exp").trials
    assert [each.revisions for each in trials] == [[1], [2], [2]]


def test_numpy_values_count_as_values(tmp_path):
    half = numpy.float32(0.5)
    search(tmp_path, {"n": grid(list(numpy.array([1, 2, 3]))), "a": half, "b": 0.5}, until=1)

    same = {"n": grid(list(numpy.array([1, 2, 3]))), "a": 0.5, "b": half}
    assert search(tmp_path, same, until=1) == [{"n": 2, "a": 0.5, "b": 0.5}]
    with pytest.raises(ScriptChangedError, match=r"'b' was .*0.5.*, and is .*0.25"):
        search(tmp_path, {**same, "b": half / 2})
    wider = {**same, "n": grid(list(numpy.array([0, 1, 2, 3])))}
    assert values(search(tmp_path, wider), "n") == [0, 3]


def test_no_trial_is_given_a_bare_placeholder():
    with pytest.raises(ResumeError, match="function under 'data'"):
        require_resolvable({"data": (compat.RefResolver.TOKEN, "0a1b2c3d")}, {})


def test_a_new_run_starts_once_and_leaves_the_old_one_whole(tmp_path):
    search(tmp_path, {"a": grid([1, 2]), "epochs": 4})
    new = {"a": grid([1, 2]), "epochs": 7}

    assert len(search(tmp_path, new, until=1, on_change="new_run")) == 1
    assert len(search(tmp_path, new, on_change="new_run")) == 1

    runs = [tune_durable.open_experiment(tmp_path / "exp", run=n).trials for n in (1, 2)]
    assert [[each.config["epochs"] for each in run] for run in runs] == [[4, 4], [7, 7]]
