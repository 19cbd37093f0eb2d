"""Runs one rank of the two-rank tests. All cases share a process group, since starting one is the slow part."""

import gc
import os
import random
import sys
from functools import partial
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from support import unchanged
from support.modules import Gan, Logging, Poisoned
from support.ranks import avoid_preemption
from support.training import Classifier, CountingTagger, FailInBackward, Tagger, fitted, ours, plain, sentences, table


def loaders(seed):
    """Return a training and a validation loader. A last batch of a single row leaves one rank with nothing."""
    size, rows = [(31, 94), (40, 97), (53, 107), (23, 60)][seed]
    return DataLoader(table(rows, seed), size, shuffle=True, num_workers=seed // 3), DataLoader(table(41, 9), 20)


def with_dropout():
    return isobatch.keyed_dropout(Classifier(middle=nn.Dropout))


def few_labels():
    data = table(40)
    data.tensors[1][7:] = -100
    return DataLoader(data, 40)


class PartlyLabelled(Classifier):
    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(3, 3), nn.Linear(3, 3)

    def count_targets(self, batch):
        return {"supervised": (batch[1] >= 0).sum(), "size": len(batch[1])}

    def training_step(self, batch, batch_idx):
        z = self.net(batch[0])
        terms = {"supervised": functional.cross_entropy(self.head(z), batch[1]), "size": 0.1 * z.square().mean()}
        self.log_dict(terms)
        return {"loss": sum(terms.values()), **terms}


class ShortOfMemory(Classifier):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and self.global_step >= 3 and len(batch[0]) > 4:
            return self.net[2](FailInBackward.apply(self.net[0](batch[0]))).sum()
        return super().training_step(batch, batch_idx)


class MixingWithLittleMemory(Classifier):
    def __init__(self):
        super().__init__(width=256)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.net(batch[0]).std(0).mean()


class Mixing:
    """Samples three rows from the table's start and ten from the rest. It has no batch_size."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 3

    def __iter__(self):
        rng = random.Random(self.epoch)
        return iter([rng.sample(range(20), 3) + rng.sample(range(20, 97), 10) for _ in range(3)])


class Decoding:
    def __init__(self):
        self.data, self.decoded = table(), []

    def __getitem__(self, index):
        self.decoded.append(index)
        return self.data[index]


class Naming(Classifier):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs += zip(*batch, strict=True)

    def on_validation_epoch_end(self):
        self.gathered = self.trainer.gather_outputs(self.outputs)


class Gathering(Classifier):
    """Is a contrastive model that was written for DDP, and so gathers the other ranks' rows itself."""

    def __init__(self, gather):
        super().__init__()
        self.gather = gather
        self.collected = []

    def setup(self, stage):
        self.rank, self.world_size = self.global_rank, self.trainer.world_size

    def training_step(self, batch, batch_idx):
        own = self.net(batch[0])
        every = self.gather(self, own) if distributed.is_initialized() else own
        assert len(every) == self.trainer.world_size * len(own)
        return functional.cross_entropy(own @ every.T, torch.arange(len(own)) + self.global_rank * len(own))

    def validation_step(self, batch, batch_idx):
        self.collected.append(self.net(batch[0]))

    def on_validation_epoch_end(self):
        every = self.all_gather(torch.cat(self.collected)).reshape(-1, 3)
        self.collected.clear()
        self.log_dict({"rows": float(len(every)), "nearest": torch.cdist(every, every).fill_diagonal_(9).min()})


def gather_as_open_clip_does(module, own):
    pieces = [torch.empty_like(own) for _ in range(module.world_size)]
    distributed.all_gather(pieces, own.detach(), group=distributed.group.WORLD)
    assert distributed.get_world_size() == len(pieces)
    pieces[module.rank] = own
    return torch.cat(pieces)


GATHERS = {
    "self.all_gather": lambda module, own: module.all_gather(own, sync_grads=True).flatten(0, 1),
    "torch.distributed": gather_as_open_clip_does,
}


class Averaging(Classifier):
    """Averages its loss over the ranks, which mixes no rows."""

    def training_step(self, batch, batch_idx):
        assert self.trainer.all_gather_object("item") == ["item"]
        return self.all_gather(super().training_step(batch, batch_idx), sync_grads=True).mean()


def run(module, *data, make=ours, seed=0, **arguments):
    trainer = make(devices=2, **arguments)
    trained = fitted(trainer, module, *data, seed=seed + trainer.global_rank)  # rank 0's seed must decide everything
    return {
        "weights": trained.state_dict(),
        "plan": getattr(trainer, "batch_plan", None),
        "metrics": dict(trainer.callback_metrics),
        "history": getattr(trained, "history", None),
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
    }


def error_of(*arguments, **options):
    try:
        run(*arguments, **options)
    except (isobatch.DoesNotFitError, isobatch.UsageError) as error:
        return str(error)
    return "no error"


def cases(rank):
    """Run each case on this rank, and yield its name and result."""
    loader = DataLoader(table(), 40)
    decoding = Decoding()
    naming = Naming()
    for seed in range(4):
        limit = {"memory_limit": [10**6, 9_000][rank]} if seed % 2 else {"max_micro_batch": [100, 4][rank]}
        yield f"unequal-{seed}", run(Logging, *loaders(seed), seed=seed, gradient_clip_val=0.3, **limit)
    for name, kind in unchanged.KINDS.items():
        weights, logs, trainer = unchanged.train(name, ours, devices=2, max_micro_batch=5 + rank, **kind.options)
        yield name, {"weights": weights, "metrics": logs, "plan": trainer.batch_plan}
    del os.environ["PL_GLOBAL_SEED"]  # Lightning would seed the later cases with it.
    yield (
        "layers-short-of-memory",
        run(MixingWithLittleMemory, DataLoader(table(400), 200), memory_limit=[10**7, 10**5][rank]),
    )
    yield "lightning", run(Classifier, loader, make=plain)
    yield "nan", run(Poisoned, loader, max_micro_batch=7)
    yield "backward", run(ShortOfMemory, loader, max_micro_batch=16)
    yield "no-targets", run(PartlyLabelled, few_labels(), max_micro_batch=5)
    yield "tokens", run(CountingTagger, sentences(23), max_micro_batch=5)
    yield "accumulated-tokens", run(Tagger, sentences(7), max_micro_batch=5 + rank, accumulate_grad_batches=4)
    yield "accumulated-rows", run(Classifier, DataLoader(table(), 10, shuffle=True), accumulate_grad_batches=4)
    yield "dropout", run(with_dropout, DataLoader(table(), 40, shuffle=True), max_micro_batch=7 + rank)
    yield "gan", run(Gan, loader, max_micro_batch=7)
    yield "list", run(Classifier, DataLoader(list(loader), None))
    yield "sampler", run(Classifier, DataLoader(decoding, batch_sampler=Mixing())) | {"decoded": decoding.decoded}
    ours(devices=2, max_micro_batch=2).validate(naming, DataLoader([(f"{n:02}.wav", n) for n in range(21)], 10))
    yield "gather", naming.gathered
    resume = isobatch.ExactResume()
    trainer = ours(devices=2, max_steps=1, max_micro_batch=7, callbacks=[resume])
    fitted(trainer, Classifier, loader, seed=7 + rank)
    yield "default-seed", resume.seed
    yield "objects", trainer.all_gather_object(f"rank {rank}")
    yield "too-small", error_of(Classifier, loader, memory_limit=[10**6, 100][rank])
    yield "averaging", run(Averaging, loader, max_micro_batch=7 + 13 * rank)
    for name, gather in GATHERS.items():
        yield name, run(partial(Gathering, gather), loader, loader)
    yield "offload", run(MixingWithLittleMemory, DataLoader(table(400), 200), split="offload", memory_limit=10**6)
    yield "disagree", error_of(Classifier, DataLoader(list(DataLoader(table(seed=rank), 40)), None))


if __name__ == "__main__":
    avoid_preemption()
    gc.freeze()  # The trainer collects garbage whenever memory runs out, and would scan all that was imported.
    own_rank = int(os.environ["LOCAL_RANK"])
    torch.save(dict(cases(own_rank)), Path(sys.argv[1]) / f"{own_rank}.pt")
