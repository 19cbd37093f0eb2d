"""Tests the loaded batches and their masks."""

import numpy as np
import pytest
import torch
from torchaudio.models.wav2vec2 import components

from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.corpus import audio, kmeans
from isobatch.recipes.hubert.corpus.mfcc import mfcc
from isobatch.recipes.hubert.data import span_mask


def test_a_batch_holds_the_labels_of_its_own_crops():
    _, data = build({"notional_batch": 3, "max_updates": 5, "data": {"clusters": 50}})
    centroids = np.load(data.corpus.folder / "centres.npy")
    for batch in data.train_dataloader():
        frames = int(batch.frames[0])
        found = kmeans.nearest_centroids(mfcc(batch.waveforms[0, : audio.samples_in(frames)].numpy()), centroids)
        labels = batch.labels[0, :frames].numpy()
        assert np.mean(found == labels) > 0.95 > np.mean(found[1:] == labels[:-1])  # differences reach past a crop


def test_loader_workers_give_the_same_batches():
    def batches(workers):
        _, data = build({"notional_batch": 20, "max_updates": 3, "data": {"clusters": 50, "workers": workers}})
        return [list(batch) for batch in data.train_dataloader()]

    torch.testing.assert_close(batches(2), batches(0), rtol=0, atol=0)


@pytest.mark.parametrize("frames", [4, 11, 100, 700])
def test_masks_cover_what_torchaudios_do_for_one_row(frames):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    stock = [
        components._compute_mask_indices((1, frames), None, 0.8, 10, min_masks=2).float().mean() for _ in range(200)
    ]
    assert np.mean([span_mask(rng, frames, 0.8, 10, 2).mean() for _ in range(200)]) == pytest.approx(
        np.mean(stock), abs=0.02
    )
