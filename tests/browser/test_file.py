"""The page that `report --output` writes, used as a person would."""

import math
import shlex
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.support.browser import drag, drawn, in_sight, in_tone, pixel, table, whole_table
from tests.support.showcase import MARKUP, add_trial, eventful_search, large_search
from tests.support.stored import StoredRun, command, files_in, weights, without_journal
from tune_durable.journal.history import DriverRecord, Start

LR_CHART = "#scatters figure:first-child .chart"
CHARTS = "#curves", "#over-time", "#parallel", LR_CHART


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    eventful_search(place := tmp_path_factory.mktemp("root") / "a 'search'")
    return place


@pytest.fixture(scope="module")
def standings(search):
    return command("results", search, "--json").json["trials"]


def assert_chosen(page, ids, best):
    assert len(ids - {best}) > 0
    expect(page.locator("#chosen b")).to_have_text(f"{len(ids)} trial{'s' * (len(ids) > 1)} chosen")
    for chart in CHARTS:
        assert in_tone(page, chart, "rank-0") == ids - {best}
    assert in_tone(page, "#timeline", "rank-2") == ids
    assert set(page.locator("#table .picked a").all_text_contents()) == ids


@pytest.mark.parametrize(
    ("metric", "mode", "by"), [("loss", "min", "last"), ("val/accuracy", "max", "best")]
)
def test_the_numbers_shown_equal_results(report, search, metric, mode, by):
    page = report(search)
    for control, value in {"#metric": metric, "#mode": mode, "#by": by}.items():
        page.select_option(control, value)
    options = "--metric", metric, "--mode", mode, "--by", by, "--json"
    expected = command("results", search, *options).json["trials"]
    assert page.inner_text("#best-value") == f"{expected[0]['value']:.6g}"
    assert in_tone(page, "#curves", "best") == {expected[0]["id"]}
    for row, trial in zip(whole_table(page), expected, strict=True):
        assert (row["trial"], row["status"]) == (trial["id"], trial["status"].lower())
        assert row["step"] == str(trial["step"])
        assert row[metric] == ("nan" if trial["value"] is None else f"{trial['value']:.6g}")
        for name, value in trial["parameters"].items():
            assert row[name] == (f"{value:.6g}" if isinstance(value, float) else str(value))


def test_the_command_that_is_copied_pulls_the_best_model(report, search, standings, tmp_path):
    page = report(search, permissions=["clipboard-read"])
    page.locator("#best").get_by_label("Copy the command").click()
    _, pull, source, _, *options = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command(pull, source, tmp_path / "model", *options).code == 0
    assert weights(standings[0]["id"]).items() <= files_in(tmp_path / "model").items()


def test_the_table_is_sorted_filtered_and_chosen_from_by_keyboard(report, search, standings):
    page = report(search)
    by_rate = [
        each["id"] for each in sorted(standings, key=lambda t: t["parameters"]["optimizer/lr"])
    ]
    page.get_by_role("button", name="optimizer/lr").focus()
    for expected in by_rate, by_rate[::-1]:
        page.keyboard.press("Enter")
        assert [row["trial"] for row in table(page)] == expected[:12]
    page.fill("#filter", " Optimizer/LR < 1e-3, LION ")
    wanted = {
        each["id"]
        for each in standings
        if (config := each["parameters"])["optimizer/lr"] < 1e-3
        and config["optimizer/name"] == "lion"
    }
    assert {row["trial"] for row in table(page)} == wanted
    page.get_by_label("Choose all that are listed").focus()
    page.keyboard.press("Space")
    assert_chosen(page, wanted, standings[0]["id"])
    page.keyboard.press("Escape")
    expect(page.locator("#chosen")).to_be_empty()
    page.fill("#filter", "batch is empty")
    assert [row["trial"] for row in table(page)] == ["t05"]


