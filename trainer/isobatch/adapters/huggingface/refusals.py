"""Refuses the settings of a `Trainer` under which a result would depend on the machine, or a batch cannot be cut."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import Trainer

from isobatch.errors import UsageError

_PLAIN_PROCESSES = ("NO", "MULTI_CPU", "MULTI_GPU")
_WHOLE_MODEL = "isobatch needs the whole model on each device, and cuts the batch to fit beside it."
_IF_TOO_LARGE = "If the model does not fit, train a part of it with LoRA, or use a device with more memory."


def refuse_unsupported(trainer: Trainer) -> None:
    """Raise `UsageError` if the trainer uses something that cannot give the whole batch's result on every machine."""
    for find in (_sharded_model, _steps_in_backward, _other_arithmetic, _own_batching):
        if message := next(find(trainer), None):
            raise UsageError(message)


def _sharded_model(trainer: Trainer) -> Iterator[str]:
    args = trainer.args
    state = trainer.accelerator.state
    parallelism = args.parallelism_config or trainer.accelerator.parallelism_config
    model: Any = trainer.model
    if args.deepspeed or trainer.is_deepspeed_enabled:
        remedy = "Remove `deepspeed` from TrainingArguments and from Accelerate's config."
        yield f"DeepSpeed shards the gradients in a backward pass of its own. {_WHOLE_MODEL} {remedy} {_IF_TOO_LARGE}"
    if args.fsdp or trainer.is_fsdp_enabled:
        remedy = "Remove `fsdp` from TrainingArguments and from Accelerate's config."
        yield f"FSDP shards the model over the devices. {_WHOLE_MODEL} {remedy} {_IF_TOO_LARGE}"
    is_loaded_in_shards = getattr(model, "is_distributed_loading_by_transformers", False)
    if is_loaded_in_shards or (getattr(model, "tp_size", None) or 1) > 1 or _is_model_parallel(parallelism):
        remedy = (
            "Remove `parallelism_config` from TrainingArguments, and `tp_plan` or `distributed_config` from the model."
        )
        yield f"Tensor, context and sequence parallelism spread one example over devices. {_WHOLE_MODEL} {remedy}"
    if trainer.is_model_parallel or {"cpu", "disk"} & _placements(model) - {args.device.type}:
        yield f"`device_map` has spread the model over devices. {_WHOLE_MODEL} Load it without `device_map`."
    if state.distributed_type.name not in _PLAIN_PROCESSES or args.device.type not in ("cpu", "cuda"):
        yield f"isobatch runs on CPUs and CUDA GPUs, but the Trainer uses {args.device.type}. Set use_cpu=True."


def _steps_in_backward(trainer: Trainer) -> Iterator[str]:
    name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if trainer.optimizer is not None:
        name = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    elif trainer.optimizer_cls_and_kwargs is not None:
        name = trainer.optimizer_cls_and_kwargs[0].__name__
    if any(word in name.lower() for word in ("lomo", "layerwise")):
        yield (
            f"The optimizer {name} changes the weights during the backward pass, so a batch cannot be run in parts. "
            'Use one that steps afterwards, such as optim="adamw_torch", "adafactor" or "galore_adamw".'
        )


def _other_arithmetic(trainer: Trainer) -> Iterator[str]:
    accelerator = trainer.accelerator
    precision = accelerator.mixed_precision
    model: Any = trainer.model
    if precision == "fp8":
        yield "fp8 scales each pass by its largest values, which depend on how the batch is cut. Use bf16=True."
    if precision != "no" and not accelerator.native_amp:
        yield (
            f"Accelerate ignores {precision}=True on this device ({accelerator.device.type}), so the result would "
            "depend on the machine. Use bf16=True, which works on CPUs too, leave it out, or run only on GPUs."
        )
    if trainer.args.world_size > 1 and any(isinstance(each, nn.SyncBatchNorm) for each in model.modules()):
        yield (
            "SyncBatchNorm needs every rank to run the same micro-batches. Use plain BatchNorm, which already takes "
            "its statistics over the whole notional batch, on all ranks."
        )


def _own_batching(trainer: Trainer) -> Iterator[str]:
    args = trainer.args
    if getattr(args, "steps_per_generation", None) is not None:
        yield (
            f"{type(trainer).__name__} samples its own training data, in batches whose size follows from the number "
            "of devices, so its result would depend on the machine. Run it without isobatch: in a sweep file, leave "
            "out `replace_trainer`."
        )
    if getattr(args, "activation_offloading", False):
        yield (
            "activation_offloading expects one forward and one backward pass for each step. Leave it out: isobatch "
            "offloads activations itself when no cut of the batch fits."
        )


def _is_model_parallel(config: object) -> bool:
    return any((getattr(config, size, None) or 1) > 1 for size in ("tp_size", "cp_size", "sp_size", "dp_shard_size"))


def _placements(model: nn.Module) -> set[object]:
    return set((getattr(model, "hf_device_map", None) or {}).values())
