"""Defines scripts that ask about the ranks or collect outputs.

Each module notes in `seen` what its own code saw. The last batches have 5 rows in training and 1 in validation.
"""

from functools import partial

import lightning
import torch
import torchmetrics
from torch import distributed, nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import isobatch
from support.training import Classifier, table

TRAINING_ROWS = 31
VALIDATION_ROWS = 27


def world_size():
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank():
    return distributed.get_rank() if distributed.is_initialized() else 0


class Script(Classifier):
    def __init__(self):
        super().__init__()
        self.seen = []

    def train_dataloader(self):
        return DataLoader(table(TRAINING_ROWS), 13)

    def val_dataloader(self):
        return DataLoader(table(VALIDATION_ROWS, seed=1), 13)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.cross_entropy(self.net(batch[0]), batch[1]))


class Dividing(Script):
    def setup(self, stage):
        trainer = self.trainer
        devices = trainer.num_devices * trainer.num_nodes
        self.seen += [trainer.world_size, trainer.strategy.world_size, devices, len(trainer.device_ids), world_size()]

    def train_dataloader(self):
        return DataLoader(table(TRAINING_ROWS), 13 // self.trainer.world_size)

    def configure_optimizers(self):
        self.seen.append(self.trainer.estimated_stepping_batches)
        return torch.optim.SGD(self.parameters(), 0.1 * self.trainer.num_devices)


class Slicing(Script):
    def setup(self, stage):
        first = self.global_rank
        self.rows = range(TRAINING_ROWS)[first :: self.trainer.world_size]

    def train_dataloader(self):
        return DataLoader(Subset(table(TRAINING_ROWS), self.rows), 13)

    def val_dataloader(self):
        data = table(VALIDATION_ROWS, seed=1)
        sampler = DistributedSampler(data, self.trainer.world_size, self.trainer.global_rank, shuffle=False)
        return DataLoader(data, 13, sampler=sampler)


class Stream(IterableDataset):
    def __iter__(self):
        return (row for index, row in enumerate(table(TRAINING_ROWS)) if index % world_size() == rank())


class Streaming(Script):
    def train_dataloader(self):
        return DataLoader(Stream(), 13, num_workers=1)

    def val_dataloader(self):
        return DataLoader(Stream(), 13)


class Collecting(Script):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self.net(batch[0]))

    def on_validation_epoch_end(self):
        every = torch.cat(self.outputs)
        self.seen += [[len(each) for each in self.outputs], every, self.all_gather(every)]
        self.seen.append(self.trainer.strategy.reduce(every.sum(), reduce_op="sum"))
        self.log("total", every.sum(), sync_dist=True, reduce_fx="sum")
        self.outputs.clear()

        total, pieces, objects = every.sum(), [every], [len(every)]
        if distributed.is_initialized():
            pieces, objects = [torch.empty_like(every) for _ in range(world_size())], [None] * world_size()
            distributed.all_gather(pieces, every)
            distributed.all_gather_object(objects, len(every))
            distributed.all_reduce(total, async_op=True).wait()
            distributed.gather_object("item", [None] * world_size() if rank() == 0 else None)
        self.seen += [total, pieces[rank()], objects]


outputs_in_a_global = []


class CollectingInAGlobal(Script):
    def validation_step(self, batch, batch_idx):
        outputs_in_a_global.append(self.net(batch[0]))

    def on_validation_epoch_end(self):
        self.seen.append(self.all_gather(torch.cat(outputs_in_a_global)))
        outputs_in_a_global.clear()


class RowCounter(nn.Tanh):
    rows = 0

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


class Counting(Script):
    """Its steps leave the same state whether a batch is cut or not, so long as one process runs all the parts."""

    def __init__(self):
        super().__init__()
        self.net[1] = RowCounter()

    def on_train_epoch_start(self):
        self.labels, self.rows = [], 0

    def training_step(self, batch, batch_idx):
        self.labels += batch[1].tolist()
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.rows += len(batch[1])

    def on_train_epoch_end(self):
        self.seen += [self.labels, self.rows, self.net[1].rows]


class ReadingBatches(Script):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].sub_(batch[0].mean(0))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += [outputs["loss"], batch[1]]

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.log("index", float(batch_idx))


class OutputReader(lightning.Callback):
    def __init__(self):
        self.rows = torchmetrics.SumMetric()

    def on_validation_batch_end(self, trainer, pl_module, outputs, *rest):
        self.rows.update(len(outputs))
        pl_module.seen += [outputs, self.rows.compute()]


