"""Patches wandb, torch and Lightning, and installs isobatch's hook, if and when the program imports them."""

from __future__ import annotations

import atexit
import os
import sys
from importlib import import_module
from importlib.util import find_spec

TYPE_CHECKING = False  # Every Python that a program starts imports this module, and `typing` is slow to import.
if TYPE_CHECKING:
    from typing import Any

_PATCHES = {
    "wandb": "patches.wandb:patch_wandb",
    "isobatch.trainer": "lightning.program_hook:install",
    "isobatch.adapters.plain.loop": "plain.program_hook:install",
    "torch.jit": "patches.torch:patch_jit",
    "torch.optim.optimizer": "patches.torch:patch_optimizer",
    "torch.serialization": "patches.torch:patch_serialization",
    "torch.utils.tensorboard.writer": "patches.tensorboard:patch_writer",
    "tensorboardX.writer": "patches.tensorboard:patch_writer",
    "lightning.fabric.loggers.tensorboard": "patches.tensorboard:patch_fabric_logger",
    "lightning_fabric.loggers.tensorboard": "patches.tensorboard:patch_fabric_logger",
    "lightning.fabric.plugins.io.torch_io": "patches.lightning:patch_checkpoint_io",
    "lightning_fabric.plugins.io.torch_io": "patches.lightning:patch_checkpoint_io",
    "lightning.pytorch.callbacks.model_checkpoint": "patches.lightning:patch_model_checkpoint",
    "pytorch_lightning.callbacks.model_checkpoint": "patches.lightning:patch_model_checkpoint",
    "lightning.pytorch.loggers.csv_logs": "patches.lightning:patch_file_logger",
    "lightning.pytorch.loggers.tensorboard": "patches.lightning:patch_file_logger",
    "pytorch_lightning.loggers.csv_logs": "patches.lightning:patch_file_logger",
    "pytorch_lightning.loggers.tensorboard": "patches.lightning:patch_file_logger",
}
"""The function under `isosweep.script` that is called with each of these modules, once that is imported."""
_REPLACING_PATCHES = {
    "lightning.pytorch.trainer.trainer": "lightning.trainer_replacement:patch_trainer",
    "pytorch_lightning.trainer.trainer": "lightning.trainer_replacement:patch_trainer",
    "lightning.pytorch.cli": "patches.lightning:patch_cli",
    "pytorch_lightning.cli": "patches.lightning:patch_cli",
    "transformers.trainer": "huggingface.trainer_patch:patch_trainer",
    "transformers.integrations.integration_utils": "huggingface.metric_reporter:patch_integrations",
    "transformers.training_args": "huggingface.folders:patch_training_arguments",
    "transformers.trainer_utils": "huggingface.folders:patch_trainer_utils",
    "transformers.modeling_utils": "huggingface.folders:patch_models",
    "transformers.tokenization_utils_base": "huggingface.folders:patch_tokenizers",
    "transformers.tokenization_utils_tokenizers": "huggingface.folders:patch_saving",
    "transformers.configuration_utils": "huggingface.folders:patch_configuration",
    "transformers.generation.configuration_utils": "huggingface.folders:patch_saving",
    "transformers.feature_extraction_utils": "huggingface.folders:patch_saving",
    "transformers.image_processing_base": "huggingface.folders:patch_saving",
    "transformers.processing_utils": "huggingface.folders:patch_saving",
    "peft.peft_model": "huggingface.folders:patch_saving",
    "accelerate.accelerator": "huggingface.accelerate_folders:patch_accelerator",
    "shutil": "huggingface.shutil_patch:patch_shutil",
    "safetensors": "huggingface.folders:patch_safetensors",
    "safetensors.torch": "huggingface.folders:patch_safetensors_for_torch",
    "torch.nn.modules.module": "plain.activation:patch_modules",
    "torch.optim": "plain.activation:patch_optimizers",
    "lightning.pytorch.core.module": "plain.activation:patch_lightning_module",
    "pytorch_lightning.core.module": "plain.activation:patch_lightning_module",
    "lightning.pytorch.strategies.strategy": "plain.activation:patch_lightning_strategy",
    "pytorch_lightning.strategies.strategy": "plain.activation:patch_lightning_strategy",
    "transformers.trainer_callback": "plain.activation:patch_hugging_face_callbacks",
    "numpy.random": "patches.defaults:set_defaults",
    "random": "patches.defaults:set_defaults",
    "torch": "patches.defaults:set_defaults",
}
"""The further patches under `training.replace_trainer`."""
REPLACE_TRAINER = "ISOSWEEP_REPLACE_TRAINER"
"""The environment variable that is set under `training.replace_trainer`."""
METRIC_PATTERN = "ISOSWEEP_METRIC_PATTERN"
"""The environment variable that holds `metric.pattern`, if the sweep has one."""
UNDER_WRAPPER = "ISOSWEEP_UNDER_WRAPPER"
"""The environment variable that is set if the trial's command is not Python itself."""


def install() -> None:
    """Patch the libraries that are already imported, and the others when they are. Outside a trial, do nothing."""
    if "ISOSWEEP_TRIAL" not in os.environ:
        return
    sys.meta_path.insert(0, _PatchingFinder())
    if REPLACE_TRAINER in os.environ:
        if find_spec("lightning") is not None:
            aliases = import_module("isosweep.script.patches.lightning_alias")
            sys.meta_path.insert(0, aliases.AliasImporter(aliases.TO_LIGHTNING))
        if find_spec("rich") is not None:
            import_module("rich.style")  # It draws from `random` as it is imported, which a warm start has behind it.
        _PATCHES.update(_REPLACING_PATCHES)
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])
    atexit.register(_report_exception)
    if METRIC_PATTERN in os.environ:
        import_module("isosweep.script.patches.printing").patch_streams(os.environ[METRIC_PATTERN])
    if UNDER_WRAPPER in os.environ:
        _report_exit_status()


def _report_exception() -> None:
    """Send the trial the exception that ends this Python, if one does."""
    if error := getattr(sys, "last_value", None):
        connection = import_module("isosweep.script.connection")
        connection.call_trial_from_any_rank("raised", error=connection.describe_error(error), pid=os.getpid())


def _report_exit_status() -> None:
    """Tell the trial how this Python ends. A wrapper loses that if it pipes the output, or signals its own group."""
    original_exit = sys.exit
    statuses = [0]

    def recording_exit(status: Any = None) -> Any:
        statuses.append(status if isinstance(status, int) else int(status is not None))
        original_exit(status)

    def report() -> None:
        has_raised = hasattr(sys, "last_value")
        status = 1 if has_raised else statuses[-1] % 256
        connection = import_module("isosweep.script.connection")
        connection.call_trial("exiting", status=status, pid=os.getpid(), has_raised=has_raised)

    sys.exit = recording_exit
    atexit.register(report)


def _patch(module: Any) -> None:
    name, function = _PATCHES[module.__name__].split(":")
    getattr(import_module(f"isosweep.script.{name}"), function)(module)


class _PatchingFinder:
    """Lets the usual finders find a module, and patches it once it has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.origin is not None:  # A folder of runs named wandb is no library.
            original_exec_module = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                original_exec_module(module)
                if module.__name__ == name:
                    _patch(module)

            spec.loader.exec_module = exec_module
        return spec
