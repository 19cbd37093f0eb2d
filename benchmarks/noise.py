"""The share of an update's time that goes to measuring the gradient noise scale.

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
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == overhead.WARM_UP:
            self.began, self.measuring = time.perf_counter(), 0

    def timed(self, method):
        def call(*arguments):
            began = overhead.now()
            method(*arguments)
            self.measuring = getattr(self, "measuring", 0) + overhead.now() - began

        return call


if __name__ == "__main__":
    begin()
    clock = Clock()
    NoiseMeter.after_first, NoiseMeter.after_update = map(
        clock.timed, (NoiseMeter.after_first, NoiseMeter.after_update)
    )
    smallest = Line(0.01), DataLoader(TensorDataset(torch.randn(8 * 3000, 4)), 8)
    for name, (module, loader) in (("transformer", (overhead.Module(), overhead.loader())), ("5 weights", smallest)):
        isobatch.Trainer(accumulation_steps=2, max_epochs=1, callbacks=[clock], **QUIET).fit(module, loader)
        total = time.perf_counter() - clock.began
        update = 1000 * total / (len(loader) - overhead.WARM_UP)
        print(f"{name}: {clock.measuring / total:.2%} of updates of {update:.3g} ms")
