"""Tests loops under Accelerate and Fabric on one device, against plain torch on whole batches."""

import pytest
from lightning.fabric import Fabric

from isobatch import fit_to_memory
from isobatch.adapters.plain.loop import LOOP
from support.plain_loops import BATCH, Net, train, train_with_accelerate, train_with_fabric, was_cut
from support.training import gap


def cut(model):
    return fit_to_memory(model, max_micro_batch=5)


def with_accelerate(model, precision=None, accumulates=False, **options):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=1 + accumulates
    )
    return train_with_accelerate(accelerator, model, **options)


def with_fabric(model, precision=None, **options):
    fabric = Fabric(accelerator="cpu", devices=1, precision=precision and f"{precision}-mixed")
    return train_with_fabric(fabric, model, **options)


@pytest.fixture(params=[with_accelerate, with_fabric])
def run(request):
    return request.param


def test_a_model_that_is_fitted_before_or_after_its_setup_learns_what_it_does_in_a_plain_loop(run):
    assert gap(run(cut(Net())), train(Net())) < 1e-6
    expected = train(fit_to_memory(Net(0.3)))
    assert gap(run(Net(0.3), after=cut), run(fit_to_memory(Net(0.3)))) < 1e-6
    assert gap(run(cut(Net(0.3))), expected) < 1e-6 and was_cut()
    assert gap(run(Net(0.3)), expected) > 1e-3


def test_the_frameworks_own_accumulation_is_kept_and_only_real_steps_count(run):
    weights = run(cut(Net()), accumulates=True, batch=BATCH // 2)
    assert was_cut() and LOOP.updates == 4
    assert gap(weights, train(Net())) < 1e-6


def test_mixed_precision_is_used_in_every_part(run):
    def make():
        model = Net()
        model.head.register_forward_hook(lambda layer, inputs, output: types.add(str(output.dtype)))
        return model

    types = set()
    weights = run(cut(make()), precision="bf16")
    assert was_cut() and "torch.bfloat16" in types
    assert gap(weights, run(Net(), precision="bf16")) < 5e-3 and gap(weights, train(Net())) > 1e-5
