"""Defines unedited training loops, and measures their memory without the product's own counter."""

import weakref
from contextlib import ExitStack

import torch
from torch import nn
from torch.autograd import grad
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isobatch.calls.splitter import CallSplitter
from isobatch.options import SplitOptions


class Loop:
    """Holds models, and a `step` that trains them for one update."""

    def make_models(self):
        raise NotImplementedError

    def __init__(self):
        torch.manual_seed(0)
        self.models = nn.ModuleList(self.make_models())
        self.optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in self.models]
        self.start = weights_of(self.models)

    def update(self):
        return weights_of(self.models) - self.start


class WordModel(nn.Module):
    """Is time-first, carries a hidden state, and returns flattened log-probabilities."""

    def __init__(self, words, width, dropout):
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.encoder = nn.Embedding(words, width)
        self.rnn = nn.LSTM(width, width, 2, dropout=dropout)
        self.decoder = nn.Linear(width, words)

    def forward(self, tokens, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(tokens)), hidden)
        logits = self.decoder(self.drop(output))
        return functional.log_softmax(logits.view(-1, logits.shape[-1]), dim=1), hidden


class WordLoop(Loop):
    words, width, length, rows, dropout = 600, 24, 12, 64, 0.0
    hidden = None

    def make_models(self):
        return [WordModel(self.words, self.width, self.dropout)]

    def step(self):
        tokens = torch.randint(self.words, (self.length + 1, self.rows))
        self.models[0].zero_grad()
        hidden = self.hidden and tuple(each.detach() for each in self.hidden)
        self.output, self.hidden = self.models[0](tokens[:-1], hidden)
        nn.NLLLoss()(self.output, tokens[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(self.models.parameters(), 0.25)
        self.optimizers[0].step()


class BatchNormLoop(Loop):
    def make_models(self):
        blocks = [(nn.Conv2d(6 if index else 3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()) for index in range(6)]
        layers = [layer for block in blocks for layer in block]
        return [nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5))]

    def step(self):
        images, labels = torch.randn(32, 3, 16, 16), torch.randint(5, (32,))
        self.optimizers[0].zero_grad()
        functional.cross_entropy(self.models[0](images), labels).backward()
        self.optimizers[0].step()


class WassersteinLoop(Loop):
    def make_models(self):
        generator = nn.Sequential(
            *(nn.Linear(8, 8 * 8 * 8), nn.Unflatten(1, (8, 8, 8)), nn.GroupNorm(2, 8), nn.SiLU()),
            *(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 1, 3, padding=1)),
        )
        critic = nn.Sequential(
            *(nn.Conv2d(1, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(1, 8), nn.SiLU()),
            *(nn.Conv2d(8, 8, 4, 2, 1), nn.SiLU(), nn.Flatten(), nn.Linear(8 * 8 * 8, 1)),
        )
        return [generator, critic]

    def step(self):
        generator, critic = self.models
        real = torch.randn(48, 1, 16, 16)
        fake = generator(torch.randn(48, 8))
        share = torch.rand(48, 1, 1, 1)
        between = (share * real + (1 - share) * fake.detach()).requires_grad_()
        (slope,) = grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        self.optimizers[1].zero_grad()
        (critic(fake.detach()).mean() - critic(real).mean() + penalty).backward()
        self.optimizers[1].step()
        self.optimizers[0].zero_grad()
        (-critic(fake).mean()).backward()
        self.optimizers[0].step()


def weights_of(module):
    return torch.cat([each.detach().double().flatten() for each in module.state_dict().values()])


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def train(loop, updates=2, **options):
    """Run the loop with its calls intercepted, and return the splitter."""
    splitter = CallSplitter(SplitOptions(**options))
    with ExitStack() as stack:
        stack.callback(splitter.close)
        stack.enter_context(register_optimizer_step_post_hook(lambda optimizer, *_: splitter.count_update(optimizer)))
        stack.enter_context(splitter.intercepting(loop.models.modules()))
        for _ in range(updates):
            loop.step()
    return splitter


def train_plainly(loop, updates=2):
    for _ in range(updates):
        loop.step()
    return loop


class PeakMemory(TorchDispatchMode):
    """Finds the most bytes that the tensors made in a block, and a module's weights, have taken at once."""

    def __init__(self, module):
        super().__init__()
        self.peak = self.live = sum(each.nbytes for each in module.state_dict().values())
        self._storages = {id(each.untyped_storage()): each for each in module.state_dict().values()}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(each is not torch.Tensor and each is not nn.Parameter for each in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and id(storage := tensor.untyped_storage()) not in self._storages:
                self._add(id(storage), storage.nbytes(), storage)
        return result

    def _add(self, key, size, storage):
        def remove(_):
            del self._storages[key]
            self.live -= size

        self._storages[key] = weakref.ref(storage, remove)
        self.live += size
        self.peak = max(self.peak, self.live)