class ReturningOutputs(Script):
    def configure_callbacks(self):
        return OutputReader()

    def validation_step(self, batch, batch_idx):
        return self.net(batch[0])


class Measuring(Script):
    def __init__(self):
        super().__init__()
        self.in_step, self.in_hook, self.in_both = (torchmetrics.SumMetric() for _ in range(3))
        self.largest = torchmetrics.MaxMetric()
        kinds = (torchmetrics.AUROC, torchmetrics.Accuracy, torchmetrics.F1Score)
        self.scores = torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds])

    def training_step(self, batch, batch_idx):
        self.log("labels", self.in_step(batch[1]))
        self.in_both.update(batch[1])
        self.largest.update(batch[0])
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.scores.update(self.net(batch[0]).softmax(1), batch[1])
        self.log_dict(self.scores)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.in_hook.update(1.0)
        self.in_both.update(100.0)

    def on_train_epoch_end(self):
        self.seen += [metric.compute() for metric in (self.in_step, self.in_hook, self.in_both, self.largest)]


class KeepingRowsInMetrics(Script):
    def __init__(self):
        super().__init__()
        self.labels, self.correlation = torchmetrics.CatMetric(), torchmetrics.PearsonCorrCoef()

    def training_step(self, batch, batch_idx):
        self.labels.update(batch[1])
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.correlation.update(batch[0][:, 0], batch[0][:, 1])

    def on_train_epoch_end(self):
        self.seen += [self.labels.compute(), self.correlation.compute()]


class Manual(Script):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.labels = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        loss_fn = partial(super().training_step, batch_idx=batch_idx)
        if isinstance(self.trainer, isobatch.Trainer):
            self.trainer.accumulate(loss_fn, batch)
        else:
            self.manual_backward(loss_fn(batch))
        self.optimizers().step()
        self.labels.update(batch[1])
        self.seen += [batch[1], self.labels.compute()]


class ManualAndSimple(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(Script.training_step(self, batch, batch_idx))


class ManualAndUnedited(Manual):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        logits = self.all_gather(self.net(batch[0]), sync_grads=True).view(-1, 3)
        loss = functional.cross_entropy(logits, batch[1]) / self.trainer.world_size + logits.std()
        loss.backward()
        self.optimizers().step()
        self.labels.update(batch[1])
        self.log("rows", float(len(logits)), on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.seen += [logits.detach(), self.labels.compute()]


SCRIPTS = (
    Script,
    Dividing,
    Slicing,
    Streaming,
    Collecting,
    CollectingInAGlobal,
    Counting,
    ReadingBatches,
    ReturningOutputs,
    Measuring,
    KeepingRowsInMetrics,
    Manual,
    ManualAndUnedited,
)
CONTROLS = (Dividing, Counting, ReadingBatches, Measuring)
"""These also run without `hide_ranks`, on two ranks."""


class Coordinating(Collecting):
    """Leaves some work to the first rank, and was written for DDP alone."""

    def setup(self, stage):
        self.is_writer = self.global_rank == 0

    def on_validation_epoch_end(self):
        flag = torch.tensor(float(self.trainer.is_global_zero))
        distributed.all_reduce(flag)
        received = self.global_rank
        if self.trainer.world_size > 1:
            self.trainer.strategy.barrier()
            received = self.trainer.strategy.broadcast(self.global_rank, src=1)
        self.seen = {
            "ranks": [self.global_rank, distributed.get_rank(), self.trainer.local_rank],
            "is_writer": [self.is_writer, self.trainer.is_global_zero],
            "broadcast": received,
            "objects": self.trainer.all_gather_object(self.global_rank),
            "flag": flag.item(),
            "shape": self.all_gather(torch.cat(self.outputs)).flatten(0, 1).shape,
        }
        self.outputs.clear()
        self.log("val_loss", 1.0)


class SlicingByLocalRank(Script):
    def train_dataloader(self):
        return DataLoader(Subset(table(), range(TRAINING_ROWS)[self.local_rank :: self.trainer.world_size]), 13)


class GatheringByEnvironment(Script):
    def on_train_start(self):
        distributed.all_gather(
            [torch.zeros(1) for _ in range(self.trainer.strategy.cluster_environment.world_size())], torch.ones(1)
        )
