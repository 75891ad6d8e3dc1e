import pytest
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from tests.support.stored import StoredRun
from tune_durable import OptionError, open_experiment

LAMBDAS = [lambda x: x, lambda x: -x]
SPACE = {
    "lr": tune.loguniform(1e-4, 1),
    "net": {"shape": tune.choice([(8, 8), (16,)]), "depth": tune.randint(1, 4)},
    "epochs": 5,
}


@pytest.fixture
def old(tmp_path):
    run = StoredRun(tmp_path)
    for name, (lr, shape, depth, score) in {
        "good": (0.01, (8, 8), 1, 0.9),
        "poor": (0.5, (16,), 3, 0.2),
        "lr outside": (2.0, (16,), 1, 1.0),
        "shape outside": (0.1, (4,), 1, 1.0),
        "depth outside": (0.1, (16,), 4, 1.0),
        "diverged": (0.9, (16,), 1, float("nan")),
        "failed": (0.1, (16,), 1, 1.0),
    }.items():
        run.trial(name, config={"lr": lr, "net": {"shape": shape, "depth": depth}, "epochs": 3})
        run.report(name, score=score)
    run.trial("failed", status="ERROR")
    run.finish()
    return open_experiment(tmp_path)


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_optuna_learns_the_old_results_that_lie_in_its_space(old):
    searcher = OptunaSearch(**old.evaluated_points(SPACE))
    searcher.set_search_properties("score", "max", SPACE)
    study = searcher._ot_study
    assert [each.value for each in study.trials] == [0.9, 0.2]
    assert study.best_params == {"lr": 0.01, "net/shape": (8, 8), "net/depth": 1}
    assert searcher.suggest("new")["lr"] not in (0.01, 0.5)


def test_without_a_space_points_have_the_parameters_that_varied(old):
    points = old.evaluated_points(mode="min")
    assert points["evaluated_rewards"] == [0.2, 0.9, 1.0, 1.0, 1.0]
    assert points["points_to_evaluate"][0] == {"lr": 0.5, "net/shape": [16], "net/depth": 3}


def test_a_value_between_the_steps_of_a_new_space_is_left_out(old):
    points = old.evaluated_points({"lr": tune.quniform(0.5, 1, 0.25)})
    assert points == {"points_to_evaluate": [{"lr": 0.5}], "evaluated_rewards": [0.2]}


def test_a_space_without_distributions_is_refused(old):
    with pytest.raises(OptionError, match="param_space"):
        old.evaluated_points({"lr": 0.1})


def relu(x):
    return max(x, 0)


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_choice_among_objects_is_learned_by_a_searcher_that_is_given_the_space(tmp_path, caplog):
    run = StoredRun(tmp_path)
    for name in "relu", "<lambda>":
        run.trial(name.strip("<>"), config={"act": f"<function {name} at 0x7f12>"})
        run.report(name.strip("<>"), score=0.5)
    run.finish()
    space = {"act": tune.choice([*LAMBDAS, relu])}

    points = open_experiment(tmp_path).evaluated_points(space)

    assert "'act' is a choice among objects" in caplog.text
    study = OptunaSearch(space, metric="score", mode="max", **points)._ot_study
    assert [each.params for each in study.trials] == [{"act": relu}]
