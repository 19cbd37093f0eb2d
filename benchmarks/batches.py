"""Measures the hubert recipe at the paper's batch: the share of computed frames that is padding, and host memory.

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
BATCH_SECONDS = 2800
BATCH_BYTES = BATCH_SECONDS * 16000 * 4  # The audio is float32 at 16 kHz.


class FrameCounter:
    """Wraps the module's `predict`, and counts the frames that it is given, without and with their padding."""

    def __init__(self, predict):
        self.predict = predict
        self.real_frames = 0
        self.padded_frames = 0

    def __call__(self, batch, *rest):
        self.real_frames += int(batch.frames.sum())
        self.padded_frames += batch.labels.numel()
        return self.predict(batch, *rest)


def memory_in_use():
    """Return the proportional set size of this process and its children, in bytes."""
    this_process = psutil.Process()
    return sum(process.memory_full_info().pss for process in (this_process, *this_process.children()))


def fit_and_watch_memory(trainer, module, data):
    """Train, and return the peak memory of the first and of the second half of the run."""
    peaks = [0, 0]
    done = threading.Event()

    def watch():
        while not done.wait(0.1) and trainer.global_step < UPDATES - 1:
            half = 2 * trainer.global_step // UPDATES
            peaks[half] = max(peaks[half], memory_in_use())

    threading.Thread(target=watch).start()
    try:
        trainer.fit(module, data)
    finally:
        done.set()
    return peaks


def main():
    """Run the benchmark, and print its figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="A folder of audio. Default: the synthetic corpus.")
    data_config = {"root": parser.parse_args().root, "workers": 2}
    begin()
    module, data = build({"notional_batch": BATCH_SECONDS, "max_updates": UPDATES, "data": data_config})
    trainer = isobatch.Trainer(max_micro_batch=87.5, max_steps=UPDATES, limit_val_batches=0, **QUIET)
    counter = FrameCounter(module.predict)
    module.predict = counter

    memory_at_start = memory_in_use()
    peaks = fit_and_watch_memory(trainer, module, data)

    print(f"padding: {1 - counter.real_frames / counter.padded_frames:.1%} of computed frames")
    mebibytes = " and ".join(f"{peak / 2**20:.0f}" for peak in peaks)
    batches = " and ".join(f"{(peak - memory_at_start) / BATCH_BYTES:.1f}" for peak in peaks)
    print(f"peak memory: {mebibytes} MiB; {batches} batches' worth above the start")


if __name__ == "__main__":
    main()
