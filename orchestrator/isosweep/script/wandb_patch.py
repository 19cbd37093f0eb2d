"""Patches wandb inside a program, so that the run which it opens is the trial's, and the trial sees what it logs.

The run must be opened in the program, where its media and its settings are. The trial chooses the run's id, name, tags
and last summary, and writes each call to the attempt's history; see `isosweep.trial.program_wandb`.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from isosweep import _compat
from isosweep.script import connection, stages, value_weights
from isosweep.script.connection import leaves_row_open, plain, wrong_type
from isosweep.script.wandb_init import add_tags, open_run
from isosweep.script.wandb_steps import StepMapper, add_missing_rows

_CLEANUP_SECONDS = 5
"""How long a pruned program's `finally` blocks may run before its run is closed."""


class _State:
    """Holds what this program knows about the trial's run."""

    def __init__(self) -> None:
        self.run: Any = None
        """The trial's run, while it is open."""
        self.owner_pid: int | None = None
        """The process that opened the run. A forked one must not close it."""
        self.commit_open_row: Callable[[], None] | None = None
        """Writes the latest row, if W&B is still holding it back."""
        self.resumed_config: Any = None
        self.resumed_steps: StepMapper | None = None
        """Where rows go. This and `resumed_config` are set only while a resumed run is open."""
        self.pruned = threading.Event()
        self.has_logged_metric = False
        """Whether the program has itself logged a value of the sweep's metric that counts."""
        self.has_chosen_steps = False
        """Whether it has logged with `step=`. W&B would drop such a row if one of ours had taken its step."""
        self.source = connection.OWN_SOURCE
        """Who is logging at this moment."""
        self.stage: str | None = None
        """Where the row that is being logged comes from, if that is not the trainer's present stage."""

    @property
    def owns_run(self) -> bool:
        """Whether the run is open, and this process opened it."""
        return self.run is not None and self.owner_pid == os.getpid()


_state = _State()


def patch(wandb: Any) -> None:
    """Patch the module that the program has just imported."""
    run_id = connection.trial_info()["run_id"]
    _patch_init(wandb, run_id)
    _patch_login(wandb)
    _patch_run_class(wandb, _compat.wandb_run_class(wandb), run_id)
    _patch_config_class(_compat.wandb_config_class(wandb))


def log(values: dict[str, Any], commit: bool | None = None) -> None:
    """Log to the program's open run. If there is none, the trial opens a run for it. Exits if the trial is pruned."""
    if _state.run is not None:
        _state.run.log(values, commit=commit)
    else:
        _exit_if_pruned(_send_row(values, is_tracked=False))


def log_on_behalf(values: dict[str, Any], source: str, stage: str | None = None) -> None:
    """Log values that the program has given only to that trainer, unless it logs the sweep's metric itself.

    `stage` is the one in which they were given, if that has ended.
    """
    if _state.has_logged_metric:
        return
    _state.source = source
    _state.stage = stage
    try:
        log(values, commit=not _state.has_chosen_steps)
    finally:
        _state.source = connection.OWN_SOURCE
        _state.stage = None


def resume_source(source: str | None) -> None:
    """Remember whether the program had logged the metric itself by the checkpoint from which it resumes."""
    _state.has_logged_metric |= source == connection.OWN_SOURCE


# Opening the run


def _patch_init(wandb: Any, run_id: str) -> None:
    original = wandb.init
    patched_classes = {_compat.wandb_run_class(wandb)}

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        is_second_run = _state.run is not None and given.get("reinit") == "create_new"
        if os.environ.get("WANDB_RUN_ID") != run_id or is_second_run:
            return original(*args, **kwargs)
        if not connection.is_rank_zero():
            _use_run_of_this_rank(run_id)
            return original(*args, **kwargs)
        reply = connection.call_trial("opening")
        arguments = dict(reply.get("defaults", {}))
        arguments.update({name: value for name, value in given.items() if value is not None})
        arguments.update(reply.get("fixed", {}))
        run = open_run(wandb, original, arguments, _warn)
        if type(run) not in patched_classes:  # A disabled run has a class of its own.
            patched_classes.add(type(run))
            _patch_run_class(wandb, type(run), run_id)
            wandb.log = run.log
        if run is not _state.run:
            _after_open(run, reply.get("tags", []))
        return run

    wandb.init = init


def _patch_login(wandb: Any) -> None:
    """Keep `login` from waiting for the server. Whether the key is good shows when the run opens."""
    original = wandb.login

    @functools.wraps(original)
    def login(*args: Any, **kwargs: Any) -> Any:
        has_credentials = any(args[:1]) or kwargs.get("key") or kwargs.get("host")
        if not has_credentials:
            # `init` finds the agent's own key. Even an unverified login would wait to ask whose it is.
            return os.environ.get("WANDB_MODE") not in ("offline", "disabled")
        kwargs["verify"] = False
        try:
            return original(*args, **kwargs)
        except wandb.Error:
            return False

    wandb.login = login


