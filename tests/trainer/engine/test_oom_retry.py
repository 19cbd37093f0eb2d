"""Tests that running out of memory in the middle of a run changes nothing but the split."""

import copy

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from support.memory import largest_that_fits
from support.modules import Logging
from support.training import (
    Classifier,
    CountingTagger,
    FailInBackward,
    TrimmingTagger,
    fitted,
    gap,
    ours,
    plain,
    sentences,
    table,
)


@pytest.mark.parametrize("where", ["forward", "backward", "validation"])
@pytest.mark.parametrize("options", [{}, {"max_micro_batch": 16}, {"max_micro_batch": 16, "split": "step"}])
def test_a_retry_counts_nothing_twice(where, options):
    class Counting(Logging):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows_seen", torch.tensor(0))
            self.collected = []

        def training_step(self, batch, batch_idx):
            self.rows_seen += len(batch[0])
            self.collected += batch[1].tolist()
            return super().training_step(batch, batch_idx)

    failures = []
    last_row = table()[39][0]

    class Failing(Counting):
        def should_fail(self, batch, now):
            """Fail once, in a late micro-batch, when earlier ones have already had their effects."""
            if where != now or self.global_step != 3 or failures:
                return False
            has_last_row = bool((batch[0] == last_row).all(1).any())
            if has_last_row:
                failures.append(now)
            return has_last_row

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.should_fail(batch, "forward"):
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
            if self.should_fail(batch, "backward"):  # after the last layer has its gradient
                return loss + self.net[2](FailInBackward.apply(self.net[0](batch[0]))).sum()
            return loss

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            if self.should_fail(batch, "validation"):
                raise torch.OutOfMemoryError("out of memory")

    loaders = DataLoader(table(), 40), DataLoader(table(), 40)
    trainer = ours(**options)
    reference = plain()
    retried = fitted(trainer, Failing, *loaders)
    expected = fitted(reference, Counting, *loaders)
    assert failures
    assert gap(retried, expected) < 1e-5
    assert retried.collected == expected.collected
    torch.testing.assert_close(retried.history, expected.history)
    torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)


def test_lowering_the_limit_in_mid_run_leaves_the_weights_unchanged():
    class LowerLimit(lightning.Callback):
        def on_train_batch_end(self, trainer, *rest):
            steps.append(trainer.batch_plan.accumulation_steps)
            trainer.memory_limit = 400_000 if trainer.global_step < 3 else 60_000

    steps = []
    loader = sentences(32, rows=128)
    trained = fitted(ours(memory_limit=400_000, callbacks=[LowerLimit()]), TrimmingTagger, loader)
    assert steps[-1] >= 3 * steps[0]
    assert gap(trained, fitted(plain(), TrimmingTagger, loader)) < 1e-5


@pytest.mark.parametrize("seed", range(20))
def test_log_normal_lengths_finish_in_nearly_the_fewest_micro_batches(seed):
    module = TrimmingTagger if seed % 2 else CountingTagger
    limit = 250_000
    loader = sentences(48, 288, seed, typical=24)

    class MicroBatchCounter(lightning.Callback):
        used = 0

        def on_train_batch_end(self, trainer, *rest):
            self.used += trainer.stats.micro_batches

    def fewest(batch):
        """Return the fewest micro-batches in which the batch fits, found by bisection at each width."""
        if module is TrimmingTagger:
            widths = sorted((batch != 0).sum(1).tolist(), reverse=True)
        else:
            widths = [batch.size(1)] * 48
        rows_by_width = {}
        count = 0
        while widths:
            if widths[0] not in rows_by_width:
                rows_by_width[widths[0]] = largest_that_fits(
                    module, lambda rows: torch.ones(rows, widths[0]).long(), limit, 48
                )
            del widths[: max(1, rows_by_width[widths[0]])]
            count += 1
        return count

    counter = MicroBatchCounter()
    trained = fitted(ours(memory_limit=limit, max_epochs=1, callbacks=[counter]), module, loader)
    assert len(loader) < counter.used <= 1.3 * sum(map(fewest, loader))
    assert gap(trained, fitted(plain(max_epochs=1), module, loader)) < 1e-5


NO_ENGINE = RuntimeError("FIND was unable to find an engine to execute this computation")


def failing_above(rows, error):
    class Failing(Classifier):
        def training_step(self, batch, batch_idx):
            if len(batch[0]) > rows:
                raise copy.copy(error)
            return super().training_step(batch, batch_idx)

    return Failing


@pytest.mark.parametrize(
    "error",
    [
        NO_ENGINE,
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false."),
        RuntimeError("input tensor must fit into 32-bit index math"),
        RuntimeError("std::bad_alloc"),
        MemoryError(),
    ],
)
def test_every_kind_of_failed_allocation_counts_as_not_fitting(error):
    loader = DataLoader(table(40), 40)
    assert gap(fitted(ours(), failing_above(12, error), loader), fitted(plain(), Classifier, loader)) < 1e-6


def test_an_error_with_other_causes_is_shown_as_it_is_if_one_row_has_it_too():
    with pytest.raises(RuntimeError, match="unable to find an engine") as raised:
        fitted(ours(), failing_above(0, NO_ENGINE), DataLoader(table(8), 8))
    assert type(raised.value) is RuntimeError
