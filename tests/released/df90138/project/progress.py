"""A callback that prints each update, and lets the script that stores the files slow a trial down or hold it."""

import os
import time
from pathlib import Path

import lightning


class Progress(lightning.Callback):
    def on_train_batch_end(self, trainer, *rest):
        print("made update", trainer.global_step, flush=True)
        time.sleep(float(os.environ.get("SECONDS_PER_UPDATE", 0)))
        if trainer.global_step == int(os.environ.get("HOLD_AT_UPDATE", 0)):
            Path("held").touch()
            while Path("held").exists():
                time.sleep(0.02)
            time.sleep(2)  # The order to stop needs time to arrive.
