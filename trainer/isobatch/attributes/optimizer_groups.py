"""Gives a resumed optimizer and its scheduler the groups of parameters that they had, which no state dict does."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from isobatch import _compat

GroupNames = list[list[str | None]]
"""The names of the parameters in each of an optimizer's groups. A parameter that is not the module's has None."""


def parameter_group_names(module: nn.Module, optimizer: Optimizer) -> GroupNames:
    """Return the optimizer's groups by name. A run may add groups as it goes, as when it unfreezes a backbone."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def restore_parameter_groups(module: nn.Module, optimizer: Optimizer, saved: GroupNames) -> None:
    """Give the optimizer the groups that it had, ready for its state dict to fill in their settings."""
    parameters = dict(module.named_parameters())
    present = parameter_group_names(module, optimizer)
    for index, names in enumerate(saved):
        is_unchanged = index < len(present) and present[index] == names
        if not is_unchanged and all(name in parameters for name in names):
            group = {**optimizer.defaults, "params": [parameters[name] for name in names if name]}
            optimizer.param_groups[index : index + 1] = [group]  # This appends if there is no such group yet.
    del optimizer.param_groups[len(saved) :]


def restore_schedule_functions(scheduler: object, saved: dict[str, Any]) -> None:
    """Give a `LambdaLR` a function for each saved group. A checkpoint holds no functions, so the last is repeated."""
    functions = _compat.schedule_functions(scheduler)
    if not functions:
        return
    group_count = len(saved["lr_lambdas"])
    del functions[group_count:]
    missing = group_count - len(functions)
    if missing:
        functions.extend([functions[-1]] * missing)
        warnings.warn(
            "The groups that were added in mid-run resume with the schedule of the last group before them.",
            stacklevel=1,
        )


def ignore_repeated_groups(optimizer: Optimizer) -> None:
    """Make `add_param_group` skip a group that the optimizer already has, since a hook may add it again on a resume."""
    add_param_group = optimizer.add_param_group

    def add_if_new(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        items = [given] if isinstance(given, Tensor) else list(given)
        param_group["params"] = items  # It may have been an iterator, which is now used up.
        parameters = [item[1] if isinstance(item, tuple) else item for item in items]  # A tuple starts with a name.
        present = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not parameters or not present.issuperset(parameters):
            add_param_group(param_group)

    vars(optimizer)["add_param_group"] = add_if_new


def stop_ignoring_repeated_groups(optimizer: Optimizer) -> None:
    """Give the optimizer back its own `add_param_group`, which `ignore_repeated_groups` replaced."""
    vars(optimizer).pop("add_param_group", None)
