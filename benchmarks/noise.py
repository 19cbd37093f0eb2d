"""Measures the share of an update's time that goes to estimating the gradient noise scale.

It is too small to show between two runs, so the meter's calls are timed inside one. On a GPU each is waited for.
"""

import time

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import isobatch
import overhead
from common import QUIET, begin
from isobatch.engine.noise_scale import NoiseMeter
from one_step import Line


class Clock(lightning.Callback):
    """Adds up the time spent in the methods that it wraps, from the end of the warm-up on."""

    def __init__(self):
        self.started_at = 0
        self.seconds_measuring = 0

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == overhead.WARM_UP:
            self.started_at = time.perf_counter()
            self.seconds_measuring = 0

    def timed(self, method):
        """Return a function that calls `method` and adds its time to `seconds_measuring`."""

        def call(*arguments):
            started_at = overhead.now()
            method(*arguments)
            self.seconds_measuring += overhead.now() - started_at

        return call


def main():
    """Run the benchmark on a transformer and on the smallest of models, and print its figures."""
    begin()
    clock = Clock()
    NoiseMeter.record_first_micro_batch = clock.timed(NoiseMeter.record_first_micro_batch)
    NoiseMeter.record_update = clock.timed(NoiseMeter.record_update)
    cases = {
        "transformer": (overhead.Transformer(dropout=0), overhead.make_loader(updates=300)),
        "5 weights": (Line(0.01), DataLoader(TensorDataset(torch.randn(8 * 3000, 4)), 8)),
    }
    for name, (module, loader) in cases.items():
        isobatch.Trainer(accumulation_steps=2, max_epochs=1, callbacks=[clock], **QUIET).fit(module, loader)
        seconds = time.perf_counter() - clock.started_at
        update_ms = 1000 * seconds / (len(loader) - overhead.WARM_UP)
        print(f"{name}: {clock.seconds_measuring / seconds:.2%} of updates of {update_ms:.3g} ms")


if __name__ == "__main__":
    main()
