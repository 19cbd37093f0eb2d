"""Tests that keyed draws have torch's own distributions, and look independent."""

import contextvars
import importlib
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from scipy import stats
from torch import distributions, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from isobatch.randomness.draws import Draws
from support.training import Classifier, fitted, gap, ours, table

SHAPE = (200, 100)
WEIGHTS = torch.tensor([1.0, 0, 3, 6])
DRAWS = {
    "rand": lambda: torch.rand(SHAPE),
    "uniform_": lambda: torch.empty(SHAPE, dtype=torch.float64).uniform_(-2, 5),
    "randn": lambda: torch.randn(SHAPE),
    "normal": lambda: torch.normal(torch.ones(SHAPE), 3.0),
    "randint": lambda: torch.randint(-3, 9, SHAPE),
    "large randint": lambda: torch.randint(2**60, SHAPE),
    "bernoulli": lambda: torch.bernoulli(torch.full(SHAPE, 0.2)),
    "dropout": lambda: functional.dropout(torch.ones(SHAPE), 0.3),
    "fused dropout": lambda: torch.native_dropout(torch.ones(SHAPE), 0.3, True)[0],
    "exponential": lambda: torch.empty(SHAPE).exponential_(2),
    "log-normal": lambda: torch.empty(SHAPE).log_normal_(0, 0.5),
    "cauchy": lambda: torch.empty(SHAPE).cauchy_(1, 2),
    "gamma": lambda: distributions.Gamma(0.5, 2).sample(SHAPE),
    "beta": lambda: distributions.Beta(2.0, 5.0).sample(SHAPE),
    "poisson": lambda: torch.poisson(torch.full(SHAPE, 4.0)),
    "categorical": lambda: torch.multinomial(WEIGHTS, 20_000, replacement=True),
    "second without replacement": lambda: torch.multinomial(WEIGHTS.expand(20_000, 4), 2)[:, 1],
    "place in a permutation": lambda: torch.stack([torch.randperm(5)[0] for _ in range(500)]),
}


def keyed(draw, seed=0):
    torch.manual_seed(seed)
    with Draws(lambda: "layer", Counter()).active():
        return draw()


def p_value(first, second):
    return stats.ks_2samp(first.flatten().double(), second.flatten().double()).pvalue


@pytest.mark.parametrize("name", DRAWS)
def test_a_keyed_draw_has_the_distribution_of_torchs_own_and_follows_from_the_seed(name):
    draw = DRAWS[name]
    ours = keyed(draw)
    torch.manual_seed(0)
    torchs = draw()
    assert (ours.dtype, ours.shape) == (torchs.dtype, torchs.shape) and not torch.equal(ours, torchs)
    assert p_value(ours, torchs) > 1e-3
    assert torch.equal(ours, keyed(draw)) and not torch.equal(ours, keyed(draw, seed=1))


def test_control_a_slightly_wrong_distribution_is_noticed():
    assert p_value(keyed(DRAWS["randn"]), 1.15 * torch.randn(SHAPE)) < 1e-3


@pytest.mark.parametrize("draw", [lambda x: functional.dropout(x, 0.3), torch.randn_like])
def test_the_elements_look_independent_along_every_axis(draw):
    values = keyed(lambda: draw(torch.ones(64, 128, 256)))
    for axis in range(3):
        lines = values.movedim(axis, 0).flatten(1)
        correlations = torch.corrcoef(lines).fill_diagonal_(0) * lines.size(1) ** 0.5  # These are in standard errors.
        assert float(correlations.std()) == pytest.approx(1, abs=0.1)
        assert float(correlations.abs().max()) < 6


def test_a_gpus_fused_dropout_has_the_cpus_mask():
    assert torch.equal(keyed(DRAWS["dropout"]) > 0, keyed(DRAWS["fused dropout"]) > 0)


def test_a_generator_of_the_users_own_is_left_alone():
    def draw():
        return torch.rand(5, generator=torch.Generator().manual_seed(3))

    assert torch.equal(keyed(draw), draw())


@pytest.mark.long
def test_compiled_dropout_is_keyed_without_breaking_the_graph():
    def compiled(dropout=0.3):
        module = Classifier(middle=lambda: nn.Dropout(dropout))
        module.net.compile(fullgraph=True, dynamic=True)
        return module

    torch.compiler.reset()  # Other tests' models would count against its limit on recompilations.
    loader = DataLoader(table(32), 32)
    trainer = ours(max_micro_batch=8)
    split = fitted(trainer, compiled, loader)
    assert trainer.batch_plan.mode == "step" and trainer.split_invariant
    assert gap(split, fitted(ours(), compiled, loader)) < 1e-6
    assert gap(split, fitted(ours(memory_limit="1GiB"), compiled, loader)) < 1e-6
    assert gap(split, fitted(ours(randomness="native"), compiled, loader)) > 1e-3


def test_keying_draws_leaves_nothing_behind_that_would_slow_a_long_run():
    config = importlib.import_module("torch._inductor.config")

    def variables_after_a_pass():
        with Draws(lambda: "", Counter()).active():
            assert config.fallback_random
        assert not config.fallback_random
        return len(contextvars.copy_context())

    assert variables_after_a_pass() == variables_after_a_pass()


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_keyed_under_a_users_dispatch_mode_too(name):
    def under_a_mode():
        with FlopCounterMode(display=False):
            return DRAWS[name]()

    assert torch.equal(keyed(under_a_mode), keyed(DRAWS[name]))


@pytest.mark.parametrize("limits", [{"split": "step"}, {"split": "layers"}, {"split": "offload"}])
def test_noise_inside_a_selective_checkpoint_does_not_depend_on_the_split(limits):
    class Noisy(nn.Linear):
        def forward(self, x):
            keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
            return checkpoint(self.add_noise, x, use_reentrant=False, context_fn=keep_products)

        def add_noise(self, x):
            return super().forward(x + torch.randn_like(x)).tanh()

    def train(seed=0, **arguments):
        def make():
            module = Classifier()
            module.net[0] = Noisy(module.net[0].in_features, module.net[0].out_features)
            torch.manual_seed(seed)
            return module

        return fitted(ours(**arguments), make, DataLoader(table(40), 20))

    whole = train()
    assert gap(train(max_micro_batch=7, **limits), whole) < 1e-5 < 1e-3 < gap(train(seed=1), whole)


@pytest.mark.slow
def test_the_first_compilation_of_a_process_may_have_dropout():
    """Later ones find torch's caches filled, and would hide a fault."""
    code = """
import collections, torch
from isobatch.randomness.draws import Draws
compiled = torch.compile(lambda x: torch.nn.functional.dropout(x) + 1, backend="aot_eager")
with Draws(lambda: "layer", collections.Counter()).active():
    assert set(compiled(torch.ones(99, requires_grad=True)).tolist()) == {1, 3}
"""
    subprocess.run([sys.executable, "-c", code], check=True)
