"""Gives the GPU's figures, in bf16, for keyed dropout, for offloading and for HuBERT Base.

On a real GPU they are measured, and so are the trainer's cost and `sweep doctor --gpu-check`. On the simulated one,
times are estimated by `roofline.py`, and memory is what its allocator counts. `make bench-gpu` chooses.
"""

import gc
import os
import statistics
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn

import hubert
from common import begin
from isobatch.memory import CudaMemory
from isobatch.offload.offloader import Offloader
from isobatch.randomness.draws import Draws
from isobatch.recipes.hubert import build
from roofline import Roofline

IS_SIMULATED = "SIMULATED_GPUS" in os.environ
WARM_UP = 3
REPEATS = 15
HOST_BYTES_A_SECOND = {"A100": 25e9, "H100": 50e9}
"""What each card reaches over PCIe, in one direction."""


class CountedDraws(Draws):
    """Shows a `Roofline` the operators that make a keyed draw, which run below it."""

    def __init__(self, roofline):
        super().__init__(lambda: "", Counter())
        self.roofline = roofline

    def run_operator(self, operator, args, kwargs):
        with self.roofline or nullcontext():
            return super().run_operator(operator, args, kwargs)


def cost(work, is_keyed=False):
    """Return the seconds that `work` takes by the card's name, and the most bytes that are allocated meanwhile."""
    times = []
    for _ in range(2 if IS_SIMULATED else WARM_UP + REPEATS):
        roofline = Roofline(skips_draws=is_keyed) if IS_SIMULATED else None
        torch.cuda.reset_peak_memory_stats()
        started_at = hubert.now()
        with roofline or nullcontext(), CountedDraws(roofline).active() if is_keyed else nullcontext():
            work()
        times.append(hubert.now() - started_at)
    if IS_SIMULATED:
        seconds = {f"estimated for an {card}": value for card, value in roofline.seconds.items()}
    else:
        seconds = {"measured": statistics.median(times[WARM_UP:])}
    return seconds, torch.cuda.max_memory_allocated()


def in_bf16(function, *arguments):
    with torch.autocast("cuda", torch.bfloat16):
        return function(*arguments)


def twelve_layers(rows, length):
    """Return twelve layers of BERT-base's size, and a function that runs them forward and backward."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    layer.dropout = nn.Identity()  # BERT has none inside its feed-forward layers.
    model = nn.TransformerEncoder(layer, 12).cuda()
    x = torch.randn(rows, length, 768, device="cuda")

    def work():
        in_bf16(model, x).sum().backward()

    return model, work


def compare_dropout(rows, length):
    _, work = twelve_layers(rows, length)
    native, _ = cost(work)
    keyed, _ = cost(work, is_keyed=True)
    for how in native:
        ratio = keyed[how] / native[how]
        print(f"keyed dropout, {rows} x {length}, {how}: {ratio:.2f} times torch's {1000 * native[how]:.1f} ms")


def compare_offload(rows, length, share):
    """Offload twelve layers' activations down to a share of their memory."""
    model, work = twelve_layers(rows, length)
    whole, whole_bytes = cost(work)
    fixed_bytes = torch.cuda.memory_allocated()
    memory = CudaMemory(torch.device("cuda", 0), limit=int(fixed_bytes + share * (whole_bytes - fixed_bytes)))
    moved_bytes = []

    def offloaded_work():
        offloader = Offloader(memory, torch.device("cuda", 0), model.parameters(), working_room=3)
        with memory.watch(list, measure=False), offloader.active():
            work()
        moved_bytes.append(offloader.stored_bytes)

    offloaded, _ = cost(offloaded_work)
    memory.close()
    for how, seconds in whole.items():
        if IS_SIMULATED:  # Copies overlap the forward third of the time on the way out, and the rest on the way back.
            copy_seconds = moved_bytes[-1] / HOST_BYTES_A_SECOND[how.rpartition(" ")[2]]
            offloaded[how] = max(seconds / 3, copy_seconds) + max(2 * seconds / 3, copy_seconds)
        cost_text = f"{offloaded[how] / seconds:.2f} times {1000 * seconds:.1f} ms"
        print(f"offload to {share} of the activations, {how}: {cost_text}, moving {moved_bytes[-1] / 2**20:.0f} MiB")


def compare_hubert(clusters):
    """Make whole updates on 86 s of audio, which is about what each GPU had in the paper."""
    config = {"notional_batch": 10, "max_updates": 1000, "model": {"size": "base", "layer_drop": 0}}
    module, data = build(config | {"data": {"clusters": clusters}})
    batch = hubert.one_batch(data, module.config.model.embedding_width)

    optimizer = module.cuda().configure_optimizers()["optimizer"]
    ours, our_bytes = cost(partial(hubert.update, module, optimizer, partial(in_bf16, module.training_step, batch, 0)))
    stock = hubert.stock_model(module.config.model, clusters)
    del module, optimizer
    gc.collect()
    optimizer = torch.optim.AdamW(stock.cuda().parameters(), 5e-4)
    theirs, their_bytes = cost(
        partial(hubert.update, stock, optimizer, partial(in_bf16, hubert.stock_loss, stock, batch))
    )

    audio_seconds = hubert.ROWS * hubert.FRAMES / 50
    for how in ours:
        speeds = f"{audio_seconds / ours[how]:.0f} audio-s/s against {audio_seconds / theirs[how]:.0f}"
        print(f"HuBERT Base, {clusters} clusters, {how}: {speeds}; {theirs[how] / ours[how]:.2f} times as fast")
    sizes = f"{our_bytes / 2**20:.0f} MiB against {their_bytes / 2**20:.0f}"
    print(f"HuBERT Base, {clusters} clusters, peak memory: {sizes}; {our_bytes / their_bytes:.2f} of it")


def main():
    begin()
    torch.manual_seed(0)
    for length in (512, 128):
        compare_dropout(32, length)
    for share in (0.75, 0.5, 0.25):
        gc.collect()
        compare_offload(16, 512, share)
    for clusters in (100, 500):
        gc.collect()
        compare_hubert(clusters)
    if not IS_SIMULATED:
        gc.collect()
        torch.cuda.empty_cache()
        sys.stdout.flush()
        subprocess.run([sys.executable, Path(__file__).with_name("overhead.py"), "--updates=100"], check=True)
        subprocess.run([sys.executable, "-m", "isosweep", "doctor", "--gpu-check"], check=True)


if __name__ == "__main__":
    main()
