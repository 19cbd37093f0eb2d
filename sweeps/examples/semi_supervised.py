"""A semi-supervised audio classifier, trained on batches of labelled and unlabelled clips in a fixed proportion.

The loss has two terms, each a mean over its own clips. A micro-batch may hold no clip for one of them.
"""

import zlib
from pathlib import Path

import lightning
import numpy as np
import soundfile
import torch
from scipy.signal import resample_poly
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch

RATE = 8000
CLASSES = 10
UNLABELLED = -100


def recordings(root):
    """(file name, one second of audio, class) from files named CLASS_anything.wav; with no folder, noisy tones."""
    if root is None:
        rng, time = np.random.default_rng(0), np.arange(RATE) / RATE
        for number in range(300):
            tone = np.sin(2 * np.pi * (300 + 150 * (number % CLASSES) + rng.normal(0, 30)) * time)
            yield f"tone-{number}", torch.tensor(tone + rng.normal(0, 1, RATE)).float(), number % CLASSES
        return
    paths = sorted(Path(root).glob("[0-9]_*.wav"))
    if not paths:
        raise isobatch.UsageError(f"data.root is {root}, which holds no files named like 7_anything.wav.")
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        audio = torch.from_numpy(resample_poly(samples.mean(1), RATE, rate))
        yield path.name, functional.pad(audio, (0, RATE - len(audio))), int(path.name[0])


def spectrogram(audio):
    """The power in 32 bands of equal width, as bands x frames."""
    power = torch.stft(audio, 256, 128, window=torch.hann_window(256), return_complex=True).abs().square()
    return power[1:].unflatten(0, (32, 4)).sum(1)


class FixedProportions:
    """Each batch is `labelled` indices from the first data set, then `unlabelled` from the second."""

    def __init__(self, sizes, labelled, unlabelled, seed):
        self.sizes, self.counts, self.seed, self.epoch = sizes, (labelled, unlabelled), seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return max(1, self.sizes[1] // self.counts[1])

    def __iter__(self):
        rng = np.random.default_rng([self.seed, self.epoch])
        first, second = (
            np.resize(rng.permutation(size), (len(self), count))
            for size, count in zip(self.sizes, self.counts, strict=True)
        )
        return iter(np.concatenate([first, self.sizes[0] + second], axis=1).tolist())


class Classifier(lightning.LightningModule):
    def __init__(self, lr, consistency):
        super().__init__()
        self.lr, self.consistency, self.predictions = lr, consistency, []
        self.network = nn.Sequential(
            nn.GroupNorm(1, 32),
            nn.Dropout(0.1),
            nn.Conv1d(32, 64, 5, stride=2),
            nn.GELU(),
            nn.Conv1d(64, 64, 5, stride=2),
            nn.GELU(),
            nn.AdaptiveMaxPool1d(1),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(64, CLASSES),
        )

    def training_step(self, batch, batch_idx):
        features, labels, _ = batch
        logits, second_view = self.network(features), self.network(features)  # two dropout masks
        unlabelled = labels == UNLABELLED
        supervised = functional.cross_entropy(logits, labels)
        gap = functional.mse_loss(logits[unlabelled].softmax(-1), second_view[unlabelled].softmax(-1))
        self.log_dict({"supervised": supervised, "consistency": self.consistency * gap})
        return supervised + self.consistency * gap

    def validation_step(self, batch, batch_idx):
        features, labels, names = batch
        self.predictions += zip(names, torch.stack([self.network(features).argmax(-1), labels], 1), strict=True)

    def on_validation_epoch_end(self):
        """Macro F1 needs the whole set, so gather every rank's predictions, one per file."""
        predicted, true = torch.stack(list(self.trainer.gather_outputs(self.predictions).values())).T
        self.predictions.clear()
        hits = torch.bincount(true[predicted == true], minlength=CLASSES)
        chances = torch.bincount(torch.cat([predicted, true]), minlength=CLASSES)
        self.log("val_f1", (2 * hits / chances)[chances > 0].mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def build(config):
    labelled, unlabelled, validation = [], [], []
    for name, audio, label in recordings(config["data"]["root"]):
        features, bucket = (spectrogram(audio) + 1e-4).log(), zlib.crc32(name.encode()) % 10
        part = validation if bucket < 2 else labelled if bucket < 5 else unlabelled
        part.append((features, UNLABELLED if part is unlabelled else label, name))
    per_batch = max(1, round(config["notional_batch"] * config["labelled_share"]))
    sizes = (len(labelled), len(unlabelled))
    sampler = FixedProportions(sizes, per_batch, config["notional_batch"] - per_batch, config["seed"])
    module = Classifier(config["lr"], config["consistency"])
    return module, (DataLoader(labelled + unlabelled, batch_sampler=sampler), DataLoader(validation, 64))
