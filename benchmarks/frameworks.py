"""Measures the time of Hugging Face's Trainer, plain loops and manual optimisation, as a ratio to the unpatched script.

Each side runs on one thread of the CPU in a process of its own, so that none of our patches reaches the peer. The two
take turns, update by update, and the times are their processes' CPU times. Ours includes every check and audit, and
under a memory limit the counting of memory, which the peer is spared. `control` is a plain loop against itself.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import isobatch
from common import QUIET, begin
from frameworks_models import BATCH, MODELS
from isobatch.adapters.huggingface.steps import adapt
from isobatch.memory import memory_of
from isobatch.options import SplitOptions
from overhead import steady_the_allocator

PARTS = 4
FORK = multiprocessing.get_context("fork")


def plain_loop(model, updates, end_update, fit=None):
    """Train in a loop. Like each script here, it calls `end_update` as it starts to train and after each update."""
    training = MODELS[model]()
    if fit is not None:
        isobatch.fit_to_memory(training, **fit)
    optimizers = training.make_optimizers()
    batches = [training.make_batch() for _ in range(updates)]
    end_update()
    for batch in batches:
        training.update(batch, optimizers)
        end_update()


def plain_loop_in_half(model):
    """Return the loop under a limit of half the peak of its tensors, which include the weights and Adam's moments."""
    memory = memory_of(torch.device("cpu"), limit=None)
    training = MODELS[model]()
    optimizers = training.make_optimizers()
    with memory.watch(training.parameters, measure=True):
        for _ in range(2):
            training.update(training.make_batch(), optimizers)
    return partial(plain_loop, model, fit={"memory_limit": memory.peak() // 2})


class ManualModule(lightning.LightningModule):
    def __init__(self, end_update):
        super().__init__()
        self.automatic_optimization = False
        self.gan = MODELS["wgan"]()
        self.end_update = end_update

    def training_step(self, batch):
        self.gan.update(batch, self.optimizers(), self.manual_backward)

    def configure_optimizers(self):
        return self.gan.make_optimizers()

    def on_train_start(self):
        self.end_update()

    def on_train_batch_end(self, *arguments):
        self.end_update()


def manual_optimisation(updates, end_update, trainer_class=lightning.Trainer):
    module = ManualModule(end_update)
    loader = DataLoader([module.gan.make_batch() for _ in range(updates)], batch_size=None)
    trainer_class(max_epochs=1, **{**QUIET, "accelerator": "cpu"}).fit(module, loader)


class EndingUpdates(transformers.TrainerCallback):
    def __init__(self, end_update):
        self.end_update = end_update

    def on_train_begin(self, *arguments, **keywords):
        self.end_update()

    on_step_end = on_train_begin


def hugging_face(updates, end_update, accumulation_steps=1, options=None):
    """Train a GPT-2 of four layers, whose own accumulation is exact."""
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=1000, n_positions=64, n_embd=128, n_layer=4, n_head=4, **no_dropout)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (updates * BATCH, 64))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH // accumulation_steps,
            gradient_accumulation_steps=accumulation_steps,
            num_train_epochs=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[EndingUpdates(end_update)]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if options is not None:
            adapt(trainer, options)
        trainer.train()


class Case(NamedTuple):
    peer: Callable
    make_ours: Callable
    """Returns our script. It runs in our process, before the clock starts."""
    target: float


def with_options(script, **options):
    return lambda: partial(script, **options)


def list_cases():
    transformer = partial(plain_loop, "transformer")
    accumulating = partial(hugging_face, accumulation_steps=PARTS)
    in_parts = {"max_micro_batch": BATCH // PARTS}
    cases = {
        "control": Case(transformer, with_options(transformer), 1),
        "fits-huggingface": Case(hugging_face, with_options(hugging_face, options=SplitOptions()), 1.05),
        "fits-plain": Case(transformer, with_options(transformer, fit={}), 1.05),
        "fits-manual": Case(
            manual_optimisation, with_options(manual_optimisation, trainer_class=isobatch.Trainer), 1.05
        ),
        "cut-huggingface": Case(accumulating, with_options(accumulating, options=SplitOptions(**in_parts)), 1.15),
    }
    for model in MODELS:
        loop = partial(plain_loop, model)
        cases[f"cut-{model}"] = Case(loop, with_options(loop, fit=in_parts), 1.5)
        cases[f"half-{model}"] = Case(loop, partial(plain_loop_in_half, model), 1.5)
    return cases


def run_side(make_script, updates, connection):
    """Run a script, which after each update sends its time and waits for its next turn."""
    script = make_script()
    script(1, lambda: None)  # Torch imports some modules at first use, which is no cost of a run's length.
    started_at = time.process_time()

    def end_update():
        nonlocal started_at
        connection.send(time.process_time() - started_at)
        connection.recv()
        started_at = time.process_time()

    script(updates, end_update)


class Side:
    """Runs a script in a new process, which makes one update at each call."""

    def __init__(self, make_script, updates):
        self.connection, other_end = FORK.Pipe()
        self.process = FORK.Process(target=run_side, args=(make_script, updates, other_end), daemon=True)
        self.process.start()
        other_end.close()
        self.connection.recv()

    def __call__(self):
        self.connection.send(None)
        return self.connection.recv()

    def finish(self):
        self.connection.send(None)
        self.process.join()


def measure(name, case, updates):
    """Print the ratio of our time to the peer's, for the median update, the whole run and the first update."""
    ours, peer = Side(case.make_ours, updates), Side(lambda: case.peer, updates)
    pairs = [(ours(), peer()) for _ in range(updates)]
    ours.finish()
    peer.finish()
    our_seconds, peer_seconds = map(sum, zip(*pairs, strict=True))
    ratios = [our_time / peer_time for our_time, peer_time in pairs]
    print(
        f"{name}: the median update {statistics.median(ratios):.3f}, all {updates} updates "
        f"{our_seconds / peer_seconds:.3f}, the first {ratios[0]:.1f}; the target is {case.target}, and the peer's "
        f"update takes {1000 * peer_seconds / updates:.0f} ms",
        flush=True,
    )


def main():
    cases = list_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    steady_the_allocator()
    begin()
    for name in options.cases:
        measure(name, cases[name], options.updates)


if __name__ == "__main__":
    main()
