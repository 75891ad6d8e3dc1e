"""`pytest --tune-durable` on a suite that runs experiments."""

from tests.support.suites import run_suite

SUITE = """
import subprocess, sys

SCRIPT = '''
from ray import tune

def train(config):
    installation = getattr(__import__("sys").modules.get("tune_durable.tune.config"),
                           "installation", None)
    return {"installed_on_worker": bool(installation and installation.active)}

analysis = tune.run(train, name="exp", storage_path=%r)
assert analysis.trials[0].last_result["installed_on_worker"] is False
'''

def test_here(tmp_path):
    exec(SCRIPT % str(tmp_path), {})
    assert (tmp_path / "exp/_tune_durable").is_dir()

def test_in_a_subprocess(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT % str(tmp_path)], check=True)
    assert (tmp_path / "exp/_tune_durable").is_dir()
"""


def test_experiments_of_every_process_are_durable_and_counted(cluster, tmp_path):
    output = run_suite(tmp_path, SUITE, "--tune-durable", "-n", "1", RAY_ADDRESS=cluster)
    assert "2 passed" in output
    assert "tune_durable: 2 experiments went through the journal" in output
