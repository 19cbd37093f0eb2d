"""Tries the trainer on this process's GPU with a small transformer, for `sweep doctor --gpu-check`."""

import gc
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from isobatch.units import format_bytes
from isosweep.trial.messages import Channel, TaskResult

_Result = tuple[Literal["pass", "FAIL", "skipped", "measured"], str]

_ROWS = 32
_STEPS = 4
_TOKENS = 256
_TIMED_UPDATES = 24
_WARM_UP_UPDATES = 4
_TOLERANCES = {"32-true": 1e-3, "16-mixed": 5e-2, "bf16-mixed": 5e-2, "64-true": 1e-6}
"""How far two runs' changes to the weights may differ, relative to their norm."""
_FULL_SIZE_BYTES = 3 * 2**30
"""The memory that a GPU needs for the full model. A smaller GPU gets a much smaller one."""


class _Transformer(LightningModule):
    """Predicts a token at each position, with dropout."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        width = _width()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
        self.net = nn.Sequential(
            nn.Embedding(_TOKENS, width), nn.TransformerEncoder(layer, 4), nn.Linear(width, _TOKENS)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        tokens, labels = batch
        return cross_entropy(self.net(tokens).flatten(0, 1), labels.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def run(_: None, channel: Channel) -> None:
    """Run every check, and send the table. One that raises an error fails, and the others still run."""
    warnings.simplefilter("ignore")
    for name in ("isobatch", "lightning.pytorch", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    checks: dict[str, Callable[[], _Result]] = {"Out of memory, then replay": _replay}
    checks |= {f"Two splits in {precision}": partial(_two_splits, precision) for precision in _TOLERANCES}
    checks |= {"Resume at another split": _resume, "Speed against a plain loop": _speed}
    rows = []
    for name, check in checks.items():
        try:
            result, detail = check()
        except Exception as error:
            result, detail = "FAIL", " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())[:300]
        rows.append({"check": name, "result": result, "detail": detail})
        gc.collect()

    card = torch.cuda.get_device_properties(0)
    gpu = f"{card.name}, {format_bytes(card.total_memory)}, capability {card.major}.{card.minor}"
    gpu += f", CUDA {torch.version.cuda}"
    lines = [gpu, "", "| Check | Result | Detail |", "|---|---|---|"]
    lines += [f"| {' | '.join(row.values())} |" for row in rows]
    passed = all(row["result"] != "FAIL" for row in rows)
    channel.send(TaskResult({"gpu": gpu, "checks": rows}, "\n".join(lines), passed))


def _replay() -> _Result:
    """Lower the allocator's limit after the first update, so that the second really runs out of memory."""
    micro_batches = []

    def lower_limit(trainer: isobatch.Trainer, *_: Any) -> None:
        micro_batches.append(trainer.stats.micro_batches)
        if trainer.global_step == 1:
            trainer.memory_limit = (torch.cuda.memory_allocated() + torch.cuda.max_memory_allocated()) // 2

    undisturbed = _train(2)
    torch.cuda.reset_peak_memory_stats()
    replayed = _train(2, LambdaCallback(on_train_batch_end=lower_limit), max_micro_batch=_ROWS)
    before, after = micro_batches
    if after <= before:
        return "FAIL", "the limit did not make the update run out of memory"
    result, detail = _compare(undisturbed, replayed, "32-true")
    return result, f"from {before} to {after} micro-batches; {detail}"


def _two_splits(precision: str) -> _Result:
    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "skipped", "this GPU has no bf16"
    whole = _train(1, precision=precision)
    return _compare(whole, _train(1, precision=precision, max_micro_batch=7), precision)


def _resume() -> _Result:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "resume.ckpt"
        resume = isobatch.ExactResume(seed=0)

        def save(trainer: isobatch.Trainer, *_: Any) -> None:
            if trainer.global_step == 2:
                resume.save(trainer, path)

        undisturbed = _train(4, resume, LambdaCallback(on_train_batch_start=save))
        resumed = _train(4, isobatch.ExactResume(seed=0, checkpoint=path), accumulation_steps=_STEPS)
    return _compare(undisturbed, resumed, "32-true")


def _speed() -> _Result:
    """Time the trainer's updates and those of a hand-written accumulation loop, with the same micro-batches."""
    ended_at: list[float] = []
    timer = LambdaCallback(on_before_zero_grad=lambda *_: ended_at.append(time.perf_counter()))
    _train(_TIMED_UPDATES, timer, accumulation_steps=_STEPS, randomness="keyed")
    ours = _median_interval(ended_at)

    ended_at.clear()
    module = _Transformer().cuda()
    optimizer = module.configure_optimizers()
    for tokens, labels in _loader(_TIMED_UPDATES):
        optimizer.zero_grad()
        for part in zip(tokens.chunk(_STEPS), labels.chunk(_STEPS), strict=True):
            (module.training_step([tensor.cuda() for tensor in part]) / _STEPS).backward()
        torch.cuda.synchronize()
        ended_at.append(time.perf_counter())
        optimizer.step()
    plain = _median_interval(ended_at)
    return "measured", f"{1000 * ours:.1f} ms an update against {1000 * plain:.1f} ms: {ours / plain:.2f} times as long"


def _train(updates: int, *callbacks: Callback, **options: Any) -> Tensor:
    """Train a new model, and return by how much each weight has changed."""
    module = _Transformer()
    initial = nn.utils.parameters_to_vector(module.parameters()).detach().double()
    trainer = isobatch.Trainer(
        accelerator="cuda",
        devices=1,
        max_steps=updates,
        callbacks=list(callbacks),
        plugins=[LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **({"randomness": "exact"} | options),  # type: ignore[arg-type]
    )
    trainer.fit(module, _loader(updates))
    return nn.utils.parameters_to_vector(module.parameters()).detach().double().cpu() - initial


def _compare(reference: Tensor, other: Tensor, precision: str) -> _Result:
    difference = float((reference - other).norm() / reference.norm())
    tolerance = _TOLERANCES[precision]
    detail = f"the weights' changes differ by {difference:.1e}, and may by {tolerance:.0e}"
    return ("pass" if difference <= tolerance else "FAIL"), detail


def _loader(updates: int) -> DataLoader[Any]:
    shape = (2, updates * _ROWS, _width() // 2)
    return DataLoader(TensorDataset(*torch.randint(_TOKENS, shape, generator=torch.Generator().manual_seed(0))), _ROWS)


def _width() -> int:
    return 512 if torch.cuda.get_device_properties(0).total_memory >= _FULL_SIZE_BYTES else 32


def _median_interval(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(times[_WARM_UP_UPDATES:]))
