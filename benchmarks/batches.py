"""The hubert recipe at the paper's batch: the share of computed frames that is padding, and the host's memory.

The small model trains on updates of 2,800 s, in micro-batches of at most 87.5 s, with two loader workers. Memory is
the proportional set size of all its processes, and is given for the first and the second half of the run.
"""

import argparse
import threading

import psutil

import isobatch
from common import QUIET, begin
from isobatch.recipes.hubert import build

UPDATES = 30

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="A folder of audio. Default: the synthetic corpus.")
    data = {"root": parser.parse_args().root, "workers": 2}
    begin()
    module, data = build({"notional_batch": 2800, "max_updates": UPDATES, "data": data})
    trainer = isobatch.Trainer(max_micro_batch=87.5, max_steps=UPDATES, limit_val_batches=0, **QUIET)
    frames, peaks, done, predict = [0, 0], [0, 0], threading.Event(), module.predict

    def counting(batch, *rest):
        frames[0] += int(batch.frames.sum())
        frames[1] += batch.labels.numel()
        return predict(batch, *rest)

    def memory():
        own = psutil.Process()
        return sum(process.memory_full_info().pss for process in (own, *own.children()))

    def watch():
        while not done.wait(0.1) and trainer.global_step < UPDATES - 1:
            half = 2 * trainer.global_step // UPDATES
            peaks[half] = max(peaks[half], memory())

    before, module.predict = memory(), counting
    threading.Thread(target=watch).start()
    try:
        trainer.fit(module, data)
    finally:
        done.set()
    print(f"padding: {1 - frames[0] / frames[1]:.1%} of computed frames")
    batches = " and ".join(f"{(peak - before) / (2800 * 16000 * 4):.1f}" for peak in peaks)
    print(
        f"peak memory: {peaks[0] / 2**20:.0f} and {peaks[1] / 2**20:.0f} MiB; {batches} batches' worth above the start"
    )
