"""Patches wandb inside a program, so that the run which it opens is the trial's, and the trial sees what it logs.

The run must be opened in the program, where its media and its settings are. The trial chooses the run's id, name, tags
and last summary, and writes each call to the attempt's history; see `isosweep.trial.program.wandb_run`.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from isosweep import _compat
from isosweep.script import connection
from isosweep.script.connection import leaves_row_open, plain
from isosweep.script.patches.replacing import patch
from isosweep.script.remote_session import session
from isosweep.script.wandb_init import add_tags, open_run
from isosweep.script.wandb_steps import StepMapper, add_missing_rows


class _OpenRun:
    """Holds what the patches know of the trial's run, apart from what the session holds."""

    commit_open_row: Callable[[], None] | None = None
    """The function that writes the latest row, if W&B is still holding it back."""
    resumed_config: Any = None
    """The run's config, while a resumed run is open."""
    resumed_steps: StepMapper | None = None
    """The mapper that gives each row its step, while a resumed run is open."""


_state = _OpenRun()


def patch_wandb(wandb: Any) -> None:
    """Patch the module that the program has just imported."""
    run_id = connection.trial_info()["run_id"]
    _patch_init(wandb, run_id)
    _patch_login(wandb)
    _patch_run_class(wandb, _compat.wandb_run_class(wandb), run_id)
    _patch_config_class(wandb.Config)


# Opening the run


