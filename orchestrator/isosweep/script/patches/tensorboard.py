"""Patches the `SummaryWriter` of torch and of tensorboardX, so that the trial sees the scalars that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from isosweep.script import connection
from isosweep.script.patches.replacing import patch
from isosweep.script.remote_session import session

_is_from_trainer: ContextVar[bool] = ContextVar("is_from_trainer", default=False)


def patch_writer(module: Any) -> None:
    """Report each scalar under its tag, and those of `add_scalars` as MAIN_TAG/TAG."""

    @patch(module.SummaryWriter, "add_scalar")
    def add_scalar(original: Any, writer: Any, tag: Any, scalar_value: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(writer, tag, scalar_value, *args, **kwargs)
        _report({tag: scalar_value}, args[0] if args else kwargs.get("global_step"))
        return result

    @patch(module.SummaryWriter, "add_scalars")
    def add_scalars(original: Any, writer: Any, main_tag: Any, tag_scalar_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(writer, main_tag, tag_scalar_dict, *args, **kwargs)
        values = {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}
        _report(values, args[0] if args else kwargs.get("global_step"))
        return result


def leave_to_trainer(logger_class: Any, method: str) -> None:
    """Under `replace_trainer`, ignore the scalars of a trainer's own logger, since the trainer reports those itself."""
    if not connection.trial_info()["replace_trainer"]:
        return

    @patch(logger_class, method)
    def log(original: Any, *args: Any, **kwargs: Any) -> Any:
        token = _is_from_trainer.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _is_from_trainer.reset(token)


def _report(values: Mapping[Any, Any], step: Any) -> None:
    if not _is_from_trainer.get() and connection.is_rank_zero():
        session.report_scalars(values, connection.plain({"step": step}).get("step"))
