"""A script that asks about its ranks, run by `sweep train` on spawned ranks."""

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import lightning as L
import torch


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.rows = torch.nn.Linear(1, 1), []

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(21, 1), 10 // torch.distributed.get_world_size())

    def training_step(self, batch, batch_idx):
        self.rows.append(len(batch))
        return self.net(batch).mean()

    def on_train_epoch_end(self):
        self.log("loss", float(sum(rows**2 for rows in self.rows)), sync_dist=True, reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=1, logger=False)
    assert trainer.world_size == trainer.num_devices == 1
    trainer.fit(Model())
"""


def test_spawned_ranks_give_the_value_of_one_device(shell):
    shell.script("train.py", SCRIPT)
    keys = {"command": ["python", "train.py"], "metric": {"name": "loss"}, "training": {"replace_trainer": True}}
    assert shell.json("train", shell.program_sweep("train", None, {"x": [1]}, **keys))["value"] == 10**2 + 10**2 + 1**2
