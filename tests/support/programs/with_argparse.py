"""A W&B user's script. Its loss is least at the fourth of six epochs."""

import argparse
import time
from pathlib import Path

import wandb

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
rate = parser.parse_args().rate

wandb.login()
wandb.init(project="ignored-in-a-sweep")
try:
    for epoch in range(6):
        wandb.log({"loss": rate + abs(epoch - 3), "epoch": epoch, "page": wandb.Html(f"<p>{rate}</p>")}, step=epoch)
        print("finished epoch", epoch)
        while epoch == 2 and Path(f"hold-{rate:g}").exists():
            Path(f"held-{rate:g}").touch()
            time.sleep(0.02)
    (model := Path(wandb.run.dir, "model.txt")).write_text("weights")
    wandb.save(model, base_path=wandb.run.dir, policy="end")
finally:
    wandb.summary["tidied"] = True
    print("tidied up")
