"""Running out of memory in mid-run changes nothing but the cuts."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from support.memory import largest_that_fits
from support.modules import Logging
from support.training import CountingTagger, FailInBackward, TrimmingTagger, fitted, gap, ours, plain, sentences, table


@pytest.mark.parametrize("where", ["forward", "backward", "validation"])
def test_a_replay_counts_nothing_twice(where):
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

    class Failing(Counting):
        def strikes(self, batch, now):
            """In a late micro-batch, when earlier ones have already had their effects."""
            hit = (
                where == now
                and self.global_step == 3
                and len(batch[0]) > 5
                and (batch[0] == table()[39][0]).all(1).any()
            )
            failures.extend([now] * bool(hit))
            return hit

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.strikes(batch, "forward"):
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
            if self.strikes(batch, "backward"):  # after the last layer has its gradient
                return loss + self.net[2](FailInBackward.apply(self.net[0](batch[0]))).sum()
            return loss

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            if self.strikes(batch, "validation"):
                raise torch.OutOfMemoryError("out of memory")

    loaders = DataLoader(table(), 40), DataLoader(table(), 40)
    trainer, reference = ours(max_micro_batch=16), plain()
    replayed, expected = fitted(trainer, Failing, *loaders), fitted(reference, Counting, *loaders)
    assert failures
    assert gap(replayed, expected) < 1e-5
    assert replayed.collected == expected.collected
    torch.testing.assert_close(replayed.history, expected.history)
    torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)


def test_lowering_the_limit_in_mid_run_leaves_the_weights_unchanged():
    class Squeeze(lightning.Callback):
        def on_train_batch_end(self, trainer, *rest):
            steps.append(trainer.batch_plan.accumulation_steps)
            trainer.memory_limit = 400_000 if trainer.global_step < 3 else 60_000

    steps, loader = [], sentences(32, rows=128)
    squeezed = fitted(ours(memory_limit=400_000, callbacks=[Squeeze()]), TrimmingTagger, loader)
    assert steps[-1] > 3 * steps[0]
    assert gap(squeezed, fitted(plain(), TrimmingTagger, loader)) < 1e-5


@pytest.mark.parametrize("seed", range(20))
def test_log_normal_lengths_finish_in_nearly_the_fewest_micro_batches(seed):
    module, limit, loader = (CountingTagger, TrimmingTagger)[seed % 2], 250_000, sentences(48, 288, seed, typical=24)

    class Tally(lightning.Callback):
        used = 0

        def on_train_batch_end(self, trainer, *rest):
            self.used += trainer._engine.micro_batches

    def fewest(batch):
        widths = (
            sorted((batch != 0).sum(1).tolist(), reverse=True) if module is TrimmingTagger else [batch.size(1)] * 48
        )
        known, count = {}, 0
        while widths:
            if widths[0] not in known:
                known[widths[0]] = largest_that_fits(module, lambda rows: torch.ones(rows, widths[0]).long(), limit, 48)
            del widths[: max(1, known[widths[0]])]
            count += 1
        return count

    tally = Tally()
    trained = fitted(ours(memory_limit=limit, max_epochs=1, callbacks=[tally]), module, loader)
    assert len(loader) < tally.used <= 1.3 * sum(map(fewest, loader))
    assert gap(trained, fitted(plain(max_epochs=1), module, loader)) < 1e-5
