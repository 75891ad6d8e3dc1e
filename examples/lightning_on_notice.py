"""Lightning saves every tenth epoch, and also when the machine is about to be taken away.

Run it, send it SIGTERM, and run it again: it goes on from the epoch that was under way.
It needs `pip install lightning`.
"""

import sys
import tempfile
from pathlib import Path

import lightning
import torch
from ray import tune

import tune_durable


class SaveOnNotice(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        epoch = trainer.current_epoch + 1
        metrics = {"epoch": epoch, "loss": trainer.callback_metrics["loss"].item()}
        if epoch % 10 and not tune_durable.checkpoint_requested():
            tune.report(metrics)
            return
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(Path(folder, "model.ckpt"))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


class Line(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(4, 1), lr

    def training_step(self, x):
        loss = (self.layer(x)[:, 0] - x.sum(dim=1)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def train(config):
    torch.manual_seed(0)
    model, batches = Line(config["lr"]), torch.utils.data.DataLoader(torch.randn(2000, 4), 8)
    trainer = lightning.Trainer(
        max_epochs=20,
        callbacks=[SaveOnNotice()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    checkpoint = tune.get_checkpoint()
    with tempfile.TemporaryDirectory() as folder:
        start = Path(checkpoint.to_directory(folder), "model.ckpt") if checkpoint else None
        trainer.fit(model, batches, ckpt_path=start)


if __name__ == "__main__":
    storage = sys.argv[1] if len(sys.argv) > 1 else str(Path("results").resolve())
    tune.Tuner(
        train,
        param_space={"lr": 1e-4},
        run_config=tune.RunConfig(
            name="lightning",
            storage_path=storage,
            sync_config=tune_durable.DurableSyncConfig(auto_resume=True),
        ),
    ).fit()
