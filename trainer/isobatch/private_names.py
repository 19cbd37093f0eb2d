"""Lists the private names on which the trainer's `_compat` modules rely, and finds out whether a library has lost one.

It imports no library until it is asked, and none of those modules, since a lost name may keep them from loading.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from isobatch.errors import UsageError
from isobatch.versions import LOWEST, TESTED, why_too_old

Names = Mapping[str, str]
"""Has the names that each owner must have, between spaces. An owner is `module:attribute`, or `module:Class()` for
names that are set on the class's instances. A mapping must have them as keys.
"""

_LOOPS = "lightning.pytorch.loops"
_CONNECTORS = "lightning.pytorch.trainer.connectors"
NAMES: Names = {
    "torch": "_disable_dynamo _foreach_norm",
    "torch:_C": (
        "DisableTorchFunction DispatchKeySet _ExcludeDispatchKeyGuard _IncludeDispatchKeyGuard "
        "_DisableTorchDispatch _SetExcludeDispatchKeyGuard _current_graph_task_id _dispatch_get_all_op_names "
        "_dispatch_has_backend_fallback _dispatch_has_kernel_for_dispatch_key _has_storage "
        "_is_fwd_grad_enabled _parse_dispatch_key _set_storage_data_ptr_access_error_msg _storage_Use_Count"
    ),
    "torch:_C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy get_eval_frame_callback set_code_exec_strategy",
    "torch._guards": "detect_fake_mode",
    "torch:_C._autograd": "_top_saved_tensors_default_hooks",
    "torch:_C._functions.AccumulateGrad": "_sequence_nr _set_sequence_nr",
    "torch:_C._functorch": "peek_interpreter_stack",
    "torch.autograd": "_engine_run_backward",
    "torch:ops.aten": "_softmax_backward_data",
    "torch:ops.aten.add.Tensor": "_schema",
    "torch:Tensor": "_backward_hooks _make_wrapper_subclass _values _version",
    "torch:UntypedStorage": "_cdata _new_shared",
    "torch.amp:GradScaler()": "_growth_tracker",
    "torch.distributed:ProcessGroup": "_register_backend _set_default_backend",
    "torch.distributed:ProcessGroupGloo._Options": "_devices _threads",
    "torch.nn:Module": "_call_impl _compiled_call_impl",
    "torch.nn:Module()": (
        "_backward_hooks _backward_pre_hooks _buffers _forward_hooks _forward_pre_hooks _modules "
        "_non_persistent_buffers_set _parameters"
    ),
    "torch.nn:RNNBase()": "_flat_weight_refs _flat_weights _flat_weights_names",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.module": (
        "_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks _global_forward_pre_hooks"
    ),
    "torch.nn.utils.prune:BasePruningMethod()": "_tensor_name",
    "torch.optim.lr_scheduler:LambdaLR()": "lr_lambdas",
    "torch.overrides": "_get_current_function_mode _pop_mode_temporarily",
    "torch.utils._python_dispatch": "_get_current_dispatch_mode TorchDispatchMode",
    "torch.utils.data._utils.pin_memory": "pin_memory",
    "torchmetrics:Metric": "_reduce_states",
    "torchmetrics:Metric()": "_computed _forward_cache _reductions _update_count",
    "lightning.fabric.utilities.data": "_set_sampler_epoch",
    "lightning.fabric.utilities.distributed": "_all_gather_ddp_if_available _sync_ddp _sync_ddp_if_available",
    "lightning.pytorch:LightningModule": "_on_before_batch_transfer",
    "lightning.pytorch:LightningModule()": "_current_fx_name _hparams _trainer",
    "lightning.pytorch:Trainer()": "_accelerator_connector _checkpoint_connector _logger_connector _signal_connector",
    "lightning.pytorch.callbacks:StochasticWeightAveraging()": "_accumulate_grad_batches",
    "lightning.pytorch.trainer.call": "_call_callback_hooks _call_lightning_module_hook",
    "lightning.pytorch.utilities:CombinedLoader()": "_mode",
    "lightning.pytorch.utilities.combined_loader": "_shutdown_workers_and_reset_iterator",
    "lightning.pytorch.utilities.model_helpers": "is_overridden",
    "lightning.pytorch.utilities.signature_utils": "is_param_in_hook_signature",
    f"{_LOOPS}.loop:_Loop": "load_state_dict restarting",
    f"{_LOOPS}:_EvaluationLoop": "_should_reload_val_dl setup_data",
    f"{_LOOPS}:_EvaluationLoop()": "_combined_loader",
    f"{_LOOPS}:_FitLoop": "_should_reload_train_dl setup_data",
    f"{_LOOPS}:_FitLoop()": "_combined_loader _data_fetcher _skip_backward epoch_loop epoch_progress",
    f"{_LOOPS}:_TrainingEpochLoop": "_should_check_val_fx advance on_run_start reset",
    f"{_LOOPS}.training_epoch_loop": "_TrainingEpochLoop",
    f"{_LOOPS}.fetchers:_DataFetcher()": "done fetched length",
    f"{_LOOPS}:_TrainingEpochLoop()": "_results batch_progress val_loop",
    f"{_CONNECTORS}.accelerator_connector:_AcceleratorConnector()": "use_distributed_sampler",
    f"{_CONNECTORS}.checkpoint_connector:_CheckpointConnector": (
        "dump_checkpoint restore_callbacks restore_datamodule restore_model restore_optimizers_and_schedulers "
        "restore_precision_plugin_state"
    ),
    f"{_CONNECTORS}.checkpoint_connector:_CheckpointConnector()": "_loaded_checkpoint",
    f"{_CONNECTORS}.logger_connector:_LoggerConnector()": "_callback_metrics",
    f"{_CONNECTORS}.logger_connector.result:_ResultMetric()": "cumulated_batch_size has_reset is_tensor meta value",
    f"{_CONNECTORS}.signal_connector:_SignalConnector": "register_signal_handlers",
}
TORCH_ONLY = ("torch",)
"""The libraries whose names the core needs, and so a plain loop."""
WITH_LIGHTNING = ("torch", "lightning", "torchmetrics")
"""The libraries whose names `isobatch.Trainer` needs."""


@cache
def require_supported_libraries(libraries: tuple[str, ...] = WITH_LIGHTNING) -> None:
    """Raise `UsageError` if one of these libraries is too old, or lacks a name that the trainer needs."""
    if problems := library_problems(libraries):
        raise UsageError(" ".join(problems))


def library_problems(libraries: tuple[str, ...] = WITH_LIGHTNING) -> list[str]:
    """Import these libraries and no others, and return a message for each with which the trainer cannot work."""
    too_old = [why_too_old(package, import_module(package).__version__) for package in libraries if package in LOWEST]
    if any(too_old):
        return [message for message in too_old if message]
    missing = missing_names({path: names for path, names in NAMES.items() if _library_of(path) in libraries})
    if not import_module("torch.distributed").is_available():  # Such a build runs only one rank.
        missing = [path for path in missing if not path.startswith("torch.distributed.")]
    return explain(missing, "isobatch's trainer cannot run", TESTED)


def missing_names(names: Names = NAMES) -> list[str]:
    """Import the owners of these names, and return the dotted path of each name that has gone."""
    missing = []
    for path, listed in names.items():
        owner_path = path.removesuffix("()")
        has_name = _uses_name if path.endswith("()") else _has_name
        try:
            owner = pkgutil.resolve_name(owner_path if ":" in owner_path else f"{owner_path}:")
        except (ImportError, AttributeError):
            missing.append(owner_path)
        else:
            missing += [f"{owner_path}.{name}" for name in listed.split() if not has_name(owner, name)]
    return [path.replace(":", ".") for path in dict.fromkeys(missing)]


def explain(missing: list[str], consequence: str, tested: Mapping[str, str]) -> list[str]:
    """Return a message for each library that lacks any of these names. `tested` has a version that has them."""
    messages = []
    for library, version in tested.items():
        if own := [path for path in missing if _library_of(path) == library]:
            messages.append(
                f"{library} {import_module(library).__version__} has no {', '.join(own)}, so {consequence}. Upgrade "
                f"isosweep, or install {library} {version}, with which this release was tested."
            )
    return messages


def _library_of(path: str) -> str:
    return path.replace(":", ".").partition(".")[0]


def _has_name(owner: object, name: str) -> bool:
    return name in owner if isinstance(owner, Mapping) else hasattr(owner, name)


def _uses_name(owner: type, name: str) -> bool:
    """Return whether a method of the class mentions the attribute. Making an instance could have side effects."""
    members: list[Any] = [member for base in owner.__mro__ for member in vars(base).values()]
    for member in members:
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if inspect.isfunction(function) and inspect.isfunction(original := inspect.unwrap(function)):
            code = original.__code__
            if name in code.co_names or name in code.co_consts:
                return True
    return False