def _patch_init(wandb: Any, run_id: str) -> None:
    patched_classes = {_compat.wandb_run_class(wandb)}

    @patch(wandb, "init")
    def init(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        is_second_run = session.run is not None and given.get("reinit") == "create_new"
        if os.environ.get("WANDB_RUN_ID") != run_id or is_second_run:
            return original(*args, **kwargs)
        if not connection.is_rank_zero():
            _use_run_of_this_rank(run_id)
            return original(*args, **kwargs)
        reply = connection.call_trial("opening")
        arguments = dict(reply.get("defaults", {}))
        arguments.update({name: value for name, value in given.items() if value is not None})
        arguments.update(reply.get("fixed", {}))
        run = open_run(wandb, original, arguments, connection.warn)
        if type(run) not in patched_classes:  # A disabled run has a class of its own.
            patched_classes.add(type(run))
            _patch_run_class(wandb, type(run), run_id)
            wandb.log = run.log
        if run is not session.run:
            _after_open(run, reply.get("tags", []))
        return run


def _patch_login(wandb: Any) -> None:
    """Keep `login` from waiting for the server. Whether the key is good shows when the run opens."""

    @patch(wandb, "login")
    def login(original: Any, *args: Any, **kwargs: Any) -> Any:
        has_credentials = any(args[:1]) or kwargs.get("key") or kwargs.get("host")
        if not has_credentials:
            # `init` finds the agent's own key. Even an unverified login would wait to ask whose it is.
            return os.environ.get("WANDB_MODE") not in ("offline", "disabled")
        kwargs["verify"] = False
        try:
            return original(*args, **kwargs)
        except wandb.Error:
            return False


def _use_run_of_this_rank(run_id: str) -> None:
    """Give this rank a run of its own, outside the sweep. Two writers of one run overwrite each other's rows."""
    os.environ["WANDB_RUN_ID"] = f"{run_id}-rank-{connection.rank()}"
    os.environ["WANDB_RESUME"] = "allow"
    os.environ.pop("WANDB_SWEEP_ID", None)


def _after_open(run: Any, tags: list[str]) -> None:
    session.run_pid = os.getpid()
    session.run = run
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # It is registered after W&B's own handler, so that it runs before it.
    add_tags(run, tags)
    description = {
        "name": run.name,
        "group": run.group,
        "job_type": run.job_type,
        "notes": run.notes,
        "commit": run.settings.git_commit,
        "folder": run.settings.sync_dir if run.offline else None,
    }
    is_online = not (run.offline or run.disabled)
    flags = {"is_online": is_online, "syncs_tensorboard": bool(run.settings.sync_tensorboard)}
    connection.call_trial("opened", about=plain(description), config=plain(dict(run.config)), **flags)
    if getattr(run, "resumed", False):
        with _surviving_wandb_crash():
            _catch_up(run)
            _state.resumed_steps = StepMapper(run)
            _state.resumed_config = run.config


def _catch_up(run: Any) -> None:
    """Log the rows that the previous attempt had no time to send, and say what the run holds from before."""
    if missing := connection.call_trial("missing_rows", summary=_summary(run)):
        original_log = functools.partial(type(run).log.__wrapped__, run)
        add_missing_rows(run, original_log, **missing)
    connection.call_trial("inherited", summary=_summary(run))


def _patch_config_class(config_class: Any) -> None:
    """Let a resumed run's config be changed. It holds the last attempt's values, such as a host name or a time."""
    original_update = config_class.update
    original_set_item = config_class.__setitem__

    @functools.wraps(original_update)
    def update(config: Any, d: Any, allow_val_change: bool | None = None) -> None:
        if config is _state.resumed_config:
            allow_val_change = True
        original_update(config, d, allow_val_change=allow_val_change)

    def set_item(config: Any, key: str, value: Any) -> None:
        if config is _state.resumed_config:
            update(config, {key: value})
        else:
            original_set_item(config, key, value)

    config_class.update = update
    config_class.__setitem__ = config_class.__setattr__ = set_item


# The run's methods


def _patch_run_class(wandb: Any, run_class: type, run_id: str) -> None:
    """Patch the class and not the run, since a run that is sent to another process is made anew there.

    Each replacement takes the run, the original method bound to it, and the program's arguments.
    """

    def patch_method(name: str, replacement: Callable[..., Any]) -> None:
        if name not in vars(run_class):
            return

        @patch(run_class, name)
        def method(original: Any, run: Any, *args: Any, **kwargs: Any) -> Any:
            if run.id != run_id or not connection.is_rank_zero():
                return original(run, *args, **kwargs)
            return replacement(run, functools.partial(original, run), *args, **kwargs)

    patch_method("log", _log)
    patch_method("define_metric", _define_metric)
    patch_method("finish", functools.partial(_finish_with_exit_code, wandb))
    patch_method(_compat.WANDB_INTERNAL_FINISH, functools.partial(_finish, wandb))


def _log(run: Any, original: Callable[..., None], data: Any, *args: Any, **kwargs: Any) -> None:
    if session.is_pruned:
        return
    if not isinstance(data, Mapping):
        original(data, *args, **kwargs)
        return
    options = plain({**dict(zip(("step", "commit"), args)), **kwargs})
    step = options.get("step")
    commit = options.get("commit")

    def write(added_keys: dict[str, Any]) -> None:
        row = {**data, **added_keys}
        with _surviving_wandb_crash():
            if _state.resumed_steps is None:
                original(row, *args, **kwargs)
            else:
                original(row, **{**kwargs, "step": _state.resumed_steps.map_step(step, commit), "commit": commit})
        _state.commit_open_row = functools.partial(original, {}, commit=True) if leaves_row_open(step, commit) else None

    session.report(data, commit, step, write)


def _define_metric(run: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    metric = original(*args, **kwargs)
    with suppress(TypeError):
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        connection.call_trial("define", arguments=plain(arguments))
    return metric


# Closing the run


def _finish_with_exit_code(wandb: Any, run: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Finish the run, and fail the trial if the program passes an exit code.

    Only a code that is passed to `finish` counts: leaving `with run:` by `sys.exit(0)` also finishes the run with 1.
    """
    exit_code = args[0] if args else kwargs.get("exit_code")
    if exit_code:
        connection.call_trial("given_up", status=str(exit_code))
    _finish(wandb, run, original, *args, **kwargs)


def _finish(wandb: Any, run: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    if run is session.run:
        _before_close()
    if session.is_pruned:  # Being pruned is no failure.
        args = ()
        kwargs = {"exit_code": 0}
    try:
        original(*args, **kwargs)
    except Exception:
        if not _end_finish_timeout():
            raise
    if _end_finish_timeout():
        with suppress(Exception):
            wandb.teardown()


def _end_finish_timeout() -> bool:
    """Tell the trial that the run is closed, and return whether it had to kill W&B's process to get there."""
    return bool(connection.call_trial("closed").get("was_cut_off"))


def _before_close() -> None:
    """Send the trial the run's last state, and add the trial's value and tags, which must go in last."""
    if not session.owns_run:
        return
    run = session.run
    commit_open_row = _state.commit_open_row
    session.run = _state.commit_open_row = _state.resumed_config = _state.resumed_steps = None
    summary = {}
    with _surviving_wandb_crash():
        if commit_open_row is not None:
            commit_open_row()
        summary = _summary(run)
    reply = connection.call_trial("closing", summary=summary, config=plain(dict(run.config)), tags=list(run.tags or ()))
    with _surviving_wandb_crash():
        run.summary.update(reply.get("summary", {}))
        add_tags(run, reply.get("tags", []))


def _at_exit() -> None:
    """Finish a pruned program's run. W&B finishes any other itself, with the program's exit status."""
    if session.is_pruned:
        session.finish_pruned_run()
    _before_close()


def _summary(run: Any) -> dict[str, Any]:
    return plain(_compat.wandb_summary(run))


@contextmanager
def _surviving_wandb_crash() -> Iterator[None]:
    """Turn the errors that come from the death of W&B's own process into a warning."""
    try:
        yield
    except Exception as error:
        if not _compat.is_wandb_process_error(error):
            raise
        connection.warn(f"W&B failed ({type(error).__name__}). Trials go on, and `sweep sync` mends their runs.")
