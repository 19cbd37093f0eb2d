"""A linear layer's chunked output gives what torch's own gives, and row-wise uses of it need little memory."""

import copy
import io
import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from isobatch.calls.large_output import rows
from isobatch.calls.large_output.linear import linear_in_chunks
from isobatch.memory import memory_of
from isobatch.offload.offloader import Offloader

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, LENGTH, FEATURES, WORDS = 6, 23, 4, 500
WHOLE_BYTES = BATCH * LENGTH * WORDS * 4
MAX_BYTES = WHOLE_BYTES // 5


def chunked(input, weight, bias):
    return linear_in_chunks(input, weight, bias, MAX_BYTES)


def operands():
    generator = torch.Generator().manual_seed(0)
    shapes = [(BATCH, LENGTH, FEATURES), (WORDS, FEATURES), (WORDS,)]
    leaves = [torch.randn(shape, generator=generator).to(DEVICE).requires_grad_() for shape in shapes]
    targets = torch.randint(WORDS, (BATCH, LENGTH), generator=generator)
    targets[1, 5:] = -100
    return leaves, targets.to(DEVICE)


def run(linear, use, context=nullcontext):
    """Return what `use` makes of the layer's output, with the gradients, and the peak of memory."""
    leaves, targets = operands()
    memory = memory_of(DEVICE, None)
    with memory.watch(list, measure=True):
        before = memory.used()
        with context():
            result = use(linear(*leaves), targets)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            (result * torch.linspace(1, 2, result.numel(), device=DEVICE).view(result.shape)).sum().backward()
    return (result, [leaf.grad for leaf in leaves]), memory.peak() - before


def assert_same(ours, theirs, tolerance=1e-5):
    (result, gradients), (expected, expected_gradients) = ours, theirs
    assert_close(result, expected, rtol=tolerance, atol=tolerance)
    for gradient, reference in zip(gradients, expected_gradients, strict=True):
        assert (gradient is None) == (reference is None)
        assert gradient is None or (gradient - reference).norm() <= tolerance * reference.norm()


def flat_loss(logits, targets, **options):
    return F.cross_entropy(logits.reshape(-1, WORDS), targets.reshape(-1), **options)


def class_weights():
    return torch.linspace(0.5, 2, WORDS, device=DEVICE)


def hugging_face_loss(logits, targets):
    shifted = F.pad(targets, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, WORDS), shifted.view(-1), reduction="sum") / 7


