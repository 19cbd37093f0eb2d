"""A script with no W&B, which keeps its own checkpoint and can be told to misbehave."""

import json
import math
import os
import signal
import sys
import time
from pathlib import Path

import isosweep

config = json.loads(sys.argv[1])
fault, saved = config.get("fault"), Path(os.environ["SWEEP_CHECKPOINT_DIR"], "deep", "epoch")
saved.parent.mkdir(exist_ok=True)
Path(os.environ.get("TOY_DATA", ".")).stat()
if fault == "deaf":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("got SIGTERM")))

for epoch in range(int(saved.read_text()) if saved.exists() else 0, config.get("epochs", 6)):
    loss = math.nan if fault == "nan" else config.get("rate", 0) + abs(epoch - 3)
    try:
        isosweep.report({"Loss" if fault == "misspelt" else "loss": loss}, epoch=epoch)
    except SystemExit:
        if fault != "deaf":
            raise
        time.sleep(600)
    if fault != "hang" or epoch >= 3:  # A hung script's folder is not packed at its end, and only a first save at once.
        saved.write_text(str(epoch + 1))
    print("finished epoch", epoch)
    if epoch == 3 and fault == "raise":
        raise KeyError("a bug in the script")
    if epoch == 3 and fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    while epoch == 3 and (fault == "hang" or Path("hold").exists()):
        Path("held").touch()
        time.sleep(600 if fault == "hang" else 0.02)
