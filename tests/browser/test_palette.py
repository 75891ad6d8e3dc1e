"""The colours of the page's marks, as readers with each kind of colour blindness see them."""

import itertools

import pytest
from coloraide import Color

MARKS = ["rank-0", "rank-1", "rank-2", "rank-3", "best", "bad", "paused"]
#: In CIEDE2000, about 2 is the least that the eye notices. Small marks need several times that.
APART = 8


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_any_two_marks_stay_apart_for_colour_blind_readers(report, search, theme):
    page = report(search, color_scheme=theme)
    read = "name => getComputedStyle(document.documentElement).getPropertyValue('--' + name)"
    colours = {name: Color(page.evaluate(read, name)) for name in MARKS}
    too_close = {}
    for kind in ("protan", "deutan", "tritan"):
        seen = {name: colour.filter(kind).fit("srgb") for name, colour in colours.items()}
        for one, other in itertools.combinations(MARKS, 2):
            if (distance := seen[one].delta_e(seen[other], method="2000")) < APART:
                too_close[kind, one, other] = round(distance, 1)
    assert too_close == {}
