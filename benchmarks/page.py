"""The size of `report`'s file, and how soon Chromium has drawn it: `make bench-report`.

The search of one trial is the baseline: its times are mostly the chart library's start.
The CPU time of the page's main thread says more than the clock on a busy machine.
It fails if the curves lack the best trial, or the lowest or highest value of all.
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.browser import chromium, drawn, in_tone
from tests.support.showcase import large_search
from tests.support.stored import command
from tune_durable import open_experiment

#: The second frame begins only once the first is painted.
PAINTED = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
EXTREMES = """chart => {
    const values = chart.data.flatMap(trace => trace.y).filter(y => y !== null);
    values.sort((a, b) => a - b);
    return [values[0], values.at(-1)];
}"""


def open_once(browser, file, best, extremes):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(300_000)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")

    def cpu():
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "ThreadTime")

    def clocks():
        return time.monotonic(), cpu()

    def since(start):
        page.evaluate(PAINTED)
        return [now - then for now, then in zip(clocks(), start, strict=True)]

    times, start = {}, (time.monotonic(), 0)
    page.goto(file.as_uri(), wait_until="commit")
    page.wait_for_function("() => document.querySelector('#curves .js-line')")
    times["table and curves"] = since(start)
    drawn(page)
    times["all charts"], start = since(start), clocks()
    page.locator("#table td input").first.evaluate("box => box.click()")
    drawn(page)
    times["a choice, redrawn"] = since(start)
    assert in_tone(page, "#curves", "best") == {best}, "The best trial is hidden."
    assert page.eval_on_selector("#curves", EXTREMES) == extremes, "An extreme is hidden."
    thinned = page.inner_text("#thinned")
    page.close()
    return times, thinned


def measure(browser, trials, steps, repeats):
    with tempfile.TemporaryDirectory() as folder:
        place, file = Path(folder, "search"), Path(folder, "report.html")
        logs = large_search(place, trials, steps).files.values()
        losses = [float(each) for log in logs for each in re.findall(rb'"loss": ([^,]+)', log)]
        truth = open_experiment(place).ranking()[0].trial.id, [min(losses), max(losses)]
        began = time.process_time()
        outcome = command("report", place, "--output", file)
        assert outcome.code == 0, outcome.err
        writing, size = time.process_time() - began, file.stat().st_size
        print(f"{trials:,} trials of {steps} steps: {size / 1e6:.1f} MB, in {writing:.1f} s of CPU")
        openings = [open_once(browser, file, *truth) for _ in range(repeats)]
    times, thinned = zip(*openings, strict=True)
    for name in times[0]:
        clock, cpu = zip(*(each[name] for each in times), strict=True)
        print(
            f"  {name:18}{statistics.median(clock):5.1f} s (at worst {max(clock):.1f}), "
            f"{statistics.median(cpu):.1f} s of CPU"
        )
    print(f"  {thinned[0] or 'Nothing is thinned.'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, nargs="+", default=[1, 1000, 10_000])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with chromium() as browser:
        for trials in arguments.trials:
            measure(browser, trials, arguments.steps, arguments.repeats)


if __name__ == "__main__":
    main()
