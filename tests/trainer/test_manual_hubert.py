"""Trains torchaudio's HuBERT as its own recipe does, by manual optimisation, in a quarter of the memory."""

from functools import partial

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from isobatch.memory import CpuMemory
from support.training import fitted, ours, plain

models = pytest.importorskip("torchaudio.models")
stock_hubert = pytest.importorskip("support.stock_hubert")
pytestmark = pytest.mark.slow

ROWS, SAMPLES, FRAMES, CLUSTERS = 16, 8000, 24, 20


def small_hubert(dropout):
    return models.hubert_pretrain_model(
        extractor_mode="group_norm",
        extractor_conv_layer_config=[(16, 10, 5), *[(16, 3, 2)] * 4, *[(16, 2, 2)] * 2],
        extractor_conv_bias=False,
        encoder_embed_dim=32,
        encoder_projection_dropout=dropout,
        encoder_pos_conv_kernel=8,
        encoder_pos_conv_groups=4,
        encoder_num_layers=3,
        encoder_num_heads=2,
        encoder_attention_dropout=dropout,
        encoder_ff_interm_features=64,
        encoder_ff_interm_dropout=0.0,
        encoder_dropout=dropout,
        encoder_layer_norm_first=False,
        encoder_layer_drop=0.3,
        **stock_hubert.MASKING | {"mask_length": 4},
        num_classes=CLUSTERS,
        final_dim=16,
        feature_grad_mult=0.1,
    )


class Pretraining(lightning.LightningModule):
    """Divides its loss by the masked frames, scales it, clips the gradient, and drops a batch whose loss is NaN."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.automatic_optimization = False
        self.model = small_hubert(dropout)
        self.scaler = torch.amp.GradScaler("cpu")
        self.dropped = 0

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        masked, _, feature_penalty = self.model(*batch)
        frames = len(masked)
        total = functional.cross_entropy(masked, masked.new_zeros(frames, dtype=torch.long), reduction="sum")
        loss = (total + 10 * feature_penalty * frames) / frames
        if not loss.isfinite():
            self.dropped += 1
            return
        self.manual_backward(self.scaler.scale(loss))
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.scaler.step(optimizer)
        self.scaler.update()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)


def speech():
    """Return a loader of three batches of padded clips. The second has a clip of NaN."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(SAMPLES // 2, SAMPLES, (3 * ROWS,), generator=generator)
    lengths[::ROWS] = SAMPLES
    waveforms = torch.randn(3 * ROWS, SAMPLES, generator=generator) * (torch.arange(SAMPLES) < lengths[:, None])
    waveforms[ROWS + 5] = torch.nan
    labels = torch.randint(CLUSTERS, (3 * ROWS, FRAMES), generator=generator)
    return DataLoader(TensorDataset(waveforms, labels, lengths), ROWS)


class RecordDraws(lightning.Callback):
    """Notes each batch's mask, and the layers that it did not drop."""

    def __init__(self):
        self.masks, self.kept_layers = [], []

    def on_fit_start(self, trainer, module):
        module.model.mask_generator.register_forward_hook(self.note_mask)
        for index, layer in enumerate(module.model.wav2vec2.encoder.transformer.layers):
            layer.register_forward_hook(lambda *call, index=index: self.kept_layers[-1].append(index))

    def note_mask(self, layer, inputs, output):
        self.masks.append(output[1])
        self.kept_layers.append([])


class ReplayDraws(lightning.Callback):
    """Gives each batch of a plain run a recorded mask and the recorded layers."""

    def __init__(self, masks, kept_layers, monkeypatch):
        self.masks, self.kept_layers, self.monkeypatch = masks, kept_layers, monkeypatch

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        transformer = module.model.wav2vec2.encoder.transformer
        self.all_layers = transformer.layers
        transformer.layers = nn.ModuleList(self.all_layers[index] for index in self.kept_layers[batch_idx])
        transformer.layer_drop = -1
        mask = self.masks[batch_idx]
        self.monkeypatch.setattr(models.wav2vec2.components, "_compute_mask_indices", lambda *args, **kwargs: mask)

    def on_train_batch_end(self, trainer, module, *step):
        module.model.wav2vec2.encoder.transformer.layers = self.all_layers
        self.monkeypatch.undo()


def update_of(trainer, dropout=0.0):
    """Return by how much an epoch moves each weight, as one vector."""
    start = fitted(plain(max_epochs=0), partial(Pretraining, dropout), speech())
    module = fitted(trainer, partial(Pretraining, dropout), speech())
    assert (module.dropped, trainer.global_step) == (1, 2)
    return nn.utils.parameters_to_vector(module.parameters()) - nn.utils.parameters_to_vector(start.parameters())


def error(update, expected):
    return float((update - expected).norm().detach() / expected.norm().detach())


def peak_of_plain_run(trainer):
    """Return the trainer's update, and the most memory that its tensors took."""
    memory = CpuMemory(limit=None)

    class Measure(lightning.Callback):
        peak = 0

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.watch = memory.watch(lambda: list(module.parameters()), measure=True)
            self.watch.__enter__()

        def on_train_batch_end(self, *step):
            self.watch.__exit__(None, None, None)
            self.peak = max(self.peak, memory.peak())

    trainer.callbacks.append(measure := Measure())
    return update_of(trainer), measure.peak


def test_it_gives_the_whole_batchs_update_in_a_quarter_of_the_memory(monkeypatch):
    draws = RecordDraws()
    update_of(ours(max_epochs=1, callbacks=[draws]))
    assert len(draws.masks) == 3 and min(map(len, draws.kept_layers)) < 3
    replay = ReplayDraws(draws.masks, draws.kept_layers, monkeypatch)
    expected, peak = peak_of_plain_run(plain(max_epochs=1, callbacks=[replay]))

    trainer = ours(max_epochs=1, memory_limit=peak // 4)
    cut_error = error(update_of(trainer), expected)
    other_masks = ReplayDraws([mask.flip(0) for mask in draws.masks], draws.kept_layers, monkeypatch)
    control_error = error(update_of(plain(max_epochs=1, callbacks=[other_masks])), expected)
    print(f"peak {peak}, {trainer.batch_plan}, error {cut_error:.2g}, control {control_error:.2g}")
    assert cut_error < 1e-5 and control_error > 1e-2
    assert trainer.split_invariant

    with pytest.raises(isobatch.DoesNotFitError):
        update_of(ours(max_epochs=1, memory_limit=peak // 2, split="never"))


@pytest.mark.long
def test_with_dropout_a_cut_batch_gives_the_whole_batchs_update():
    with_dropout = update_of(ours(max_epochs=1), dropout=0.1)
    assert error(update_of(ours(max_epochs=1, max_micro_batch=5), dropout=0.1), with_dropout) < 1e-5
