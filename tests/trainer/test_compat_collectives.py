"""Checks the private names that hiding the ranks relies on."""

import torchmetrics
from lightning.fabric.utilities import distributed
from torchmetrics.utilities.data import dim_zero_max

from isobatch import _compat
from isobatch.adapters.lightning import _compat as pl_compat


def test_lightning_collective_helpers():
    assert vars(distributed).keys() >= pl_compat.LIGHTNING_COLLECTIVE_HELPERS


def test_metric_reductions():
    assert _compat.metric_reductions(torchmetrics.MaxMetric()) == {"max_value": dim_zero_max}


def test_set_metric_state_drops_the_cached_result():
    metric, source = torchmetrics.SumMetric(), torchmetrics.SumMetric()
    metric.update(1.0)
    metric.compute()
    source.update(5.0)
    _compat.set_metric_state(metric, source.metric_state, 1)
    assert metric.compute() == 5
