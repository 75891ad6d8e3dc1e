"""What `Fork` accepts, and what a forked trial's config becomes."""

import pytest

from tune_durable import Fork, OptionError
from tune_durable.tune.rules.fork import overlaid

SEARCHED = "a distribution"


@pytest.mark.parametrize(
    ("old", "new", "searched", "merged"),
    [
        ({"lr": 1, "epochs": 2}, {"epochs": 9, "new": 3}, [], {"lr": 1, "epochs": 9, "new": 3}),
        ({"lr": 1}, {"lr": SEARCHED, "decay": SEARCHED}, [("lr",), ("decay",)], {"lr": 1}),
        ({"lr": 1}, {"lr": {"grid_search": [5]}}, [("lr",)], {"lr": 1}),
        ({"net": {"a": 1, "b": 2}}, {"net": {"b": 3}}, [], {"net": {"a": 1, "b": 3}}),
        ({}, {"net": {"a": SEARCHED, "b": 3}}, [("net", "a")], {"net": {"b": 3}}),
        ({"sizes": [1, 2]}, {"sizes": [7]}, [], {"sizes": [7]}),
        ({"sizes": (1, 2)}, {"sizes": (SEARCHED, 7)}, [("sizes", 0)], {"sizes": (1, 7)}),
        ({"sizes": [1]}, {"sizes": [SEARCHED, 7]}, [("sizes", 0)], {"sizes": [1]}),
        ({"net": "small"}, {"net": {"a": 1}}, [], {"net": {"a": 1}}),
        ({"decay": 1}, {"decay": None}, [], {"decay": None}),
    ],
)
def test_constants_override_and_searched_keys_keep_the_trials_values(old, new, searched, merged):
    before = repr(old)
    assert overlaid(old, new, searched) == merged
    assert repr(old) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either best=N or trials"),
        ({"best": 1, "trials": ["a"]}, "either best=N or trials"),
        ({"best": 0}, "at least 1"),
        ({"best": 1.5}, "whole number"),
        ({"trials": []}, "one or more ids"),
        ({"trials": [3]}, "as text"),
        ({"trials": ["a"], "metric": "loss"}, "go with best=N"),
        ({"best": 1, "mode": "up"}, "'min', 'max'"),
    ],
)
def test_a_choice_that_cannot_be_followed_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        Fork("somewhere", **options)


def test_a_choice_may_be_typed_loosely_and_is_shown_without_credentials():
    assert Fork("x", trials="abc").trials == ["abc"]
    shown = repr(Fork("s3://key:hidden@bucket/exp", best=" 2", mode="MAX"))
    assert shown.endswith("best=2, mode='max')")
    assert "hidden" not in shown
