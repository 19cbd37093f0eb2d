"""The plan follows what other processes leave of a GPU, and counts all that this one needs."""

import gc
import threading

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import isobatch
from isobatch import memory
from support.shell import eventually
from support.training import CUDA, Classifier, fitted, gap, ours, plain, table

pytestmark = pytest.mark.simulated_gpu
MIB = 2**20


class Wide(Classifier):
    """Trains with AdamW, and calls `in_step` with each micro-batch's rows."""

    def __init__(self, depth=3, in_step=None):
        super().__init__()
        hidden = [nn.Sequential(nn.Tanh(), nn.Linear(256, 256)) for _ in range(depth)]
        self.net = nn.Sequential(nn.Linear(6, 256), *hidden, nn.Linear(256, 3))
        self.in_step = in_step

    def training_step(self, batch, batch_idx):
        if self.in_step is not None:
            self.in_step(len(batch[0]))
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-3)


class Neighbour(lightning.Callback):
    """Holds `sizes[n]` bytes after update n, and records how each update was cut."""

    def __init__(self, card, sizes):
        self.card, self.sizes, self.micro_batches, self.plans = card, sizes, [], []

    def on_train_batch_end(self, trainer, *rest):
        self.micro_batches.append(trainer.stats.micro_batches)
        self.plans.append(trainer.batch_plan)
        torch.cuda.empty_cache()
        self.card.set_neighbour(self.sizes.get(trainer.global_step, 0))


def parameter_bytes(depth):
    return sum(parameter.nbytes for parameter in Wide(depth).parameters())


def test_the_plan_shrinks_for_a_neighbour_and_grows_when_it_has_gone(card):
    loader = DataLoader(table(1024), 1024)
    card.set_room(12 * MIB)
    neighbour = Neighbour(card, {1: 7 * MIB, 2: 7 * MIB})
    squeezed = fitted(ours(max_epochs=5, callbacks=[neighbour], **CUDA), Wide, loader)
    first, second, third, *later = neighbour.micro_batches
    assert first < second == third and later == [first, first]
    assert neighbour.plans[-1] == neighbour.plans[0] != neighbour.plans[1]
    assert gap(squeezed, fitted(plain(max_epochs=5), Wide, loader)) < 1e-5


def test_the_plan_grows_when_a_neighbour_that_was_there_from_the_start_has_gone(card):
    card.set_room(12 * MIB)
    card.set_neighbour(7 * MIB)
    neighbour = Neighbour(card, {})
    fitted(ours(max_epochs=2, callbacks=[neighbour], **CUDA), Wide, DataLoader(table(1024), 1024))
    assert neighbour.micro_batches[0] > 2 * neighbour.micro_batches[1]


def test_the_plan_grows_in_the_end_after_a_shortage_that_was_over_before_anyone_looked(card):
    failures = iter([True, True])  # The second is the probe's.

    def fail_twice(rows):
        if trainer.global_step == 1 and rows == 8 and next(failures, False):
            raise torch.OutOfMemoryError

    neighbour = Neighbour(card, {})
    trainer = ours(max_epochs=105, callbacks=[neighbour], **CUDA)
    fitted(trainer, lambda: Wide(1, fail_twice), DataLoader(table(8), 8))
    assert neighbour.micro_batches[50] == 2 and neighbour.micro_batches[-1] == 1


def test_a_neighbour_that_arrives_during_the_probe_counts_as_one_that_was_there(card):
    loader = DataLoader(table(8192), 8192)
    card.set_room(20 * MIB)
    arriving = ours(**CUDA).probe(Wide(in_step=lambda rows: card.set_neighbour(9 * MIB)), loader)
    card.set_room(20 * MIB)
    card.set_neighbour(9 * MIB)
    assert arriving.max_micro_batch == pytest.approx(ours(**CUDA).probe(Wide(), loader).max_micro_batch, rel=0.05)


def test_training_waits_for_a_neighbour_that_has_left_no_room(card, caplog):
    class Brief(Neighbour):
        def on_train_batch_end(self, trainer, *rest):
            trainer.lightning_module.zero_grad()
            gc.collect()
            super().on_train_batch_end(trainer)
            if trainer.global_step == 1:
                threading.Thread(target=leave_once_waited_for, daemon=True).start()

    def leave_once_waited_for():
        eventually(lambda: "Waiting up to 60 s" in caplog.text)
        card.set_neighbour(0)

    loader = DataLoader(table(64), 64)
    card.set_room(12 * MIB)
    neighbour = Brief(card, {1: 12 * MIB})
    waited = fitted(ours(max_epochs=3, callbacks=[neighbour], **CUDA), Wide, loader)
    assert gap(waited, fitted(plain(max_epochs=3), Wide, loader)) < 1e-5
    assert neighbour.micro_batches == [1, 1, 1] and "Waiting up to 60 s" in caplog.text


