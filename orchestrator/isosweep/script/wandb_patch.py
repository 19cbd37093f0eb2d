"""Making the program's W&B run the trial's, and passing on what is logged to it."""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from isosweep.script import connection
from isosweep.script.connection import leaves_row_open, plain, wrong_type
from isosweep.script.wandb_init import start
from isosweep.script.wandb_steps import StepMapper, add_missing_rows

_TIDYING_SECONDS = 5

_open: list[tuple[int, Any]] = []
"""The trial's run while it is open, and the process that opened it."""
_stopped = threading.Event()
_write_row: list[Callable[[], None]] = []
"""If the run's latest row is still open."""
_resumed: list[tuple[Any, StepMapper]] = []
"""If the open run was resumed: its config, and where its rows go."""


def log(values: dict[str, Any], commit: bool | None = None) -> None:
    """To the program's own run. If it has none, the trial keeps one for it."""
    if _open:
        _open[0][1].log(values, commit=commit)
    else:
        _obey(_pass_on(values, is_tracked=False))


def _pass_on(values: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    return connection.call_trial(
        "log", values=plain(values), wrong_type=wrong_type(values, connection.trial_info()["metric"]), **fields
    )


def patch(wandb: Any) -> None:
    run_id = connection.trial_info()["run_id"]
    for name, wrap in (("init", _init), ("login", _login)):
        setattr(wandb, name, functools.wraps(getattr(wandb, name))(wrap(wandb, getattr(wandb, name), run_id)))
    _adapt_class(wandb, wandb.sdk.wandb_run.Run, run_id)
    _adapt_config(wandb.sdk.wandb_config.Config)


def _adapt_config(kind: Any) -> None:
    """Let a resumed run's config be changed. It holds the last attempt's values, such as a host name or a time."""
    their_update, their_set = kind.update, kind.__setitem__

    def is_resumed(config: Any) -> bool:
        return bool(_resumed) and _resumed[0][0] is config

    def update(config: Any, d: Any, allow_val_change: bool | None = None) -> None:
        their_update(config, d, allow_val_change=True if is_resumed(config) else allow_val_change)

    def set_item(config: Any, key: str, value: Any) -> None:
        if is_resumed(config):
            update(config, {key: value})
        else:
            their_set(config, key, value)

    kind.update, kind.__setitem__, kind.__setattr__ = functools.wraps(their_update)(update), set_item, set_item


def _adapt_class(wandb: Any, kind: type, run_id: str) -> None:
    """The class, since a run that is sent to another process is made anew there."""

    def adapt_method(name: str, ours: Callable[..., Any]) -> None:
        theirs = vars(kind)[name]

        def method(run: Any, *args: Any, **kwargs: Any) -> Any:
            if run.id != run_id or not connection.is_rank_zero():
                return theirs(run, *args, **kwargs)
            return ours(wandb, run, functools.partial(theirs, run), *args, **kwargs)

        setattr(kind, name, functools.wraps(theirs)(method))

    for name, ours in (("log", _log), ("define_metric", _define), ("finish", _declare), ("_finish", _finish)):
        if name in vars(kind):
            adapt_method(name, ours)


def _init(wandb: Any, theirs: Callable[..., Any], run_id: str) -> Callable[..., Any]:
    adapted = {wandb.sdk.wandb_run.Run}

    def init(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(inspect.signature(theirs).bind(*args, **kwargs).arguments)
        is_another = os.environ.get("WANDB_RUN_ID") != run_id or (_open and arguments.get("reinit") == "create_new")
        if not is_another and not connection.is_rank_zero():
            _set_rank_apart(run_id)
        if is_another or not connection.is_rank_zero():
            return theirs(*args, **kwargs)
        ours = connection.call_trial("opening")
        arguments = {**ours.get("defaults", {}), **{k: v for k, v in arguments.items() if v is not None}}
        run = start(
            wandb, theirs, {**arguments, **ours.get("fixed", {})}, lambda line: connection.call_trial("note", line=line)
        )
        if type(run) not in adapted:  # a disabled run has a class of its own
            adapted.add(type(run))
            _adapt_class(wandb, type(run), run_id)
            wandb.log = run.log
        if not _open or _open[0][1] is not run:
            _opened(run, ours.get("tags", []))
        return run

    return init


def _set_rank_apart(run_id: str) -> None:
    """Give this rank a run of its own, outside the sweep. Two writers of one run overwrite each other's rows."""
    os.environ["WANDB_RUN_ID"] = f"{run_id}-rank-{connection.rank()}"
    os.environ["WANDB_RESUME"] = "allow"
    os.environ.pop("WANDB_SWEEP_ID", None)


def _opened(run: Any, tags: list[str]) -> None:
    _open[:] = [(os.getpid(), run)]
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # after W&B's own, so that it runs before it
    _add_tags(run, tags)
    settings = run.settings
    about = {"name": run.name, "group": run.group, "job_type": run.job_type, "notes": run.notes}
    about |= {"commit": settings.git_commit, "folder": settings.sync_dir if run.offline else None}
    is_online = not (run.offline or run.disabled)
    connection.call_trial("opened", about=plain(about), config=plain(dict(run.config)), is_online=is_online)
    if getattr(run, "resumed", False):
        with _tolerated():
            _catch_up(run)
            _resumed[:] = [(run.config, StepMapper(run))]


def _catch_up(run: Any) -> None:
    """Log the rows that the previous attempt had no time to send, and say what the run holds from before."""
    if missing := connection.call_trial("missing_rows", summary=_summary(run)):
        add_missing_rows(run, functools.partial(type(run).log.__wrapped__, run), **missing)
    connection.call_trial("inherited", summary=_summary(run))


def _summary(run: Any) -> dict[str, Any]:
    return plain(run.summary._as_dict() if hasattr(type(run.summary), "_as_dict") else run.summary)


def _login(wandb: Any, theirs: Callable[..., Any], run_id: str) -> Callable[..., Any]:
    def login(*args: Any, **kwargs: Any) -> Any:
        """Whether the key is good shows when the run opens. Even unverified, a login waits to ask whose it is."""
        if not (any(args[:1]) or kwargs.get("key") or kwargs.get("host")):
            return os.environ.get("WANDB_MODE") not in ("offline", "disabled")  # `init` finds the agent's own key
        try:
            return theirs(*args, **{**kwargs, "verify": False})
        except wandb.Error:
            return False

    return login


def _log(wandb: Any, run: Any, theirs: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> None:
    if _stopped.is_set():
        return None
    if not isinstance(data, Mapping):
        return theirs(data, *args, **kwargs)  # type: ignore[no-any-return]
    place = plain({**dict(zip(("step", "commit"), args)), **kwargs})
    step, commit = place.get("step"), place.get("commit")
    answer = _pass_on(data, is_tracked=True, step=step, commit=commit)
    with _tolerated():
        if _resumed:
            args, kwargs = (), {**kwargs, "step": _resumed[0][1].place(step, commit), "commit": commit}
        theirs({**data, **answer.get("mark", {})}, *args, **kwargs)
    _write_row[:] = [functools.partial(theirs, {}, commit=True)] * leaves_row_open(step, commit)
    return _obey(answer)


def _define(wandb: Any, run: Any, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    defined = theirs(*args, **kwargs)
    with suppress(TypeError):
        connection.call_trial("define", arguments=plain(inspect.signature(theirs).bind(*args, **kwargs).arguments))
    return defined


def _declare(wandb: Any, run: Any, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Only a status that the program states counts: leaving `with run:` by `sys.exit(0)` also finishes it with 1."""
    if status := args[0] if args else kwargs.get("exit_code"):
        connection.call_trial("given_up", status=str(status))
    _finish(wandb, run, theirs, *args, **kwargs)


def _finish(wandb: Any, run: Any, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    if _open and _open[0][1] is run:
        _close()
    if _stopped.is_set():  # being pruned is no failure
        args, kwargs = (), {"exit_code": 0}
    try:
        theirs(*args, **kwargs)
    except Exception:
        if not connection.call_trial("closed").get("was_cut_off"):
            raise
    if connection.call_trial("closed").get("was_cut_off"):
        with suppress(Exception):
            wandb.teardown()


def _at_exit() -> None:
    """Otherwise W&B finishes the run itself, with the program's exit status."""
    if _stopped.is_set():
        _leave()
    _close()


def _close() -> None:
    """The trial's value and tags go in last."""
    if not _open or _open[0][0] != os.getpid():
        return
    run, summary = _open.pop()[1], {}
    _resumed.clear()
    with _tolerated():
        while _write_row:
            _write_row.pop()()
        summary = _summary(run)
    ours = connection.call_trial("closing", summary=summary, config=plain(dict(run.config)), tags=list(run.tags or ()))
    with _tolerated():
        run.summary.update(ours.get("summary", {}))
        _add_tags(run, ours.get("tags", []))


def _add_tags(run: Any, tags: list[str]) -> None:
    if new := [tag for tag in tags if tag not in (run.tags or ())]:
        run.tags = (*(run.tags or ()), *new)


def _obey(answer: dict[str, Any]) -> None:
    """A pruned program leaves through its own `finally` blocks, with its run still open for them."""
    if not answer.get("prune") or _stopped.is_set():
        return
    _stopped.set()
    late = threading.Timer(_TIDYING_SECONDS, _leave)
    late.daemon = True
    late.start()
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(connection.STOPPED)


def _leave() -> None:
    """Close the run, after which the trial signals whatever is left of the program."""
    if _open and _open[0][0] == os.getpid():
        _open[0][1].finish()
    connection.call_trial("stopping")


@contextmanager
def _tolerated() -> Iterator[None]:
    """W&B's own process may have died."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ConnectionError) and "mailbox" not in type(error).__module__:
            raise
        connection.call_trial(
            "note", line=f"W&B failed ({type(error).__name__}). Trials go on, and `sweep sync` mends their runs."
        )
