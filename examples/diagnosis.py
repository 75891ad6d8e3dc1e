"""Runs a search, then shows what each phase of syncing cost, and which is the slowest.

python examples/diagnosis.py s3://my-bucket/searches
"""

import sys

from digits import search

from tune_durable import DurableSyncConfig, open_experiment

results = search(sys.argv[1], DurableSyncConfig(), trials=2, epochs=4)

experiment = open_experiment(results.experiment_path, results.filesystem)
for phase, cost in experiment.figures.items():
    print(f"{phase:18} {cost.seconds:6.2f} s {cost.requests:5} requests {cost.bytes:10} bytes")
print(experiment.diagnosis())
