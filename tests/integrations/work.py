"""Real training: RLlib, and PyTorch under PBT."""

import functools
import os
import signal
import sys
import tempfile
from pathlib import Path

import ray
from ray import tune

from tests.support.searches import At

#: A driver's status after each signal. Ray's handler exits with the number of SIGTERM.
ENDS_WITH = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: signal.SIGTERM}


def ppo_tuner(iterations=6, save_every=1, **run_config):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=1000, num_epochs=2)
    )
    checkpoints = tune.CheckpointConfig(num_to_keep=3, checkpoint_frequency=save_every)
    stop = {"training_iteration": iterations}
    return tune.Tuner(
        "PPO",
        param_space=config,
        run_config=tune.RunConfig(stop=stop, checkpoint_config=checkpoints, **run_config),
    )


def fit_line(config):
    import torch

    torch.manual_seed(0)
    model, x, step = torch.nn.Linear(4, 1), torch.randn(256, 4), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step, weights = torch.load(Path(folder, "model.pt"))
        model.load_state_dict(weights)
    while step < 12:
        step += 1
        for _ in range(200):
            loss = (model(x)[:, 0] - x.sum(dim=1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save((step, model.state_dict()), Path(folder, "model.pt"))
            metrics = {"loss": loss.item(), "step": step}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def pbt_tuner(**run_config):
    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        hyperparam_mutations={"lr": tune.loguniform(1e-5, 1e-3)},
    )
    return tune.Tuner(
        fit_line,
        param_space={"lr": tune.grid_search([1e-6, 1e-5, 1e-3])},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", scheduler=scheduler, reuse_actors=True
        ),
        run_config=tune.RunConfig(checkpoint_config=tune.CheckpointConfig(2), **run_config),
    )


if __name__ == "__main__":
    from tune_durable import DurableSyncConfig

    work, storage_path, results_before_kill, number = sys.argv[1:]
    ray.init()
    unsaved = functools.partial(ppo_tuner, save_every=0)
    {"ppo": ppo_tuner, "ppo-unsaved": unsaved, "pbt": pbt_tuner}[work](
        name="exp",
        storage_path=storage_path,
        sync_config=DurableSyncConfig(auto_resume=True, preemption_grace=300),
        callbacks=[At(int(results_before_kill), lambda: os.kill(os.getpid(), int(number)))],
        verbose=0,
    ).fit()
