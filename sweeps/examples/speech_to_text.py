"""A speech encoder-decoder from Hugging Face transformers: wav2vec2 listens and BERT writes.

It is large enough not to fit, so the config offers each remedy that `sweep probe` lists.
"""

import string
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import soundfile
import torch
import transformers
from scipy.signal import resample_poly
from torch.utils.data import DataLoader

RATE = 16_000
IGNORED = -100
MAX_TOKENS = 48
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def utterances(manifest):
    """(audio, text) from lines of `file<TAB>text`; with no manifest, tunes that spell out digits."""
    if manifest is None:
        rng, time = np.random.default_rng(0), np.arange(RATE // 4) / RATE
        tunes = [rng.integers(10, size=rng.integers(1, 5)) for _ in range(160)]
        notes = [np.sin(2 * np.pi * (300 + 100 * digit) * time, dtype=np.float32) for digit in range(10)]
        return [(np.concatenate([notes[d] for d in tune]), " ".join(DIGITS[d] for d in tune)) for tune in tunes]
    lines = [line.partition("\t") for line in Path(manifest).read_text("utf-8-sig").splitlines() if line.strip()]
    return [(Path(manifest).parent / file, text.strip()) for file, _, text in lines]


def collate(batch, tokenizer, max_seconds):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    waves = [(read(audio) if isinstance(audio, Path) else audio)[: int(max_seconds * RATE)] for audio, _ in batch]
    inputs = extractor(waves, sampling_rate=RATE, padding=True, return_tensors="pt")
    texts = [text for _, text in batch]
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
    inputs["labels"] = tokens.input_ids.masked_fill(tokens.attention_mask == 0, IGNORED)[:, 1:]
    return inputs


def read(path):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(1), RATE, rate)


def pretrained(encoder, decoder):
    model = transformers.SpeechEncoderDecoderModel.from_encoder_decoder_pretrained(encoder, decoder)
    return model, transformers.AutoTokenizer.from_pretrained(decoder)


def tiny():
    """The same architecture with a few thousand random weights, which needs no download."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *DIGITS, *string.ascii_lowercase]
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    convolutions = {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
    config = transformers.SpeechEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.Wav2Vec2Config(**size, **convolutions),
        transformers.BertConfig(**size, vocab_size=len(words)),
    )
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    return transformers.SpeechEncoderDecoderModel(config), tokenizer


class Transcriber(lightning.LightningModule):
    def __init__(self, model, config):
        super().__init__()
        self.model, self.config = model.train(), config  # from_pretrained leaves it in eval mode

    def worst_case_batch(self):
        samples = torch.zeros(1, int(self.config["max_seconds"] * RATE))
        labels = torch.ones(1, MAX_TOKENS - 1, dtype=torch.long)
        return {"input_values": samples, "attention_mask": torch.ones_like(samples).int(), "labels": labels}

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch, use_cache=False).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch, use_cache=False).loss)

    def configure_optimizers(self):
        trained, lr = [p for p in self.parameters() if p.requires_grad], self.config["lr"]
        if self.config["optimizer"] == "adamw8bit":
            import bitsandbytes

            return bitsandbytes.optim.AdamW8bit(trained, lr)
        return {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor}[self.config["optimizer"]](trained, lr)


def build(config):
    model, tokenizer = tiny() if config["tiny"] else pretrained(config["encoder"], config["decoder"])
    model.config.decoder_start_token_id, model.config.pad_token_id = tokenizer.cls_token_id, tokenizer.pad_token_id
    if config["freeze_feature_encoder"]:
        model.freeze_feature_encoder()
    examples = utterances(config["manifest"])
    loader = partial(DataLoader, collate_fn=partial(collate, tokenizer=tokenizer, max_seconds=config["max_seconds"]))
    train = loader([e for n, e in enumerate(examples) if n % 10], config["notional_batch"], shuffle=True)
    return Transcriber(model, config), (train, loader(examples[::10], 16))
