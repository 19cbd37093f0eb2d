"""Tests which audio goes in which update."""

import numpy as np
import pytest

from isobatch.recipes.hubert.sampler import UpdateSampler


@pytest.mark.parametrize("seconds", [1, 7.5, 96, 2800])
def test_each_batch_holds_the_notional_batch_and_follows_from_its_number(seconds):
    lengths = np.random.default_rng(0).integers(20, 1200, 100)
    updates = int(8 * np.minimum(lengths, 780).sum() / 50 / seconds) + 1
    batches = list(UpdateSampler(lengths, 780, seconds, updates, seed=0))
    assert {sum(example.frames for example in batch) for batch in batches} == {seconds * 50}
    examples = [example for batch in batches for example in batch]
    assert all(0 < example.frames <= min(780, lengths[example.clip] - example.start) for example in examples)
    assert len({example.clip for example in examples}) >= 98 and max(e.start + e.frames for e in examples) > 1000
    assert UpdateSampler(lengths, 780, seconds, updates, seed=0).batch(updates - 1) == batches[-1]
    assert UpdateSampler(lengths, 780, seconds, updates, seed=1).batch(0) != batches[0]


def test_at_the_papers_scale_a_batch_is_a_seek_and_has_little_padding():
    lengths = np.random.default_rng(0).triangular(100, 750, 860, 280_000).astype(int)
    sampler = UpdateSampler(lengths, 780, 2800, 250_000, seed=0)
    batches = [[example.frames for example in sampler[update]] for update in range(249_900, 250_000)]
    assert sum(len(batch) * max(batch) for batch in batches) < 1.03 * 100 * 2800 * 50
