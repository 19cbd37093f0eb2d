"""Defines `training.trainer`: the arguments of Lightning's `Trainer` that a sweep file may give to a recipe."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, field_validator

from isosweep.sweepfile.fields import Count, Number, Section, Value, validation_error

_LIGHTNING_CALLBACKS = "lightning.pytorch.callbacks"
_ADVICE_BY_OWNED_ARGUMENTS = {
    ("max_epochs", "min_epochs", "max_steps", "min_steps"): "Set training.budget, as in {epochs: 10}.",
    ("max_time",): "Set limits.trial_time.",
    ("accumulate_grad_batches",): "Give the loader the whole batch, and each machine cuts it to fit.",
    ("val_check_interval", "check_val_every_n_epoch"): "Set training.validations.",
    ("precision",): "Set training.precision.",
    ("devices", "accelerator", "strategy", "num_nodes", "plugins"): "Set training.devices, or the agent's --devices.",
    ("use_distributed_sampler", "sync_batchnorm"): "Remove it: any number of devices gives the result of one.",
    ("logger", "default_root_dir", "enable_checkpointing"): "Remove it: trials log to W&B and save checkpoints anyway.",
}
"""What to do in place of each of Lightning's arguments that the sweep sets."""

_NonNegative = Annotated[Number, Field(ge=0)]


class ClassSpec(Section):
    """Names a class and its arguments, as a LightningCLI config does."""

    class_path: str = Field(description="The class, as package.module.Class or as the name of a Lightning callback.")
    init_args: dict[str, Value] = Field(default_factory=dict)

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        """Accept a bare class path."""
        return {"class_path": values} if isinstance(values, str) else values

    @field_validator("class_path")
    @classmethod
    def _check_class_path(cls, path: str) -> str:
        path = path.replace(":", ".")
        if not all(part.isidentifier() for part in path.split(".")):
            raise validation_error(f"{path!r} is not a class path. Write one as {_LIGHTNING_CALLBACKS}.EarlyStopping.")
        if path.startswith("pytorch_lightning."):
            raise validation_error("a recipe is built on `lightning`. Begin this with lightning.pytorch instead.")
        return path if "." in path else f"{_LIGHTNING_CALLBACKS}.{path}"


class TrainerArguments(Section):
    """Holds arguments of Lightning's `Trainer`, with Lightning's names and meanings."""

    gradient_clip_val: _NonNegative | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    callbacks: list[ClassSpec] = Field(default_factory=list)
    limit_train_batches: Annotated[Number, Field(gt=0)] | None = None
    limit_val_batches: _NonNegative | None = None
    num_sanity_val_steps: Annotated[int, Field(ge=-1, strict=True)] | None = None
    log_every_n_steps: Count | None = None
    reload_dataloaders_every_n_epochs: Annotated[int, Field(ge=0, strict=True)] | None = None
    deterministic: StrictBool | Literal["warn"] | None = None
    benchmark: StrictBool | None = None
    inference_mode: StrictBool | None = None
    detect_anomaly: StrictBool | None = None
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    enable_progress_bar: StrictBool | None = None
    enable_model_summary: StrictBool | None = None

    @property
    def modules(self) -> list[str]:
        """The modules that hold the callbacks, other than Lightning's own."""
        paths = [callback.class_path for callback in self.callbacks]
        return [path.rpartition(".")[0] for path in paths if not path.startswith("lightning.")]

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        """Accept one callback in place of a list, and refuse an argument that the sweep sets."""
        if not isinstance(values, dict):
            return values
        for names, advice in _ADVICE_BY_OWNED_ARGUMENTS.items():
            if owned := values.keys() & names:
                raise validation_error(f"the sweep sets this. {advice}", min(owned))
        if isinstance(values.get("callbacks"), dict | str):
            return values | {"callbacks": [values["callbacks"]]}
        return values
