"""Holds every use of another library's private or undocumented names.

If an upgrade breaks one, tests/orchestrator/test_compat.py says which, and `private_names` tells the user at start-up.
Programs load this module too, so it needs only Python 3.9, and imports each library inside the function that uses it.
"""

from __future__ import annotations

import csv
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# wandb

WANDB_CORE_PROCESS = "wandb-core"
"""The name of the process that uploads a run."""
WANDB_FILE_STREAM_PATH = "files/-/-/-/file_stream"
"""The route to which a run's rows are sent, for a run that does not exist."""
WANDB_STEP_KEY = "_step"
WANDB_TIMESTAMP_KEY = "_timestamp"
WANDB_MEDIA_TYPE_KEY = "_type"
"""The key that marks a logged dictionary as W&B's record of an image, a table or another file."""
WANDB_INTERNAL_FINISH = "_finish"
"""The method of a run that every way of finishing it calls."""
WANDB_NO_MACHINE_SETTINGS = {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
"""The settings under which a run records nothing about the machine that opens it."""
WANDB_LATE_IMPORTS = ("wandb.sdk.lib.gitlib",)
"""What wandb imports only as a run opens."""


def wandb_run_class(wandb: Any) -> type:
    """Return the class of a run. Older clients do not export it."""
    run_class: type = getattr(wandb, "Run", None) or wandb.sdk.wandb_run.Run
    return run_class


def wandb_summary(run: Any) -> Any:
    """Return a run's summary as a mapping, in one call to W&B's process."""
    if hasattr(type(run.summary), "_as_dict"):
        return run.summary._as_dict()
    return dict(run.summary)  # A disabled run has a plain dictionary.


def is_wandb_process_error(error: BaseException) -> bool:
    """Return whether the client raised this because its own process has died."""
    return isinstance(error, ConnectionError) or "mailbox" in type(error).__module__


def is_unsynced_wandb_run(folder: Path, run_id: str) -> bool:
    """Return whether the folder holds that offline run, and `wandb sync` has not yet uploaded it."""
    file = folder / f"run-{run_id}.wandb"
    return os.access(file, os.R_OK) and not file.with_suffix(".wandb.synced").exists()


def cache_wandb_package_list() -> None:
    """List the installed packages now, and make wandb use that list. It would read them again for each run."""
    import wandb.util

    packages = list(wandb.util.working_set())
    vars(wandb.util)["working_set"] = lambda: iter(packages)


def delay_wandb_retries(seconds: float) -> None:
    """Make the client wait that long for a GraphQL reply, and as long again before a retry.

    Retries cannot be switched off. Call this before the client reads its settings.
    """
    for setting in ("TIMEOUT", "RETRY_WAIT_MIN", "RETRY_WAIT_MAX"):
        os.environ[f"WANDB_X_GRAPHQL_{setting}_SECONDS"] = str(seconds)


def wandb_graphql(api: Any, query: str, variables: dict[str, Any]) -> Any:
    """Send a query with the login of a `wandb.Api`, and return the reply's data."""
    return api._service_api.execute_graphql(query, variables=variables)


def wrap_wandb_graphql(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the method `(self, query, ..., timeout=...)` through which the client sends every query."""
    from wandb.apis.public.service_api import ServiceApi

    service_class: Any = ServiceApi
    service_class.execute_graphql = wrap(service_class.execute_graphql)


def add_runs_to_wandb_sweep(api: Any, sweep_id: str, runs: list[str], entity: str, project: str) -> None:
    """Do what `wandb sweep --update` does. That command refuses a sweep that has a controller of its own."""
    from ruamel.yaml import YAML
    from wandb.apis.public.sweeps import _sweep_with_runs, _upsert_sweep

    sweep = _sweep_with_runs(api, sweep_id, "{}", entity=entity, project=project)
    config = YAML(typ="safe", pure=True).load(f"%YAML 1.1\n---\n{sweep['config']}")
    _upsert_sweep(api, config, obj_id=sweep["id"], prior_runs=runs, entity=entity, project=project)


# Lightning


def batches_started_in_epoch(trainer: Any) -> int:
    """Return how many training batches the current epoch has begun."""
    count: int = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    return count


def set_validation_interval(trainer: Any, batches: int) -> None:
    """Change, in mid-run, after how many training batches the trainer validates."""
    trainer.val_check_batch = batches


def load_training_data(trainer: Any) -> None:
    """Have the trainer ask for its training loader now, if it has not yet, so that `num_training_batches` is known."""
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()


def running_trainer() -> tuple[Any, bool]:
    """Return the innermost Lightning trainer that is running in this thread or None, and whether its tuner is.

    It is found on the stack, which works for any version of Lightning and in the processes that it spawns.
    """
    frame: Any = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__")).replace("pytorch_lightning.", "lightning.pytorch.")
        if module.startswith("lightning.pytorch.tuner."):
            return None, True
        if module == "lightning.pytorch.trainer.trainer" and frame.f_code.co_name == "_run":
            return frame.f_locals["self"], False
        frame = frame.f_back
    return None, False


def only_tunes(callback: Any) -> bool:
    """Return whether it is a finder that a `Tuner` has added, which ends `fit` before any real training."""
    return bool(getattr(callback, "_early_exit", False))


def weights_checkpoint(trainer: Any) -> dict[str, Any]:
    """Return the dict that `trainer.save_checkpoint(weights_only=True)` would write."""
    checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
    return checkpoint


def wrap_checkpoint_folder(callback_class: Any, change: Callable[[Any, Any], str]) -> None:
    """Have a `ModelCheckpoint` write in `change(trainer, folder)`, and look there for the last checkpoint."""
    original = getattr(callback_class, "_ModelCheckpoint__resolve_ckpt_dir", None)

    def resolve(callback: Any, trainer: Any) -> Any:
        assert original is not None
        folder = original(callback, trainer)
        return folder and change(trainer, folder)  # Lightning 1 sets the folder here, and returns nothing.

    if original is not None:
        callback_class._ModelCheckpoint__resolve_ckpt_dir = resolve


def continue_csv_logs(writer_class: Any, should_continue: Callable[[str], bool]) -> None:
    """Have a `CSVLogger`'s writer add to the file that it finds if `should_continue(file)`, and not delete it."""
    original = getattr(writer_class, "_check_log_dir_exists", None)

    def check_folder(writer: Any) -> None:
        assert original is not None
        if not should_continue(writer.metrics_file_path):
            original(writer)
            return
        with Path(writer.metrics_file_path).open(newline="", encoding="utf-8") as file:
            writer.metrics_keys = next(csv.reader(file), [])

    if original is not None:
        writer_class._check_log_dir_exists = check_folder


def is_lightning_rank_zero(logger: Any) -> bool:
    """Return whether the logger's own package takes this process for the first rank."""
    bases = (sys.modules[base.__module__] for base in type(logger).__mro__)
    return not any(getattr(getattr(module, "rank_zero_only", None), "rank", 0) for module in bases)


def dummy_experiment() -> Any:
    """Return an object on which any method can be called to no effect, to stand in for a logger's client."""
    from lightning.pytorch.loggers.logger import DummyLogger

    return DummyLogger().experiment


# torch

TORCH_LATE_IMPORTS = ("torch._dynamo", "torch.utils.serialization.config")
"""What torch imports only when an optimizer is made or a checkpoint is saved."""


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block's tensor operations from the modes through which our trainer follows a step."""
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def torch_spawn_index() -> int:
    """Return this process's index if `torch.multiprocessing.spawn` started it, and else 0."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return 0
    process = vars(multiprocessing.current_process())
    if getattr(process.get("_target"), "__module__", None) != "torch.multiprocessing.spawn":
        return 0
    index: int = process["_args"][1]
    return index


# submitit


def sbatch_script(folder: Path, map_count: int | None, parameters: dict[str, Any]) -> str:
    """Return the script that submitit would submit. `map_count` is the size of a job array."""
    import shlex

    from submitit.slurm.slurm import _make_sbatch_string

    command = f"{shlex.quote(sys.executable)} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    return _make_sbatch_string(command, folder, map_count=map_count, **parameters)


# Python


def stop_fork_server() -> None:
    """End multiprocessing's fork server, so that the next process starts a new one. Its children run on."""
    server = _fork_server()
    with server._lock:
        if server._forkserver_pid is None:
            return
        os.close(server._forkserver_alive_fd)
        os.kill(server._forkserver_pid, signal.SIGKILL)
        os.waitpid(server._forkserver_pid, 0)
        server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None


def detach_from_fork_server() -> None:
    """Close this process's end of the pipe that keeps the fork server alive."""
    server = _fork_server()
    if server._forkserver_alive_fd is not None:
        os.close(server._forkserver_alive_fd)
        server._forkserver_alive_fd = None


def _fork_server() -> Any:
    from multiprocessing import forkserver

    return vars(forkserver)["_forkserver"]


def restore_showwarning() -> None:
    """Make warnings print as they do in a new interpreter."""
    import warnings

    warnings.showwarning = vars(warnings)["_showwarning_orig"]


def reset_exit_handlers() -> None:
    """Drop the exit handlers that this process has inherited, and register those of a new interpreter."""
    import atexit
    import logging
    import multiprocessing.util
    import weakref

    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(vars(multiprocessing.util)["_exit_function"])


def run_exit_handlers() -> None:
    """Wait for the other threads and run the exit handlers, as an interpreter does before it ends."""
    import atexit
    import threading

    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()


def replace_in_pathlib(name: str, original: Any, replacement: Any) -> None:
    """Make `Path` call the replacement of a function of `os`. Some versions of Python bind those at import."""
    import glob
    import pathlib

    for holder in (getattr(glob, "_StringGlobber", None), getattr(pathlib, "_NormalAccessor", None)):
        if getattr(holder, name, None) is original:
            setattr(holder, name, staticmethod(replacement))


def replace_open_in_archives(replacement: Any) -> None:
    """Make `tarfile` and `bz2` call the replacement of `open`. They keep the one that there was at their import."""
    for module, name in (("tarfile", "bltn_open"), ("bz2", "_builtin_open")):
        if module in sys.modules:
            setattr(sys.modules[module], name, replacement)
