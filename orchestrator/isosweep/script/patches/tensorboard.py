"""Patches the `SummaryWriter` of torch and of tensorboardX, so that the trial sees the scalars that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

from isosweep.script import connection
from isosweep.script.patches.replacing import patch
from isosweep.script.remote_session import session

_is_ignored: ContextVar[bool] = ContextVar("is_ignored", default=False)
_first_folder_by_tag: dict[str, str] = {}


def patch_writer(module: Any) -> None:
    """Report each scalar under its tag, and those of `add_scalars` as MAIN_TAG/TAG."""
    _ignore_scalars_of(module.SummaryWriter, "add_hparams")  # These are often placeholders.

    @patch(module.SummaryWriter, "add_scalar")
    def add_scalar(original: Any, writer: Any, tag: Any, scalar_value: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(writer, tag, scalar_value, *args, **kwargs)
        _report(writer, {str(tag): scalar_value}, args[0] if args else kwargs.get("global_step"))
        return result

    @patch(module.SummaryWriter, "add_scalars")
    def add_scalars(original: Any, writer: Any, main_tag: Any, tag_scalar_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(writer, main_tag, tag_scalar_dict, *args, **kwargs)
        values = {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}
        _report(writer, values, args[0] if args else kwargs.get("global_step"))
        return result


def patch_fabric_logger(module: Any) -> None:
    """Ignore the placeholders, such as `hp_metric`, that Lightning's logger writes with the hyperparameters."""
    _ignore_scalars_of(module.TensorBoardLogger, "log_hyperparams")


def leave_to_trainer(logger_class: Any, method: str) -> None:
    """Under `replace_trainer`, ignore the scalars of a trainer's own logger, since the trainer reports those itself."""
    if connection.trial_info()["replace_trainer"]:
        _ignore_scalars_of(logger_class, method)


def _ignore_scalars_of(holder: Any, method: str) -> None:
    @patch(holder, method)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        token = _is_ignored.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _is_ignored.reset(token)


def _report(writer: Any, values: Mapping[str, Any], step: Any) -> None:
    if _is_ignored.get() or not connection.is_rank_zero():
        return
    folder = connection.as_message(getattr(writer, "log_dir", None) or getattr(writer, "logdir", ""))
    named = {_name_of(tag, folder): value for tag, value in values.items()}
    session.report_scalars(named, connection.plain({"step": step}).get("step"), folder)


def _name_of(tag: str, folder: str) -> str:
    """Return the tag, or FOLDER/TAG if the sweep's metric has that name or another writer has used the tag first."""
    metric = connection.trial_info()["metric"]
    long_name = f"{PurePath(folder).name}/{tag}"
    is_first = _first_folder_by_tag.setdefault(tag, folder) == folder
    return tag if tag == metric or (is_first and long_name != metric) else long_name
