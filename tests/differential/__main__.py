"""Runs scripts by their seeds, and prints the differences that are not allowed."""

import argparse
import ast
import shutil
import sys
import tempfile
from pathlib import Path

from tests.differential.comparison import differences
from tests.differential.grammar import script_of
from tests.differential.running import shared_cluster
from tests.support.drivers import ROOT


def seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def production(text):
    rule, _, value = text.partition("=")
    try:
        return rule, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return rule, value


def main():
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds, help="a seed, or a range such as 1-300")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=production,
        metavar="RULE=PRODUCTION",
        help="fixes a rule of the grammar, to make a script smaller: --set scheduler=None",
    )
    parser.add_argument("--checkout", default=ROOT, help="test the package of another checkout")
    parser.add_argument("--show", action="store_true", help="only print the scripts")
    options = parser.parse_args()
    scripts = {s: script_of(s, **dict(options.set)) for each in options.seeds for s in each}
    if options.show:
        print(*(f"{seed}: {script}" for seed, script in scripts.items()), sep="\n")
        return 0
    failed = []
    with shared_cluster(options.checkout) as cluster:
        print(f"Testing {cluster.package}")
        for seed, script in scripts.items():
            folder = Path(tempfile.mkdtemp(prefix=f"differential-{seed}-"))
            if found := differences(script, cluster.outcomes(script, folder)):
                failed.append(seed)
                print(f"{seed}: {script}", *found, f"Its files and logs: {folder}\n", sep="\n")
            else:
                shutil.rmtree(folder)
                print(f"{seed}: the same")
            sys.stdout.flush()
    print(f"{len(failed)} of {len(scripts)} scripts differ.", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
