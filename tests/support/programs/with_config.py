"""A W&B user's script that reads no arguments."""

import wandb


def train(rate, epochs):
    for epoch in range(epochs):
        wandb.log({"loss": rate + abs(epoch - 3), "epoch": epoch})
        print("finished epoch", epoch)


with wandb.init(config={"rate": 99, "epochs": 6}):
    wandb.define_metric("loss", summary="min", step_metric="epoch")
    train(**wandb.config)
