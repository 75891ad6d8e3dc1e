"""What `results` costs beside `open_experiment`, and the requests of `ls`. No cluster is needed."""

import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.proxy import Proxy
from tests.support.s3 import Server, moto_server
from tests.support.stored import StoredRun, files_in, small_search
from tune_durable import list_experiments
from tune_durable.storage.location import locate
from tune_durable.threads import parallel_map

TRIALS, EXPERIMENTS, LATENCY, SAMPLES = 10_000, 200, 0.02, 7


def cpu_seconds(*arguments):
    """Of a new Python process."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def results(folder):
    run, draw = StoredRun(folder), random.Random(0)
    for number in range(TRIALS):
        config = {"lr": draw.random(), "act": draw.choice("ab"), "net": {"depth": number % 5}}
        run.trial(f"t{number:05d}", config=config)
        metrics = {f"metric_{each}": draw.random() for each in range(10)}
        run.report(f"t{number:05d}", score=draw.random(), config=config, **metrics)
    run.commit()
    program = "import sys, tune_durable; tune_durable.open_experiment(sys.argv[1])"
    lines = ["-c", program, folder], ["-m", "tune_durable", "results", folder]
    in_turns = [[cpu_seconds(*line) for line in lines] for _ in range(SAMPLES)]
    opening, ranking = map(statistics.median, zip(*in_turns, strict=True))
    print(
        f"results, {TRIALS} trials: {ranking:.2f} s of CPU, "
        f"{ranking / opening:.2f} times open_experiment's {opening:.2f} s"
    )


def listing(folder):
    small_search(folder).write_summary()
    files = {path: data for path, data in files_in(folder).items() if path.startswith("_")}
    with moto_server() as server, Proxy(server.port, LATENCY) as proxy:
        bucket = server.new_bucket()
        store = locate(bucket.name, server.pyarrow()).open()
        copies = [
            (f"e{n}/{path}", data) for n in range(EXPERIMENTS) for path, data in files.items()
        ]
        parallel_map(lambda copy: store.put(*copy), copies)
        started = time.perf_counter()
        listed = list_experiments(bucket.name, Server(proxy.port).pyarrow())
        seconds = time.perf_counter() - started
        assert [each.trials for each in listed] == [3] * EXPERIMENTS
        print(
            f"ls, {EXPERIMENTS} unfinished experiments at {1000 * LATENCY:.0f} ms a request: "
            f"{len(proxy.requests)} requests, {seconds:.1f} s"
        )


if __name__ == "__main__":
    for work in results, listing:
        with tempfile.TemporaryDirectory() as scratch:
            work(Path(scratch))