ROW_WISE = {
    "word model": lambda x, y: torch.nn.NLLLoss()(F.log_softmax(x.view(-1, WORDS), dim=1), y.view(-1)),
    "nanoGPT": lambda x, y: F.cross_entropy(x.view(-1, x.size(-1)), y.view(-1).clamp(min=-1), ignore_index=-1),
    "Hugging Face": hugging_face_loss,
    "shifted": lambda x, y: flat_loss(x[..., :-1, :].contiguous(), y[:, 1:]),
    "every other": lambda x, y: flat_loss(x[1:, ::2], y[1:, ::2]),
    "last token": lambda x, y: F.cross_entropy(x[:, -1], y[:, -1]),
    "time first": lambda x, y: flat_loss(x.transpose(0, 1), y.T),
    "classes second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "classes second, unreduced": lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y, class_weights(), reduction="none"),
    "weights": lambda x, y: flat_loss(x, y, weight=class_weights()),
    "unreduced": lambda x, y: flat_loss(x, y, reduction="none"),
    "label smoothing": lambda x, y: flat_loss(x, y, label_smoothing=0.1),
    "temperature": lambda x, y: flat_loss(x / 0.7 * 2, y),
    "soft cap": lambda x, y: flat_loss(torch.tanh(x / 30) * 30, y),
    "two losses": lambda x, y: flat_loss(x, y) + flat_loss(x[:, 1:], y[:, :-1]),
    "z-loss": lambda x, y: flat_loss(x, y) + x.logsumexp(-1).square().mean(),
    "sum": lambda x, y: x.sum(-1),
    "argmax": lambda x, y: (x.argmax(-1), x.detach().transpose(1, 2).argmax(1, keepdim=True)),
    "max and topk": lambda x, y: (*torch.max(x.data, 2), *x.detach().softmax(-1).topk(3)),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_wise_use_gives_the_same_in_little_memory(name, mode):
    ours, peak = run(chunked, ROW_WISE[name], mode)
    theirs, plain_peak = run(F.linear, ROW_WISE[name], mode)
    assert_same(ours, theirs)
    assert MAX_BYTES / 5 < peak < 2 * MAX_BYTES < WHOLE_BYTES <= plain_peak


def test_the_comparison_notices_one_wrong_row(monkeypatch):
    read = rows.StoredRows._read
    monkeypatch.setattr(rows.StoredRows, "_read", lambda self, indices: read(self, np.maximum(indices, 1)))
    with pytest.raises(AssertionError):
        assert_same(run(chunked, flat_loss)[0], run(F.linear, flat_loss)[0])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().cpu().numpy() * 2).to(x.device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def change_view(x, y):
    earlier_view, earlier_result = x[:, 2:], x * 2
    x[:, :, 3] = -5.0
    x[2].mul_(3)
    return flat_loss(earlier_view, y[:, 2:]) + flat_loss(earlier_result, y) + flat_loss(x, y)


def change_operands(x, y):
    scale, offsets = torch.tensor(2.0, device=DEVICE), class_weights()
    result = x.detach() * scale + offsets
    scale += 1
    offsets.zero_()
    return result.cumsum(0)


def change_shape(x, y):
    x.unsqueeze_(0).transpose_(1, 2)
    return flat_loss(x[0], y.T) * x.shape[1]


def change_data(x, y):
    x.data /= 2
    view = x[0]
    x.data = x.data.flip(0)
    return torch.stack([x.detach()[0], view.detach()])


def change_through_numpy(x, y):
    on_host = x.detach().cpu()
    on_host[1].numpy()[:] = 1
    return on_host.sum(-1)


def save_and_load(x, y):
    file = io.BytesIO()
    torch.save({"logits": x, "row": x[1]}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    assert type(loaded["row"]) is torch.Tensor and loaded["row"].requires_grad
    assert loaded["row"].untyped_storage().data_ptr() == loaded["logits"].untyped_storage().data_ptr()
    return loaded["logits"].detach()


def keep_gradient(x, y):
    x.retain_grad()
    x.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    flat_loss(x, y).backward()
    return x.grad


def square_often(x, y):
    x = x.detach()
    for _ in range(40):
        x = (x * x).clamp(max=1)
    return x.amax(-1)


OTHER_USES = {
    "smoothing and weights": lambda x, y: flat_loss(x.clone(), y, label_smoothing=0.1, weight=class_weights()),
    "unknown operator": lambda x, y: x.cumsum(1).mean(),
    "softmax over the batch": lambda x, y: flat_loss(x.log_softmax(0), y),
    "part of each row": lambda x, y: F.cross_entropy(x[:, 0, :100], y[:, 0] % 100),
    "rows of another width": lambda x, y: x.view(WORDS, -1).logsumexp(-1),
    "rows that start midway": lambda x, y: x.view(-1)[7 : 7 + 3 * WORDS].view(3, WORDS).logsumexp(-1),
    "mask": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "list": lambda x, y: torch.cat([x, x * 2]).amax(-1),
    "soft targets": lambda x, y: F.cross_entropy(x.view(-1, WORDS), x.detach().flip(0).view(-1, WORDS).softmax(1)),
    "joined with classes second": lambda x, y: x.transpose(1, 2).log_softmax(1).view(-1)[::97],
    "broadcast": lambda x, y: (x[:1] + x[:, :1]).sum(-1),
    "custom function": lambda x, y: flat_loss(Doubled.apply(x), y),
    "in place": lambda x, y: flat_loss(x.div_(2), y),
    "out": lambda x, y: torch.neg(x.detach() * 2, out=x.detach()) + x.detach(),
    "view in place": change_view,
    "operands in place": change_operands,
    "shape in place": change_shape,
    "data": change_data,
    "numpy": change_through_numpy,
    "asarray": lambda x, y: np.asarray(x.detach().cpu()),
    "tolist": lambda x, y: x[0, :2].tolist(),
    "item": lambda x, y: (x[1, 2, 3].item(), float(f"{x[1, 2, 4]:.3f}")),
    "save": save_and_load,
    "pickle": lambda x, y: pickle.loads(pickle.dumps(x.detach().cpu()[2])),
    "deepcopy": lambda x, y: copy.deepcopy([x.detach(), x.detach()[1]]),
    "data_ptr": lambda x, y: x[1].data_ptr() - x.data_ptr(),
    "dlpack": lambda x, y: torch.from_dlpack(x.detach().cpu()),
    "new tensor": lambda x, y: torch.as_tensor(x.detach(), dtype=torch.float64),
    "subclass": lambda x, y: flat_loss(x.as_subclass(torch.Tensor), y),
    "kept gradient": keep_gradient,
    "long chain": square_often,
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_gives_the_same(name):
    assert_same(run(chunked, OTHER_USES[name])[0], run(F.linear, OTHER_USES[name])[0])


def test_it_prints_as_a_plain_tensor():
    leaves, _ = operands()
    assert str(chunked(*leaves).detach()) == str(F.linear(*leaves).detach())
    assert "grad_fn=<" in str(chunked(*leaves))


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda x, y: x.numpy(), "requires grad"),
        (lambda x, y: copy.deepcopy(x), "graph leaves"),
        (lambda x, y: x[:, 1:].view(-1, WORDS), "view size is not compatible"),
        (lambda x, y: flat_loss(x, y[1:]), "batch.size"),
        (lambda x, y: x.log_softmax(-1).mul_(2), "modified by an inplace operation"),
    ],
)
def test_it_raises_what_a_plain_tensor_raises(use, error):
    for linear in (F.linear, chunked):
        with pytest.raises((RuntimeError, ValueError, TypeError), match=f"{error}|to numpy"):
            run(linear, use)


