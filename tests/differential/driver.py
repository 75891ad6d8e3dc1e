"""One driver of one side of a script. `running` starts it."""

import os

import ray

from tests.differential import script
from tests.differential.outcome import outcome_of
from tests.differential.stage import VARIABLE, Stage

if __name__ == "__main__":
    stage = Stage.current()
    stage.driver = os.getpid()
    os.environ[VARIABLE] = str(stage)
    ray.init(runtime_env={"env_vars": {VARIABLE: str(stage)}})
    stage.note("outcome", outcome_of(stage, script.run(stage)))