def test_trials_chosen_in_one_chart_are_chosen_in_all_views(report, search, standings):
    page, best = report(search), standings[0]["id"]
    valued = [each for each in standings if each["value"]]

    def those(fits):
        return {each["id"] for each in valued if fits(each["parameters"], each["value"])}

    page.check("#log")
    drag(page, LR_CHART, (2e-5, 0.2), (1e-3, 0.45))
    expected = those(
        lambda config, loss: 2e-5 < config["optimizer/lr"] < 1e-3 and 0.2 < loss < 0.45
    )
    assert_chosen(page, expected, best)
    assert {row["trial"] for row in table(page)} == expected

    drag(page, "#parallel", (1, 0.4), (1, 0.6))  # The middle one of three optimizers.
    drag(page, "#parallel", (2.95, -0.04), (3.05, 0.2))
    expected = those(lambda config, _: (config["optimizer/name"], config["width"]) == ("lion", 64))
    assert_chosen(page, expected, best)

    page.get_by_role("button", name="Clear").click()
    lonely = valued[1]
    page.mouse.click(*pixel(page, LR_CHART, lonely["parameters"]["optimizer/lr"], lonely["value"]))
    assert_chosen(page, {lonely["id"]}, best)


def test_a_redraw_under_a_drag_or_right_after_it_changes_nothing(report, search, standings):
    page = report(search)
    redraw = "() => document.dispatchEvent(new Event('changed'))"  # As a live update does.
    page.evaluate(
        f"for (const name of ['pointermove', 'mouseup']) addEventListener(name, {redraw})"
    )
    for most in 1e-3, 1e-2, 3e-3:
        drag(page, LR_CHART, (2e-5, 0.13), (most, 0.6))
        expected = {
            each["id"]
            for each in standings
            if 2e-5 < each["parameters"]["optimizer/lr"] < most
            and 0.13 < (each["value"] or 0) < 0.6
        }
        assert_chosen(page, expected, standings[0]["id"])
    expect(page.locator("#box")).to_be_hidden()


