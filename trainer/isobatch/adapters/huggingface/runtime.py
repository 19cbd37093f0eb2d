"""Makes the core's `Splitter` for a `Trainer`, and runs the trainer's code on a micro-batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments
from transformers.utils.import_utils import enable_tf32, is_torch_tf32_available

from isobatch.adapters.huggingface import _compat
from isobatch.adapters.huggingface.one_process import one_process
from isobatch.adapters.huggingface.step_records import StepRecords, own_attributes
from isobatch.advice import Advice
from isobatch.batches import containers
from isobatch.distributed import Ranks
from isobatch.options import SplitOptions
from isobatch.patching import replaced
from isobatch.runtime import Runtime, StepOwner
from isobatch.splitter import Splitter

_ADVICE = Advice(
    between_updates="the on_step_end of a TrainerCallback",
    mergeable_log="compute it in compute_metrics",
    bf16="bf16=True in TrainingArguments",
    tf32="tf32=True",
)


class TrainerRun:
    """Holds the splitter of one call of `train`, or of one evaluation outside it. The model must be on its device."""

    def __init__(self, trainer: Any, options: SplitOptions, ranks: Ranks, is_training: bool) -> None:
        self.trainer = trainer
        self.records = StepRecords(trainer)
        self.models = _models_of(trainer)
        self._is_autocast_off = False
        module = trainer.model if len(self.models) == 1 else nn.ModuleDict(self.models)
        ranks.copy_from_first([*module.parameters(), *module.buffers()])
        runtime = Runtime(
            device=_with_index(trainer.args.device),
            bits=_bits(trainer),
            ranks=ranks,
            optimizers=[trainer.optimizer.optimizer] if is_training else [],
            schedulers=lambda: [trainer.lr_scheduler] if is_training else [],
            scaler=trainer.accelerator.scaler,
            without_autocast=partial(replaced, self, "_is_autocast_off", True),
            capture_logs=self.records.capturing,
            log=self.records.write,
            advice=_ADVICE,
            step_owner=StepOwner("trainer", trainer, partial(own_attributes, trainer)),
        )
        self.splitter = Splitter(module, runtime, replace(options, hides_ranks=ranks.size > 1))
        self.splitter.engine.use_seed(trainer.args.seed)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Run the trainer's code on one micro-batch in the block."""
        accelerator = self.trainer.accelerator
        with ExitStack() as stack:
            stack.enter_context(one_process(accelerator, as_first=True))
            stack.enter_context(self.records.holding_back())
            if self._is_autocast_off:
                stack.enter_context(_compat.without_autocast(self.models.values()))
                stack.enter_context(replaced(accelerator, "native_amp", False))
            yield


def on_host(data: Any) -> Any:
    """Return a batch or an output with its tensors in the host's memory."""
    return containers.map_tensors(data, torch.Tensor.cpu)


def undo_automatic_tf32(args: TrainingArguments) -> None:
    """Turn off the TF32 that `torch_compile` has turned on unasked, since it does so only on GPUs that have it."""
    if args.torch_compile and args.tf32 is None and is_torch_tf32_available():
        enable_tf32(False)


def _models_of(trainer: Any) -> dict[str, nn.Module]:
    """Return the model and the trainer's other modules, such as a teacher, which must be cut and audited with it."""
    inside_model = set(trainer.model.modules())
    others = {name: value for name, value in own_attributes(trainer).items() if isinstance(value, nn.Module)}
    return {"model": trainer.model} | {f"{name}_": each for name, each in others.items() if each not in inside_model}


def _bits(trainer: Any) -> int:
    """Return the precision of the narrowest arithmetic, since a model may be loaded in 16 bits with no autocast."""
    if trainer.accelerator.native_amp:
        return 16
    sizes = [8 * each.dtype.itemsize for each in trainer.model.parameters() if each.is_floating_point()]
    return max(16, min(sizes, default=32))


def _with_index(device: torch.device) -> torch.device:
    is_unnumbered = device.type == "cuda" and device.index is None
    if is_unnumbered:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
