"""Compares models, losses and batches that are put together at random with plain Lightning on the whole batch."""

import os
from functools import partial

import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

import isobatch
from support.composed import BATCHES, BLOCKS, LOSSES, Composed, Composition
from support.training import fitted, gap, ours, plain

pytestmark = pytest.mark.filterwarnings("error::isobatch.SplitWarning")

EXAMPLES = int(os.environ.get("COMPOSED_MODELS", 40))
# Every range stays under 100. Larger ones also draw constants from the modules that earlier tests have imported.
COMPOSITIONS = st.builds(
    Composition,
    blocks=st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=3).map(tuple),
    losses=st.lists(st.sampled_from(list(LOSSES)), min_size=1, max_size=2).map(tuple),
    batch=st.sampled_from(list(BATCHES)),
    batch_size=st.integers(6, 13),
    length=st.integers(2, 13),
    last_rows=st.integers(0, 8),
    full_batches_first=st.integers(0, 2),
    seed=st.integers(0, 99),
)
LIMITS = st.one_of(
    st.fixed_dictionaries({"max_micro_batch": st.integers(1, 5)}),
    st.fixed_dictionaries({"accumulation_steps": st.integers(2, 4)}),
    st.fixed_dictionaries({"memory_limit": st.sampled_from(range(25_000, 90_000, 1000))}),
)


def train(composition, trainer):
    loader = composition.loader()
    module = fitted(trainer, partial(Composed, composition), loader, loader)
    return module.state_dict() | trainer.callback_metrics


ARGUMENTS = {"max_epochs": 1, "precision": "64-true", "num_sanity_val_steps": 0}


@pytest.mark.slow
@settings(
    max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(COMPOSITIONS, LIMITS)
def test_a_cut_batch_is_right_or_is_refused_for_its_memory(composition, limit):
    trainer = ours(**ARGUMENTS, **limit)
    try:
        found = train(composition, trainer)
    except isobatch.DoesNotFitError:
        assert "memory_limit" in limit
        event("refused")
        return
    event(trainer.batch_plan.mode)
    assert trainer.split_invariant
    assert gap(found, train(composition, plain(**ARGUMENTS))) < 2e-6  # Lightning logs in 32 bits.


def test_control_running_the_step_on_micro_batches_regardless_is_wrong():
    composition = Composition(("gated batch mean",), ("mean",), "tuple", 8, 4, 0, 0, 0)
    found = train(composition, ours(**ARGUMENTS, max_micro_batch=3, split="step"))
    assert gap(found, train(composition, plain(**ARGUMENTS))) > 1e-4
