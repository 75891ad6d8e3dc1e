"""Keeps the best model of a search on the driver's machine, at a path that a server can load.

python examples/local_checkpoints.py s3://my-bucket/searches ~/models
"""

import pickle
import sys
from pathlib import Path

from digits import search

from tune_durable import DurableSyncConfig, LocalCheckpoints

storage_path, folder = sys.argv[1:]
config = DurableSyncConfig(local_checkpoints=LocalCheckpoints(folder, keep="best"))
search(storage_path, config, trials=2, epochs=4)

# Resolve the link once, so that all files come from one checkpoint even if a better one arrives.
best = Path(folder, "best").expanduser().resolve()
epoch, model = pickle.loads((best / "model.pkl").read_bytes())
print(f"Serving {model} from epoch {epoch}: {best}")
