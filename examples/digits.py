"""Tunes a small neural network on scikit-learn's digits. Kill it at any time, and run it again.

python examples/digits.py ~/ray_results
python examples/digits.py s3://my-bucket/searches
"""

import argparse
import pickle
import tempfile
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from tune_durable import DurableSyncConfig

try:
    from ray.tune import Checkpoint, CheckpointConfig, RunConfig, get_checkpoint, report
except ImportError:  # Before Ray 2.43.
    from ray.train import Checkpoint, CheckpointConfig, RunConfig, get_checkpoint, report

PASSES_PER_EPOCH = 10


def train(config):
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(images / 16, labels, random_state=0)

    done, model = 0, MLPClassifier(config["width"], learning_rate_init=config["lr"], random_state=0)
    if checkpoint := get_checkpoint():
        with checkpoint.as_directory() as folder:
            done, model = pickle.loads(Path(folder, "model.pkl").read_bytes())

    for epoch in range(done + 1, config["epochs"] + 1):
        for _ in range(PASSES_PER_EPOCH):
            model.partial_fit(train_x, train_y, classes=range(10))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.pkl").write_bytes(pickle.dumps((epoch, model)))
            report(
                {"accuracy": model.score(test_x, test_y), "epoch": epoch},
                checkpoint=Checkpoint.from_directory(folder),
            )


def search(storage_path, sync_config, trials=12, epochs=20):
    return tune.Tuner(
        train,
        param_space={
            "lr": tune.loguniform(1e-4, 1e-1),
            "width": tune.choice([64, 128, 256]),
            "epochs": epochs,
        },
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=trials,
            scheduler=ASHAScheduler(grace_period=8, reduction_factor=2),
            reuse_actors=True,
        ),
        run_config=RunConfig(
            name="digits",
            storage_path=storage_path,
            checkpoint_config=CheckpointConfig(2, checkpoint_score_attribute="accuracy"),
            sync_config=sync_config,
        ),
    ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("storage_path", help="a folder or a URI")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    durable = DurableSyncConfig(auto_resume=True)  # The one line that differs from plain Ray.
    results = search(arguments.storage_path, durable, arguments.trials, arguments.epochs)
    best = results.get_best_result()
    print(f"Best accuracy: {best.metrics['accuracy']:.4f} with {best.config}")