def test_a_neighbour_that_stays_is_named_as_the_cause(card, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_WAIT_SECONDS", 0.1)
    card.set_room(12 * MIB)
    trainer = ours(callbacks=[Neighbour(card, {1: 12 * MIB})], **CUDA)
    with pytest.raises(isobatch.DoesNotFitError, match="Another process has taken"):
        fitted(trainer, Wide, DataLoader(table(64), 64))


def test_adamw_steps_where_its_temporaries_do_not_all_fit(card):
    loader = DataLoader(table(8), 8)
    card.set_room(int(4.6 * parameter_bytes(16)))
    trainer = ours(**CUDA)
    tight = fitted(trainer, lambda: Wide(16), loader)
    assert gap(tight, fitted(plain(), lambda: Wide(16), loader)) < 1e-5
    assert trainer.optimizers[0].param_groups[0]["foreach"] is None
    card.set_room(int(4.6 * parameter_bytes(16)))
    with pytest.raises(torch.OutOfMemoryError):
        fitted(plain(**CUDA), lambda: Wide(16), loader)


def test_the_probe_refuses_an_optimizer_whose_step_cannot_fit(card):
    card.set_room(int(4.75 * parameter_bytes(2)))
    with pytest.raises(isobatch.DoesNotFitError, match="optimizer step"):
        ours(**CUDA).probe(Wide(2), DataLoader(table(8), 8))


def test_a_neighbour_that_arrives_just_before_the_optimizers_step_changes_nothing(card):
    class Late(lightning.Callback):
        def on_after_backward(self, trainer, module):
            torch.cuda.empty_cache()
            card.set_neighbour(int(3.5 * parameter_bytes(16)))

        def on_before_optimizer_step(self, trainer, module, optimizer):
            card.set_neighbour(2**40)

        def on_train_batch_end(self, *arguments):
            card.set_neighbour(0)

    loader = DataLoader(table(8), 8)
    card.set_room(8 * parameter_bytes(16))
    disturbed = fitted(ours(callbacks=[Late()], **CUDA), lambda: Wide(16), loader)
    assert gap(disturbed, fitted(plain(), lambda: Wide(16), loader)) < 1e-5


def test_an_optimizer_that_fails_halfway_is_not_trained_on(card):
    class Greedy(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            if trainer.global_step == 1:
                raise torch.OutOfMemoryError

    module = Wide()
    module.configure_optimizers = lambda: Greedy(module.parameters(), 0.1)
    trainer = ours(**CUDA)
    with pytest.raises(isobatch.DoesNotFitError, match="last checkpoint"):
        trainer.fit(module, DataLoader(table(8), 8))
    assert trainer.global_step == 1


def test_a_workspace_that_is_used_once_for_each_shape_is_not_taken_for_activations(card):
    seen = set()

    def try_algorithms(rows):
        if rows not in seen:
            seen.add(rows)
            free = card.state.total_bytes - card.state.used_bytes
            torch.empty(min(100_000 * rows, free - 4096), dtype=torch.uint8, device="cuda")

    def micro_batch(in_step):
        card.set_room(40 * MIB)
        return ours(**CUDA).probe(Wide(in_step=in_step), DataLoader(table(8192), 8192)).max_micro_batch

    assert micro_batch(try_algorithms) == pytest.approx(micro_batch(None), rel=0.05)


def test_what_the_first_collective_allocates_is_left_out_of_the_plan(shell):
    from support.simulated_gpu import cards

    script = """
import torch, isobatch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from support.training import QUIET, Classifier, table
from support.simulated_gpu import device

all_reduce = torch.distributed.all_reduce

def all_reduce_with_buffers(tensor, *args, **kwargs):  # NCCL makes its buffers at first use, outside torch's allocator.
    if tensor.numel() > 1:
        device.state.other_bytes = 2**22
    return all_reduce(tensor, *args, **kwargs)

torch.distributed.all_reduce = all_reduce_with_buffers
options = {"accelerator": "cuda", "devices": 2, "strategy": DDPStrategy(process_group_backend="gloo"), "max_epochs": 1}
trainer = isobatch.Trainer(**QUIET | options)
trainer.fit(Classifier(), DataLoader(table(64), 64))
print("limit", trainer.probe_result.memory.limit)
"""
    two_cards = cards.environment(*(cards.Card(total_bytes=2**24, uuid=uuid) for uuid in ("GPU-a", "GPU-b")))
    environment = two_cards | {"CUDA_VISIBLE_DEVICES": "0,1"}
    output = shell.start_command("python", shell.script("ranks.py", script), env=environment).wait()
    assert f"limit {2**24 - 2**22}" in output