def test_a_drag_that_starts_on_a_dot_is_no_click(report, search, standings):
    page, rate = report(search), standings[1]["parameters"]["optimizer/lr"]
    x, y = pixel(page, LR_CHART, rate, standings[1]["value"])
    page.mouse.move(x - 2, y + 2)
    expect(page.locator(f"{LR_CHART} .hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.move(x + 60, y - 60, steps=3)
    expect(page.locator("#box")).to_be_visible()
    page.mouse.up()
    assert {standings[1]["id"]} < in_tone(page, LR_CHART, "rank-0")


def test_a_chart_out_of_sight_is_redrawn_only_when_it_is_seen_or_printed(report, search):
    page = report(search)
    scales = "all => all.map(chart => chart.layout.yaxis.type)"
    page.check("#log")
    assert drawn(page).eval_on_selector_all(f"#curves, {LR_CHART}", scales) == ["log", "linear"]
    in_sight(page, LR_CHART)
    assert page.eval_on_selector_all(f"{LR_CHART}, #trial-curve", scales)[0] == "log"
    page.uncheck("#log")
    page.evaluate("scrollTo(0, 0)")
    page.pdf()
    assert set(page.eval_on_selector_all("#scatters .chart, #trial-curve", scales)) == {"linear"}


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
def test_charts_show_times_on_the_readers_clock(report, tmp_path, zone):
    def clock(seconds):
        return f"{datetime.fromtimestamp(start + seconds, ZoneInfo(zone)):%Y-%m-%d %H:%M}"

    run, start = StoredRun(tmp_path / "exp", "loss", "min"), 1_700_000_000
    run.tell(DriverRecord(1, "head", 1, start, ended_at=start + 3600))
    for number in range(4):
        result = {"loss": number + 1, "timestamp": start + 1200 * number}
        add_trial(run, f"t{number}", {}, [result])
    run.commit()
    page = report(tmp_path / "exp", timezone_id=zone)
    for chart in "#over-time", "#timeline":
        low, high = page.eval_on_selector(chart, "chart => chart.layout.xaxis.range")
        assert clock(-600) < low < clock(60)
        assert clock(3540) < high < clock(4200)
    drag(page, "#over-time", (clock(600), 1.5), (clock(3000), 4.1))
    assert in_tone(page, "#over-time", "rank-0") == {"t1", "t2"}


def test_the_filter_takes_names_and_values_as_people_type_them(report, tmp_path):
    run = StoredRun(tmp_path / "exp", "loss", "min")
    for number in range(3):
        config = {"opt": {"lr": 10.0**-number, "name": "ab"[number % 2]}, "net": {"name": number}}
        result = {"loss": number, **{f"m{each}": number for each in range(6)}}
        add_trial(run, f"t{number}", {**config, "layers": [64] * number}, [result])
    run.commit()
    page = report(tmp_path / "exp")
    for typed, ids in {
        "lr<0.5": ["t1", "t2"],
        "opt.lr == .1": ["t1"],
        "opt/name='a' loss>=1": ["t2"],
        "opt/name != a": ["t1"],
        "layers=[64,64]": ["t2"],
        "layers = [64, 64], t2": ["t2"],
        "m5<1": ["t0"],
    }.items():
        page.fill("#filter", typed)
        assert [row["trial"] for row in table(page)] == ids, typed
    assert table(page)[0]["m5"] == "0"  # It has a column only while the filter names it.
    for typed, said in {"name=a": "opt/name or net/name", "rate<1": "No column is named"}.items():
        page.fill("#filter", typed)
        expect(page.locator("#table")).to_contain_text(said)


def test_parameters_are_drawn_on_their_own_scales_and_the_one_that_matters_is_named(report, search):
    page = report(search)
    axes = page.eval_on_selector_all("#scatters .chart", "all => all.map(c => c.layout.xaxis)")
    assert [each["type"] for each in axes] == ["log", "linear", "linear", "linear"]
    assert (axes[1]["ticktext"], axes[3]["ticktext"]) == (
        ["adam", "lion", "sgd"],
        ["64", "128", "256"],
    )
    labels = page.locator("#parallel .annotation").all_text_contents()
    assert labels[:3] == ["0.0001", "0.001", "0.01"]
    captions = page.locator("#scatters figcaption > .hint").all_text_contents()
    assert int(captions[0].removeprefix("explains ").partition("%")[0]) > 40
    assert captions[3] == "no clear effect"  # The width has no part in the loss.


def test_a_trial_has_a_link_of_its_own_that_tells_its_story(report, search):
    page = report(search, "#trial=t09")
    section = page.locator("#trial-section")
    expect(page.locator("#trial-heading")).to_be_in_viewport()
    expect(section).to_contain_text("Took over from t02")
    expect(section).to_contain_text("checkpoint_000019")
    section.get_by_role("link", name="t02").click()
    expect(page.locator("#trial-title")).to_contain_text("rank 1 of 20")
    page.locator("#progress").get_by_role("link", name="t05").click()
    expect(page.locator("#trial-error pre")).to_contain_text('File "train.py", line 7')
    page.evaluate("location.hash = 'trial=t03'")
    expect(section).to_contain_text("3 steps redone")
    page.evaluate("location.hash = 'trial=nobody'")
    expect(section).to_contain_text("has no trial nobody")
    assert page.locator("#costs dd").all_text_contents()[:3] == ["1", "100 s", "3"]


def test_users_text_stays_text(report, tmp_path):
    run = StoredRun(place := tmp_path / "<i>&", MARKUP)
    run.tell(DriverRecord(1, MARKUP, 1, 1e9))
    for number, trial_id in enumerate(["<b>a&x=#", "__proto__"]):
        config = (
            {MARKUP: f"<b>{number}</b>", "constructor": number} if number else {MARKUP: "\udcff"}
        )
        run.trial(trial_id, config=config)
        run.report(trial_id, **{MARKUP: number, "__proto__": 1})
        run.tell(Start(trial_id, 1e9, MARKUP, parent=MARKUP, config=config))
    run.fail("<b>a&x=#", f"ValueError: {MARKUP}")
    run.commit()
    page = report(place)
    page.locator("#table").get_by_role("link", name="<b>a&x=#").click()
    expect(page.locator("#trial-error")).to_contain_text(MARKUP)
    assert drawn(page).title() == "<i>& · tune-durable"
    assert page.locator("img, i, svg a, [href=x]").count() == 0
    assert table(page)[1]["constructor"] == "\N{EN DASH}"
    expect(page.locator("#parallel")).to_contain_text("<b>1</b>")
    expect(page.locator("#curves .ytitle")).to_contain_text(MARKUP[:20])


ODD_SEARCHES = {
    "No trials yet": ("loss", []),
    "No trial has reported a number": (None, [({"x": 1}, {"note": "text"}), ({"x": 2}, {})]),
    "has a finite loss": ("loss", [({"x": 1}, {"loss": math.nan}), ({}, {"loss": -math.inf})]),
    "does not say what is best": (None, [({"x": [1]}, {"a": 0}), ({"x": None}, {"b": 10**400})]),
    "No parameter differs": ("loss", [({"x": {"y": {}}}, {"loss": 1.0})]),
    "values of zero or less": ("loss", [({"x": 0}, {"loss": -1}), ({"x": math.nan}, {"loss": 0})]),
}


@pytest.mark.parametrize("message", ODD_SEARCHES)
def test_an_odd_search_gives_a_useful_page(report, tmp_path, message):
    metric, trials = ODD_SEARCHES[message]
    run = StoredRun(tmp_path / "exp", metric, metric and "min")
    for number, (config, result) in enumerate(trials):
        add_trial(run, f"t{number}", config, [result])
    run.commit()
    page = report(tmp_path / "exp")
    page.check("#log")
    assert message in (text := drawn(page).inner_text("main"))
    assert not any(word in text for word in ("undefined", "null", "NaN", "false", "[object"))
    assert len(table(page)) == len(trials)
    assert ("more may come" in text) == bool(trials)  # It has not finished.


def test_plain_rays_experiment_says_what_was_not_recorded(report, tmp_path):
    page = report(without_journal(tmp_path / "exp"))
    assert len(table(page)) == 3
    expect(page.locator("#timeline-hint")).to_contain_text("no record of its drivers")


def test_it_fits_a_phone_and_follows_the_systems_colours(report, search):
    phone = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
    page = report(search, "#trial=t05", color_scheme="dark", **phone)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("button", name="Light").tap()
    expect(page.locator("html")).to_have_css("color-scheme", "light")
    assert in_tone(page, "#curves", "best")


def test_thinning_the_trials_hides_neither_the_best_nor_the_extremes(report, tmp_path):
    run = large_search(tmp_path / "exp", trials=1500, steps=2)
    for number, (trial_id, loss) in enumerate({"peak": 99.0, "dip": -99.0}.items()):
        add_trial(run, trial_id, {}, [{"loss": loss}, {"loss": 1.5 + number / 1e6}])
    resumed = [f"t{number:05d}" for number in range(20)]
    run.tell(*(Start(each, run.record.started_at, "resume", steps_redone=1) for each in resumed))
    run.finish()
    page = report(tmp_path / "exp")
    assert page.eval_on_selector("#timeline", "chart => chart.data.at(-1).x.length") == 20
    expect(page.locator("#thinned")).to_contain_text("of the 1,502 trials")
    best = command("results", tmp_path / "exp", "--json").json["trials"][0]["id"]
    assert in_tone(page, "#curves", "best") == {best}
    shown = set().union(*(in_tone(page, "#curves", f"rank-{n}") for n in range(4)))
    assert {"peak", "dip"} < shown
    assert len(shown) < 1010
