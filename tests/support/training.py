"""Defines small modules, and plain Lightning as the reference for what they should learn."""

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import isobatch

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_epochs": 2,
}
CUDA = {"accelerator": "cuda", "devices": 1}


def plain(**arguments):
    """Return a quiet `lightning.Trainer`."""
    return lightning.Trainer(**QUIET | arguments)


def ours(**arguments):
    """Return a quiet `isobatch.Trainer`."""
    return isobatch.Trainer(**QUIET | arguments)


def fitted(trainer, make_module, *loaders, seed=0):
    """Make a module under the seed, train it, and return it."""
    torch.manual_seed(seed)
    module = make_module()
    trainer.fit(module, *loaders)
    return module


def gap(left, right):
    """Return the largest difference between two modules' or state dicts' weights and buffers."""
    left, right = (item if isinstance(item, dict) else item.state_dict() for item in (left, right))
    assert left.keys() == right.keys()
    return max(float((left[name].double() - right[name].double()).abs().nan_to_num(1e9).max()) for name in left)


def table(rows=97, seed=0):
    """Return a data set with six features and three classes."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 6, generator=generator)
    return TensorDataset(x, (x[:, :3] + torch.randn(rows, 3, generator=generator)).argmax(1))


class Classifier(lightning.LightningModule):
    """Classifies the rows of `table`, and knows nothing of isobatch."""

    def __init__(self, width=32, middle=nn.Tanh):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, width), middle(), nn.Linear(width, 3))

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 0.9**update)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def sentences(batch_size, rows=61, seed=0, sigma=0.6, typical=8):
    """Return a loader of token sequences with log-normal lengths, padded with 0."""
    generator = torch.Generator().manual_seed(seed)
    lengths = (typical * (sigma * torch.randn(rows, generator=generator)).exp()).long() + 2
    data = [torch.randint(1, 11, (int(length),), generator=generator) for length in lengths]
    return DataLoader(data, batch_size, collate_fn=padded)


def padded(rows):
    return pad_sequence(rows, batch_first=True)


class Tagger(Classifier):
    """Its loss is a mean over tokens, and it does not say so."""

    def __init__(self, width=16):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(11, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 11))

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.net(batch[:, :-1]).transpose(1, 2), batch[:, 1:], ignore_index=0)


class CountingTagger(Tagger):
    """Says how many tokens its loss is a mean over."""

    def count_targets(self, batch):
        return (batch[:, 1:] != 0).sum()


class TrimmingTagger(CountingTagger):
    """Measures a batch in tokens, and trims each micro-batch's padding."""

    def example_sizes(self, batch):
        return (batch != 0).sum(1)

    def split_batch(self, batch, rows):
        return batch[rows, : int(self.example_sizes(batch[rows]).max())]


class FailInBackward(torch.autograd.Function):
    """Passes its input on, and runs out of memory in backward."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("out of memory, in backward")


class Saving(lightning.Callback):
    """Has an `ExactResume` save before the second batch of the second epoch."""

    def __init__(self, resume, file):
        self.resume, self.file = resume, file

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 1):
            self.resume.save(trainer, self.file)