def _use_run_of_this_rank(run_id: str) -> None:
    """Give this rank a run of its own, outside the sweep. Two writers of one run overwrite each other's rows."""
    os.environ["WANDB_RUN_ID"] = f"{run_id}-rank-{connection.rank()}"
    os.environ["WANDB_RESUME"] = "allow"
    os.environ.pop("WANDB_SWEEP_ID", None)


def _after_open(run: Any, tags: list[str]) -> None:
    _state.owner_pid = os.getpid()
    _state.run = run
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
    connection.call_trial("opened", about=plain(description), config=plain(dict(run.config)), is_online=is_online)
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
        original = vars(run_class).get(name)
        if original is None:
            return

        @functools.wraps(original)
        def method(run: Any, *args: Any, **kwargs: Any) -> Any:
            if run.id != run_id or not connection.is_rank_zero():
                return original(run, *args, **kwargs)
            return replacement(run, functools.partial(original, run), *args, **kwargs)

        setattr(run_class, name, method)

    patch_method("log", _log)
    patch_method("define_metric", _define_metric)
    patch_method("finish", functools.partial(_finish_with_exit_code, wandb))
    patch_method(_compat.WANDB_INTERNAL_FINISH, functools.partial(_finish, wandb))


def _log(run: Any, original: Callable[..., None], data: Any, *args: Any, **kwargs: Any) -> None:
    if _state.pruned.is_set():
        return
    if not isinstance(data, Mapping):
        original(data, *args, **kwargs)
        return
    options = plain({**dict(zip(("step", "commit"), args)), **kwargs})
    step = options.get("step")
    commit = options.get("commit")
    _state.has_chosen_steps |= step is not None
    reply = _send_row(data, is_tracked=True, step=step, commit=commit)
    with _surviving_wandb_crash():
        steps = _state.resumed_steps
        if steps is not None:
            args = ()
            kwargs.update(step=steps.map_step(step, commit), commit=commit)
        original({**data, **reply.get("mark", {})}, *args, **kwargs)
    _state.commit_open_row = functools.partial(original, {}, commit=True) if leaves_row_open(step, commit) else None
    _exit_if_pruned(reply)


def _send_row(values: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    """Send the trial a row. Its reply says whether to `prune`, and has the keys that `mark` the row in the history."""
    metric = connection.trial_info()["metric"]
    row = plain(values)
    value = dict(connection.numbers(row)).get(metric)
    stage = None if value is None else _state.stage or stages.current()
    fields.update(pid=os.getpid(), source=_state.source, stage=stage)
    reply = connection.call_trial("log", values=row, wrong_type=wrong_type(values, metric), **fields)
    _state.has_logged_metric |= _state.source == connection.OWN_SOURCE and bool(reply.get("counts"))
    if value is not None and reply.get("wants_weights"):
        value_weights.save_for(value, stage)
    return reply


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
    if run is _state.run:
        _before_close()
    if _state.pruned.is_set():  # Being pruned is no failure.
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
    if not _state.owns_run:
        return
    run = _state.run
    commit_open_row = _state.commit_open_row
    _state.run = _state.commit_open_row = _state.resumed_config = _state.resumed_steps = None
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
    if _state.pruned.is_set():
        _finish_pruned_run()
    _before_close()


def _exit_if_pruned(reply: dict[str, Any]) -> None:
    """Raise `SystemExit`, so that a pruned program leaves through its own `finally` blocks with its run still open."""
    if not reply.get("prune") or _state.pruned.is_set():
        return
    _state.pruned.set()
    timer = threading.Timer(_CLEANUP_SECONDS, _finish_pruned_run)
    timer.daemon = True
    timer.start()
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(connection.STOPPED)


def _finish_pruned_run() -> None:
    """Close the run, after which the trial signals whatever is left of the program."""
    if _state.owns_run:
        _state.run.finish()
    connection.call_trial("stopping")


def _summary(run: Any) -> dict[str, Any]:
    return plain(_compat.wandb_summary(run))


def _warn(line: str) -> None:
    connection.call_trial("note", line=line)


@contextmanager
def _surviving_wandb_crash() -> Iterator[None]:
    """Turn the errors that come from the death of W&B's own process into a warning."""
    try:
        yield
    except Exception as error:
        if not _compat.is_wandb_process_error(error):
            raise
        _warn(f"W&B failed ({type(error).__name__}). Trials go on, and `sweep sync` mends their runs.")