def test_code_that_reads_its_memory_directly_gets_an_error_with_a_remedy():
    leaves, _ = operands()
    logits, other = chunked(*leaves).detach(), torch.zeros(1, device=DEVICE)
    other.data = logits
    with pytest.raises(RuntimeError, match=r"torch.cat\(\[output\]\)"):
        other + 1
    other.data = torch.cat([logits])
    assert_close(other, F.linear(*leaves))


@pytest.mark.slow
def test_a_compiled_loss_gives_the_same():
    assert_same(run(chunked, torch.compile(flat_loss, backend="aot_eager"))[0], run(F.linear, flat_loss)[0])


def test_it_keeps_its_values_after_the_weights_have_changed():
    leaves, targets = operands()
    logits, expected = chunked(*leaves), F.linear(*leaves)
    flat_loss(logits, targets).backward()
    torch.optim.SGD(leaves, lr=100).step()
    assert_close(logits, expected)
    assert not torch.allclose(logits, F.linear(*leaves))


@pytest.mark.parametrize("name", ["word model", "Hugging Face", "classes second"])
def test_autocast_gives_the_same(name):
    def use(logits, targets):
        assert logits.dtype is torch.bfloat16
        return ROW_WISE[name](logits.float(), targets)

    def autocast():
        return torch.autocast(DEVICE.type, torch.bfloat16)

    assert_same(run(chunked, use, autocast)[0], run(F.linear, use, autocast)[0], tolerance=1e-2)


def test_a_gradient_can_be_differentiated():
    def penalty(linear):
        leaves, targets = operands()
        gradients = torch.autograd.grad(flat_loss(linear(*leaves), targets), leaves, create_graph=True)
        total = sum(gradient.square().sum() for gradient in gradients)
        return total, torch.autograd.grad(total, leaves)

    assert_same(penalty(chunked), penalty(F.linear))


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_frozen_operands_get_no_gradient(trained):
    def freezing(linear):
        return lambda *leaves: linear(*(x if place == trained else x.detach() for place, x in enumerate(leaves)))

    assert_same(run(freezing(chunked), flat_loss)[0], run(freezing(F.linear), flat_loss)[0])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_it_works_in_an_activation_checkpoint(use_reentrant):
    ours, peak = run(lambda *leaves: checkpoint(chunked, *leaves, use_reentrant=use_reentrant), flat_loss)
    assert_same(ours, run(F.linear, flat_loss)[0])
    assert peak < 2 * MAX_BYTES


def test_it_works_while_saved_tensors_are_offloaded_and_under_another_mode():
    (input, weight, bias), targets = operands()
    memory = memory_of(DEVICE, None)
    offloader = Offloader(memory, DEVICE, [weight, bias], working_room=float("inf"))
    with memory.watch(list, measure=True), offloader.active(), FlopCounterMode(display=False):
        before = memory.used()
        loss = flat_loss(chunked(input + 0, weight, bias), targets)
        loss.backward()
    assert offloader.stored_bytes and MAX_BYTES / 2 < memory.peak() - before < 2 * MAX_BYTES
    assert_same((loss, [input.grad, weight.grad, bias.grad]), run(F.linear, flat_loss)[0])


def test_the_store_goes_with_the_last_tensor_that_needs_it(monkeypatch):
    stores = weakref.WeakSet()
    store_for = rows.store_for

    def remembered_store(device):
        stores.add(store := store_for(device))
        return store

    monkeypatch.setattr(rows, "store_for", remembered_store)
    leaves, targets = operands()
    scores = chunked(*leaves).log_softmax(-1)
    flat_loss(scores, targets).backward()
    assert stores
    del scores
    assert not stores


def test_a_small_output_is_a_plain_tensor():
    leaves, _ = operands()
    assert type(linear_in_chunks(*leaves, WHOLE_BYTES)) is torch.Tensor
