"""Parameter groups that were added to an optimizer in mid-run, as when a backbone is unfrozen."""

import warnings
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

Layout = list[list[str | None]]
"""For each of an optimizer's groups, its parameters' names. One that is not the module's has None."""


def layout(module: LightningModule, optimizer: Optimizer) -> Layout:
    names = {parameter: name for name, parameter in module.named_parameters()}
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def restore(module: LightningModule, optimizer: Optimizer, saved: Layout) -> None:
    """Give the optimizer the groups that it had, ready for its state dict to fill in their settings."""
    parameters, present = dict(module.named_parameters()), layout(module, optimizer)
    for index, names in enumerate(saved):
        if present[index : index + 1] != [names] and all(name in parameters for name in names):
            group = {**optimizer.defaults, "params": [parameters[name] for name in names if name]}
            optimizer.param_groups[index : index + 1] = [group]
    del optimizer.param_groups[len(saved) :]


def restore_schedule(scheduler: Any, saved: dict[str, Any]) -> None:
    """Give a `LambdaLR` a function for each group. A checkpoint holds no functions, so the last one is repeated."""
    functions = getattr(scheduler, "lr_lambdas", None)
    if not functions:
        return
    del functions[len(saved["lr_lambdas"]) :]
    if missing := len(saved["lr_lambdas"]) - len(functions):
        functions.extend([functions[-1]] * missing)
        warnings.warn(
            "The groups that were added in mid-run resume with the schedule of the last group before them.",
            stacklevel=1,
        )


def ignore_repeats(optimizer: Optimizer) -> None:
    """Until `stop_ignoring_repeats`, let a hook that runs again on a resume add a group that is already there."""
    add = optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        items = param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        present = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not items or not all((item[1] if isinstance(item, tuple) else item) in present for item in items):
            add(param_group)

    vars(optimizer)["add_param_group"] = add_param_group


def stop_ignoring_repeats(optimizer: Optimizer) -> None:
    vars(optimizer).pop("add_param_group", None)
