"""Makes a program's own loop keep to the agent's limits, and tells the trial how far it has got."""

from __future__ import annotations

import os
import time
from typing import Any

import torch

import isobatch
from isobatch.adapters.plain.hook import Unaudited
from isosweep.script import connection, frameworks, remote_session
from isosweep.script.patches.replacing import patch
from isosweep.script.session import TrialStopped

_REPORT_SECONDS = 1
"""The time between two calls that only tell the trial the number of updates."""
_MAX_CAUSE_LENGTH = 1000


def install(module: Any) -> None:
    """Install the hook in the adapter that has just been imported."""
    hook = module.LOOP.hook = ProgramLoopHook()
    remote_session.session.take_new_updates = hook.take_new_updates
    os.register_at_fork(after_in_child=hook.forget_parent)

    @patch(torch, "save")
    def save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook.report_updates()  # The count then goes with the file, and a later attempt goes on from it.
        return original(*args, **kwargs)

    vars(torch.serialization)["save"] = torch.save


class ProgramLoopHook:
    """Implements `isobatch.adapters.plain.hook.LoopHook`. `trial.program.loop` is the other end.

    A call to the trial takes longer than a small model's update. So updates are counted here, and sent with the
    program's own rows, before it saves, and once a second. Only news of the audits is sent at once.
    """

    def __init__(self) -> None:
        self._info = connection.trial_info()
        self.limits: dict[str, Any] = self._info["limits"]
        self.split_options: dict[str, Any] = self._info["split_options"]
        self.failed_modes: list[str] = self._info["failed_modes"]
        self.forget_parent()

    def forget_parent(self) -> None:
        """Start as a process that has made no update, which a forked one is."""
        self._updates = 0
        self._sent_updates = 0
        self._sent_at = 0.0
        self._unaudited: Unaudited = {}

    def on_start(self) -> Unaudited:
        frameworks.report(frameworks.LOOP)
        inherited = connection.call_trial_from_any_rank("loop_started", pid=os.getpid()).get("unaudited")
        self._unaudited = inherited or {}
        return self._unaudited

    def on_plan(self, plan: str, fields: dict[str, Any]) -> None:
        connection.call_trial("loop_plan", plan=plan, fields=fields)

    def on_update(self) -> None:
        self._updates += 1
        if self._updates == 1:
            _check_ranks(self._info["devices"])
        if time.monotonic() - self._sent_at >= _REPORT_SECONDS:
            self.report_updates()

    def on_audit_state(self, unaudited: Unaudited) -> None:
        if unaudited != self._unaudited:
            self._unaudited = unaudited
            self.report_updates()
            connection.call_trial_from_any_rank("loop_audited", pid=os.getpid(), unaudited=unaudited)

    def on_failure(self, error: isobatch.DoesNotFitError) -> None:
        """End the attempt, whatever the program does about the error. It might skip the batch, or make it smaller."""
        if not isinstance(error, isobatch.LateAuditError):
            connection.call_trial_from_any_rank("does_not_fit", error=connection.describe_error(error))
            return
        connection.call_trial_from_any_rank(
            "loop_audit_failed",
            failed_modes=list(error.failed_modes),
            cause=connection.as_message(error.cause, _MAX_CAUSE_LENGTH),
            to_start=error.audited_updates == 0,
        )
        raise TrialStopped(is_pruned=False) from None

    def take_new_updates(self) -> int:
        """Return how many updates the trial does not know of. The caller sends that number."""
        count = self._updates - self._sent_updates
        self._sent_updates = self._updates
        self._sent_at = time.monotonic()
        return count

    def report_updates(self) -> None:
        """Tell the trial of the updates that it does not know of."""
        if count := self.take_new_updates():
            connection.call_trial("loop_updates", count=count)


def _check_ranks(devices: int) -> None:
    """Refuse to train on fewer ranks than the sweep has devices, if the machine may have chosen that number.

    A trial sees exactly that many GPUs, or none. Each rank has a batch of its own, so their number changes the result.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size() if is_distributed else 1
    if ranks < devices and torch.cuda.device_count() < devices:
        raise isobatch.UsageError(
            f"The sweep has `training.devices: {devices}`, but on this machine the program trains in {ranks} "
            f"process{'es' * (ranks > 1)}, so its batch would depend on the machine. Have it start {devices} on any "
            f"machine, as with Fabric(devices={devices}), `torchrun --nproc_per_node={devices}` or `accelerate launch "
            f"--num_processes={devices}`, or leave out `training.devices`."
        )
    if ranks > devices:
        connection.warn(
            f"Warning: the program trains in {ranks} processes, but each trial gets {devices} of a machine's GPUs. "
            f"Set `training.devices: {ranks}`, and give the launcher that number and not `auto`."
        )
