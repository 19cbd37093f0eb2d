"""Tests that each kind of unchanged module gets one result at any cut, when a plain loop trains it."""

import lightning
import pytest
import torch

from isobatch import fit_to_memory
from isobatch.adapters.plain.loop import LOOP
from support.training import gap
from support.unchanged import KINDS, Unchanged

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::isobatch.SplitWarning")]


class InPlainLoop(Unchanged):
    global_step = 0

    def log(self, *args, **kwargs):
        pass

    log_dict = log


def batches_of(loader):
    if isinstance(loader, dict):
        return [dict(zip(loader, batches, strict=True)) for batches in zip(*loader.values(), strict=True)]
    return loader


def train(kind, **options):
    """Train for two epochs, and return the weights with a last loss in evaluation. Without options, nothing is cut."""
    LOOP.close()
    lightning.seed_everything(0, verbose=False)
    module = InPlainLoop(kind)
    if options:
        fit_to_memory(module, **options, **kind.options)
    optimizer = module.configure_optimizers()
    for _ in range(2):
        for batch in batches_of(kind.loader()):
            optimizer.zero_grad()
            module.loss(module, batch).backward()
            optimizer.step()
            module.global_step += 1
    with torch.no_grad():
        return module.state_dict() | {"loss": module.loss(module.eval(), batch)}


@pytest.mark.parametrize("name", KINDS)
def test_cut_calls_give_the_whole_batchs_weights(name):
    kind = KINDS[name]
    is_as_in_torch = not kind.is_random and not kind.options
    expected = train(kind) if is_as_in_torch else train(kind, max_micro_batch=None)
    assert gap(train(kind, max_micro_batch=5), expected) < 2e-5


def test_control_with_torchs_own_draws_the_cut_changes_the_weights():
    kind = KINDS["attention dropout"]
    assert gap(train(kind, max_micro_batch=5, randomness="native"), train(kind, randomness="native")) > 1e-3
