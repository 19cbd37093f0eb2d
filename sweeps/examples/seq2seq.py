"""A character-level sequence-to-sequence model that learns to write words backwards.

The loss is a mean over tokens, and the model has dropout. It is plain Lightning all the same.
"""

import random
import string

import lightning
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

PAD, START, END = 0, 1, 2
VOCABULARY = 3 + len(string.ascii_lowercase)
MAX_LENGTH = 24


def words(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, MAX_LENGTH))) for _ in range(count)]


def collate(batch):
    letters = [[3 + string.ascii_lowercase.index(letter) for letter in word] for word in batch]
    return {
        "source": pad_sequence([torch.tensor(word) for word in letters], batch_first=True),
        "target": pad_sequence([torch.tensor([START, *word[::-1], END]) for word in letters], batch_first=True),
    }


class Reverser(lightning.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.lr = lr
        self.embedding = nn.Embedding(VOCABULARY, width, padding_idx=PAD)
        self.dropout = nn.Dropout(0.1)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.attention = nn.MultiheadAttention(width, 2, dropout=0.1, batch_first=True)
        self.output = nn.Linear(2 * width, VOCABULARY)

    def loss(self, batch):
        source, target = batch["source"], batch["target"]
        memory, _ = self.encoder(self.dropout(self.embedding(source)))
        last = memory[torch.arange(len(source)), (source != PAD).sum(1) - 1]
        states, _ = self.decoder(self.dropout(self.embedding(target[:, :-1])), last[None])
        context, _ = self.attention(states, memory, memory, key_padding_mask=source == PAD, need_weights=False)
        logits = self.output(torch.cat([states, context], dim=-1))
        return nn.functional.cross_entropy(logits.transpose(1, 2), target[:, 1:], ignore_index=PAD)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def build(config):
    module = Reverser(config["width"], config["lr"])
    train = DataLoader(words(4096, seed=0), config["notional_batch"], shuffle=True, drop_last=True, collate_fn=collate)
    return module, (train, DataLoader(words(256, seed=1), 128, collate_fn=collate))
