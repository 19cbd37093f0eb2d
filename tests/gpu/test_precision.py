"""The check sees through TF32, and the trainer says how to make a GPU faster."""

import logging

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from isobatch.precision import without_tf32
from isobatch.recipes import hubert
from support.training import CUDA, Classifier, fitted, gap, ours, plain, table

pytestmark = pytest.mark.gpu


class SlightlyDependent(Classifier):
    """Its values do not depend on the split, and its gradient does by about 0.5%."""

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        factor = 0.008 * len(logits) / (len(logits) + 1) if len(logits) > 5 else 0.002
        logits = logits + factor * (logits - logits.detach())
        return torch.nn.functional.cross_entropy(logits, batch[1])


FLAGS = {
    "allow_tf32": (torch.backends.cudnn, True),
    "fp32_precision": (torch.backends.cuda.matmul, "tf32"),
}


@pytest.mark.parametrize("flag", FLAGS)
def test_tf32_hides_no_dependence_and_stays_on(flag):
    backend, value = FLAGS[flag]
    if not hasattr(backend, flag):
        pytest.skip("torch 2.8 has only the older flag")
    # Lightning reads the old flag while it first sets up a card, which raises once the new one has been set.
    turn_on = LambdaCallback(setup=lambda *arguments, **options: setattr(backend, flag, value))
    trainer = ours(max_micro_batch=8, callbacks=[turn_on], **CUDA)
    fitted(trainer, SlightlyDependent, DataLoader(table(32), 32))
    assert trainer.batch_plan.mode == "layers"
    assert getattr(backend, flag) == value


@pytest.mark.parametrize("level", ["high", "medium"])
def test_the_matmul_precision_can_be_read_during_a_check_and_after_it(level):
    torch.set_float32_matmul_precision(level)
    with without_tf32():
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == level


@pytest.mark.parametrize(("precision", "times"), [("32-true", 1), ("bf16-mixed", 0)])
def test_a_card_with_tensor_cores_is_pointed_out_once(caplog, precision, times):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has neither TF32 nor bf16")
    with caplog.at_level(logging.INFO, "isobatch"):
        fitted(ours(precision=precision, **CUDA), Classifier, DataLoader(table(), 40))
    assert sum("bf16-mixed" in message and "tf32" in message for message in caplog.messages) == times


def trained_hubert(trainer):
    torch.manual_seed(0)
    module, data = hubert.build({"notional_batch": 9, "max_updates": 2, "data": {"clusters": 20, "max_seconds": 3}})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.fit(module, data)
    names = {event.key for event in profile.key_averages()}
    return module, any("attention_backward" in name for name in names)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [({"precision": "bf16-mixed"}, True), ({"precision": "bf16-mixed", "randomness": "exact"}, False)],
)
def test_hubert_fuses_attention_in_bf16_unless_every_draw_is_to_be_keyed(options, is_fused):
    trainer = ours(max_steps=1, max_micro_batch=6, limit_val_batches=0, **options, **CUDA)
    assert trained_hubert(trainer)[1] is is_fused
    assert trainer.batch_plan.mode == "step"


def test_hubert_learns_in_fp32_what_it_does_on_a_cpu():
    on_gpu, _ = trained_hubert(ours(max_steps=2, max_micro_batch=6, limit_val_batches=0, **CUDA))
    on_cpu, _ = trained_hubert(ours(max_steps=2, limit_val_batches=0))
    untrained, _ = trained_hubert(plain(max_steps=0, limit_val_batches=0))
    assert gap(on_gpu, on_cpu) < 0.05 * gap(untrained, on_cpu)


class Attending(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(32, 2, 32, batch_first=True)

    def forward(self, x):
        return super().forward(torch.stack([x, x.square()], 1)).mean(1)


@pytest.mark.parametrize(("middle", "is_fused"), [(Attending, True), (nn.Dropout, False)])
def test_only_a_module_with_fused_dropout_is_told_that_it_is_not_keyed(caplog, middle, is_fused):
    trainer = ours(max_micro_batch=5, **CUDA)
    fitted(trainer, lambda: Classifier(middle=middle), DataLoader(table(20), 20))
    assert ("Fused attention" in caplog.text, trainer.split_invariant) == (is_fused, None if is_fused else True)
