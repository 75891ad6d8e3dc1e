"""Runs pytest on a user's suite, which knows nothing of this repository."""

import os
import subprocess
import sys
import textwrap


def run_suite(folder, source, *options, **variables):
    (folder / "test_suite.py").write_text(textwrap.dedent(source))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=folder,
        env={**env, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
