"""Training on a GPU gives what it does on a CPU, through out-of-memory errors and in every precision."""

from collections import Counter
from functools import partial

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import isobatch
from isobatch.memory import CudaMemory
from isobatch.randomness.draws import Draws
from isobatch.splitter import Runtime, SplitOptions, Splitter
from support import manual
from support.memory import Deep
from support.modules import Gan
from support.training import CUDA, Classifier, fitted, gap, ours, plain, table
from support.unchanged import KINDS, train

pytestmark = pytest.mark.gpu
MIB = 2**20


def test_the_limit_is_enforced_and_then_lifted():
    memory = CudaMemory(torch.device("cuda", 0), limit=256 * MIB)
    with pytest.raises(torch.OutOfMemoryError), memory.watch(list, measure=True):
        torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    memory.close()
    assert torch.empty(512 * MIB, dtype=torch.uint8, device="cuda").nbytes == 512 * MIB


def test_a_splitter_without_a_framework_moves_each_micro_batch_and_gets_the_cpus_gradient():
    def gradients(device, **options):
        torch.manual_seed(0)
        net = Classifier(middle=torch.nn.Dropout).net.to(device)
        splitter = Splitter(net, Runtime(device), SplitOptions(**options))
        splitter.backward(lambda part: torch.nn.functional.cross_entropy(net(part[0]), part[1]), table()[:])
        splitter.close()
        return [parameter.grad.cpu() for parameter in net.parameters()]

    torch.testing.assert_close(gradients(torch.device("cuda", 0), max_micro_batch=20), gradients(torch.device("cpu")))


def test_the_probe_fits_and_a_real_shortage_in_mid_run_changes_nothing():
    class Neighbour(lightning.Callback):
        def on_train_batch_end(self, trainer, *rest):
            steps.append(trainer.batch_plan.accumulation_steps)
            if trainer.global_step == 1:
                torch.cuda.empty_cache()
                self.allocation = torch.empty(128 * MIB, dtype=torch.uint8, device="cuda")

    steps, loader = [], DataLoader(table(500), 500)
    trainer = ours(memory_limit=256 * MIB, precision="64-true", callbacks=[Neighbour()], **CUDA)
    squeezed = fitted(trainer, Deep, loader)
    assert trainer.probe_result.passes <= 4
    assert 1 < steps[0] < steps[-1]
    assert gap(squeezed, fitted(plain(precision="64-true", **CUDA), Deep, loader)) < 1e-10


def test_whole_batch_statistics_are_exact_with_offloading_in_a_limit_that_nothing_else_fits():
    make = partial(Deep, norm=torch.nn.BatchNorm1d)
    loader = DataLoader(table(500), 500)
    trainer = ours(memory_limit=56 * MIB + torch.cuda.memory_reserved(), max_epochs=1, **CUDA)
    assert gap(fitted(trainer, make, loader), fitted(plain(max_epochs=1, **CUDA), make, loader)) < 1e-5
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("offload", True)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(precision):
    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    loader, trainer = (
        DataLoader(table(), 40),
        ours(max_micro_batch=7, precision=precision, gradient_clip_val=0.1, **CUDA),
    )
    assert 0 < gap(fitted(trainer, Classifier, loader), fitted(plain(gradient_clip_val=0.1), Classifier, loader)) < 2e-3


def test_keyed_masks_are_the_cpus():
    def mask(device):
        torch.manual_seed(0)
        with Draws(lambda: "", Counter()).active():
            return torch.nn.functional.dropout(torch.ones(8, 3, 50, 70, device=device), 0.1).cpu() > 0

    assert torch.equal(mask("cuda"), mask("cpu"))


def test_a_gpu_and_a_cpu_learn_the_same():
    def module():
        return isobatch.keyed_dropout(Deep(dropout=0.1))

    loader = DataLoader(table(), 40, shuffle=True)
    assert gap(fitted(ours(max_micro_batch=7, **CUDA), module, loader), fitted(ours(), module, loader)) < 1e-5


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_module_gets_the_whole_batchs_result(name):
    options = KINDS[name].options | CUDA | {"randomness": "exact"}
    whole_weights, whole_logs, _ = train(name, ours, **options)
    weights, logs, trainer = train(name, ours, max_micro_batch=5, **options)
    assert (trainer.batch_plan.mode, trainer.split_invariant) == (KINDS[name].mode, True)
    assert gap(weights, whole_weights) < 2e-5
    torch.testing.assert_close(logs, whole_logs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("limit", [{}, {"max_micro_batch": 7}])
@pytest.mark.parametrize("module", [Gan, manual.Augmenting, manual.Noisy])
def test_manual_optimisation_gives_what_it_does_on_a_cpu(module, limit):
    loader = DataLoader(table(), 40)
    assert gap(fitted(ours(**limit, **CUDA), module, loader), fitted(ours(), module, loader)) < 2e-5


def test_a_manual_step_stays_within_a_limit_and_lifts_it_afterwards():
    class Wide(manual.Manual):
        def __init__(self):
            super().__init__()
            self.net = manual.blocks(6, 3, width=4096)

    loader = DataLoader(table(2000), 1000)
    with pytest.raises(isobatch.DoesNotFitError):
        fitted(ours(memory_limit="64MiB", split="never", **CUDA), Wide, loader)
    trainer = ours(memory_limit="64MiB", max_epochs=1, **CUDA)
    assert gap(fitted(trainer, Wide, loader, loader), fitted(plain(max_epochs=1), Wide, loader)) < 1e-5
    assert trainer.batch_plan.mode != "whole" and torch.cuda.get_per_process_memory_fraction() == 1


def test_a_step_that_calls_accumulate_is_told_to_move_the_batch_that_it_uses_itself():
    class Mixed(Gan):
        moves = True

        def backpropagate(self, loss_fn, batch):
            if loss_fn == self.critic_loss:
                return self.trainer.accumulate(loss_fn, batch)
            self.manual_backward(loss := loss_fn(self.trainer.strategy.batch_to_device(batch) if self.moves else batch))
            return loss

    loader = DataLoader(table(), 40)
    assert gap(fitted(ours(max_micro_batch=7, **CUDA), Mixed, loader), fitted(plain(), Gan, loader)) < 1e-5
    Mixed.moves = False
    with pytest.raises(isobatch.UsageError, match="batch_to_device"):
        fitted(ours(**CUDA), Mixed, loader)


def test_keyed_dropout_keeps_its_inputs_strides_as_compiled_code_expects():
    x = torch.randn(5, 4, 6, device="cuda").transpose(0, 1)
    with Draws(lambda: "", Counter()).active():
        dropped, mask = torch.native_dropout(x, 0.5, True)
    assert dropped.stride() == mask.stride() == x.stride() and torch.equal(dropped, 2 * x * mask)
