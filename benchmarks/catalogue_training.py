"""Trains one of the catalogue's models with a given trainer, and measures what that changed."""

import copy
import pickle
import random
from dataclasses import dataclass
from functools import partial

import lightning
import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

import catalogue_timm
import catalogue_transformers
from catalogue_batches import ROWS
from common import QUIET

UPDATES = 2
MAX_RATE = 0.02
MAX_UPDATE_NORM = 0.05
"""The rate is lowered until an update is about this long at most, since gradients' norms differ a thousandfold."""


@dataclass
class Result:
    weight_change: torch.Tensor
    buffer_change: torch.Tensor
    validation_loss: torch.Tensor
    mode: str | None

    def has_trained(self):
        return all(0 < figure.norm() < torch.inf for figure in (self.weight_change, self.validation_loss))

    def distance_to(self, reference):
        """Return the largest of the three relative errors. It is infinite if a size differs or a value is NaN."""
        errors = []
        for name in ("weight_change", "buffer_change", "validation_loss"):
            own, expected = getattr(self, name), getattr(reference, name)
            if own.shape != expected.shape:
                return torch.inf
            errors.append(0.0 if own.equal(expected) else float((own - expected).norm() / expected.norm()))
        return torch.tensor(errors).nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


class Learner(lightning.LightningModule):
    """The module that a user would write around a library's model. It knows nothing of isobatch."""

    def __init__(self, model, compute_loss, rate):
        super().__init__()
        self.model = model
        self.compute_loss = compute_loss
        self.rate = rate

    def training_step(self, batch):
        return self.compute_loss(self.model, batch)

    def validation_step(self, batch):
        self.log("val_loss", self.compute_loss(self.model, batch), batch_size=ROWS)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)


class PeakCounter(TorchDispatchMode):
    """Finds the most bytes that tensors made inside the block take at once, without isobatch's help."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self.made = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        read = list_storages((args, kwargs))
        new = {storage: size for storage, size in list_storages(result).items() if storage not in read}
        if new:
            self.made = {storage: size for storage, size in self.made.items() if not storage.expired()} | new
            self.peak = max(self.peak, sum(self.made.values()))
        return result


class Experiment:
    """A model and its batches, with what plain PyTorch shows about them. Each fit starts from a copy."""

    def __init__(self, entry):
        builder = catalogue_timm if entry.task == "timm" else catalogue_transformers
        lightning.seed_everything(0, verbose=False)
        self.model = builder.build(entry).train()
        self.compute_loss = builder.compute_loss
        self.batches = [builder.draw_batch(entry, self.model) for _ in range(UPDATES + 1)]
        self._measure_steps(copy.deepcopy(self.model))

    def _measure_steps(self, model):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        gradients = [weight.grad for weight in trained]
        *training_batches, validation_batch = copy.deepcopy(self.batches)
        generators, counter, norms = read_generators(), PeakCounter(), []
        for batch in training_batches:
            model.zero_grad(set_to_none=False)
            with counter:
                self.compute_loss(model, batch).backward()
            norms.append(flatten(gradients).norm().item())
        with torch.no_grad():
            self.compute_loss(model.eval(), validation_batch)
        self.is_random = read_generators() != generators
        self.rate = min(MAX_RATE, MAX_UPDATE_NORM / max(norms))
        self.step_bytes = counter.peak
        self.fixed_bytes = sum(list_storages([*model.parameters(), *model.buffers(), gradients, batch]).values())

    def fit(self, trainer_class, dtype=torch.float32, **arguments):
        """Train on all batches but the last, validate on that one, and return the `Result`."""
        model = copy.deepcopy(self.model).to(dtype)
        if dtype == torch.float64 and hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")  # The default, a grouped matmul, has no float64 kernel.
        batches = tree_map_only(torch.Tensor, partial(copy_as, dtype), self.batches)
        weights, buffers = flatten(model.parameters()), copy.deepcopy(dict(model.named_buffers()))
        lightning.seed_everything(1, verbose=False)
        precision = "64-true" if dtype == torch.float64 else "32-true"
        options = QUIET | {"accelerator": "cpu", "precision": precision, "max_epochs": 1, "num_sanity_val_steps": 0}
        trainer = trainer_class(**options, **arguments)
        loaders = [DataLoader(part, batch_size=None) for part in (batches[:UPDATES], batches[UPDATES:])]
        trainer.fit(Learner(model, self.compute_loss, self.rate), *loaders)
        plan = getattr(trainer, "batch_plan", None)
        return Result(
            weight_change=flatten(model.parameters()) - weights,
            buffer_change=flatten(subtract(buffer, buffers.get(name)) for name, buffer in model.named_buffers()),
            validation_loss=trainer.callback_metrics["val_loss"].double(),
            mode=plan.mode if plan else None,
        )


def copy_as(dtype, tensor):
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def subtract(after, before):
    """Return a buffer's change. All of one that the model has made or resized counts as change."""
    is_new = before is None or before.shape != after.shape
    return after if is_new else after.double() - before.double()


def flatten(tensors):
    return torch.cat([torch.zeros(0, dtype=torch.float64), *(tensor.detach().double().ravel() for tensor in tensors)])


def list_storages(tree):
    """Return the size in bytes of each storage that the tensors in a nested structure use."""
    dense = [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage().nbytes() for tensor in dense}


def read_generators():
    """Return the states of torch's, NumPy's and Python's generators, in a form that can be compared."""
    return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()
