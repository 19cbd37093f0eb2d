"""Tests the statistics of keyed dropout."""

import pytest
import torch

from isobatch.recipes.hubert.network import dropout


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_no_pattern(p):
    keys = dropout.frame_keys(torch.arange(4), 500).flatten()
    ones = torch.ones(2000, 256)
    first, second = (
        dropout.zero_dropped(
            ones, dropout.noise(keys, dropout.column_keys(site, 256, ones.device)), dropout.threshold(p)
        )
        for site in (0, 1)
    )
    assert float(1 - first.mean()) == pytest.approx(p, abs=0.003)
    for one, other in (
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[500:], first[:-500]),
    ):
        assert abs(torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1]) < 0.01
