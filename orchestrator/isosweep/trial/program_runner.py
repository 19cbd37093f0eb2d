"""One attempt at a program, from its start to its outcome.

The trial's end of a program's line.
"""

import json
import logging
import selectors
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from isosweep.protocol.agent_api import Outcome, Progress
from isosweep.script.connection import address, numbers
from isosweep.tracking import wandb_client
from isosweep.trial import program_process
from isosweep.trial.checkpoint_dir import CheckpointDir, CheckpointDirLocation
from isosweep.trial.messages import Channel, Job, Saved, Saving, StillRunning, StopRequest, TrialEnded
from isosweep.trial.program_process import ProgramProcess
from isosweep.trial.session import Score
from isosweep.trial.tracker import Tracker

log = logging.getLogger("isosweep")

_TICK_SECONDS, _PULSE_SECONDS = 0.05, 1
_KILL_SECONDS = 30
"""From SIGTERM to SIGKILL, as in W&B."""
_CLOSING_SECONDS, _LEAVING_SECONDS, _UPDATE_SECONDS = 20, 2, 90
"""What a program gets before SIGTERM: to close its run, then to exit, or for our trainer to reach its next update."""


class Listener:
    """Any of the program's processes may connect."""

    def __init__(self, folder: Path) -> None:
        self._server, self._selector = socket.socket(socket.AF_UNIX), selectors.PollSelector()
        with address(str(folder)) as path:
            self._server.bind(path)
        self._server.listen()
        self._selector.register(self._server, selectors.EVENT_READ)

    def serve(self, answer: Callable[[str, dict[str, Any]], dict[str, Any]], seconds: float) -> bool:
        """Answer what is asked within that time. Returns whether anything was."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if key.fileobj is self._server:
                self._selector.register(self._server.accept()[0], selectors.EVENT_READ, bytearray())
            else:
                self._read(key.fileobj, key.data, answer)
        return bool(ready)

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]

    def _read(self, connection: Any, pending: bytearray, answer: Callable[..., dict[str, Any]]) -> None:
        received = b""
        with suppress(ConnectionError):
            received = connection.recv(2**20)
        pending += received
        if not received:
            self._selector.unregister(connection).fileobj.close()  # type: ignore[union-attr]
        elif received.endswith(b"\n"):
            reply = answer(*json.loads(pending))
            pending.clear()
            with suppress(ConnectionError):
                connection.sendall(json.dumps(reply).encode() + b"\n")


def run(job: Job, channel: Channel) -> None:
    with ExitStack() as stack:
        scratch = job.checkpoints or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        location = CheckpointDirLocation(job, scratch)
        stack.callback(location.release)
        ProgramRunner(job, channel, scratch, location).run()


class ProgramRunner:
    """Each `on_` method answers the program's question of that name."""

    def __init__(self, job: Job, channel: Channel, scratch: Path, location: CheckpointDirLocation) -> None:
        self._job, self._channel, self._scratch, self._location = job, channel, scratch, location
        self._score, self._tracker = Score(job.sweep), Tracker(job, scratch)
        self._folder = CheckpointDir(location.path, scratch)
        self._saved_number = job.resumed_number
        self._pythons_status: int | None = None
        """Under a wrapper: how the last Python ended, unless one has logged since and not said how it ended."""
        self._is_pruned = self._is_preempted = self._is_training = self._has_logged = self._has_spoken = False
        self._is_replaced = False
        self._said: set[str] = set()
        self._pulsed_at = 0.0
        self._given_up_with: str | None = None
        if job.resume_from is not None:
            self._score.restore(self._folder.restore(job.resume_from))

    def run(self) -> None:
        words, variables = program_process.prepare_environment(self._job, self._scratch, self._folder)
        listener = Listener(self._scratch)

        def let_go() -> None:
            listener.close()
            self._channel.close()

        try:
            self._child = ProgramProcess(words, variables, let_go)
        except (OSError, IndexError) as error:
            problem = f"The command {words[:1]} cannot be started ({getattr(error, 'strerror', 'it is empty')})."
            self._end(Outcome(state="failed", cause="unproven", error=f"{problem} Check `command` in the sweep file."))
            return
        while not self._child.has_ended():
            self._has_spoken |= listener.serve(self._answer, _TICK_SECONDS)
            self._tick()
        listener.close()
        outcome = self._outcome()
        self._child.end_leftovers()
        self._end(outcome)

    def _answer(self, subject: str, fields: dict[str, Any]) -> dict[str, Any]:
        return getattr(self, f"on_{subject}")(**fields) or {}

    def on_opening(self) -> dict[str, Any]:
        return self._tracker.opening()

    def on_opened(self, **fields: Any) -> None:
        self._given_up_with = None  # it is trying again
        self._tracker.opened(**fields)

    def on_missing_rows(self, summary: dict[str, Any]) -> dict[str, Any]:
        return self._tracker.missing_rows(summary)

    def on_inherited(self, summary: dict[str, Any]) -> None:
        self._score.hear_inherited(dict(numbers(summary)))

    def on_exiting(self, status: int) -> None:
        self._pythons_status = status

    def on_define(self, arguments: dict[str, Any]) -> None:
        self._tracker.define(arguments)

    def on_log(
        self, values: dict[str, Any], is_tracked: bool, wrong_type: str | None, **place: int | None
    ) -> dict[str, Any]:
        if self._is_pruned:
            return {"prune": True}
        before, self._has_logged, self._pythons_status = self._score.state, True, None
        report = self._score.hear(dict(numbers(values)), wrong_type)
        mark = self._tracker.log(values, is_tracked, self._score.progress, **place)
        if report is not None:
            self._folder.look(before, now=True)
            self._keep()
            if self._channel.ask(report).prune:
                self._prune()
        return {"mark": mark, "prune": self._is_pruned}

    def on_given_up(self, status: str) -> None:
        self._given_up_with = status

    def on_closing(self, **theirs: Any) -> dict[str, Any]:
        if not self._is_pruned:
            self._score.hear_summary(dict(numbers(theirs["summary"])))
        tags = wandb_client.run_tags(1, "pruned" * self._is_pruned, "diverged" * self._score.has_diverged)
        return self._tracker.closing(theirs, None if self._is_preempted else self._score.result, tags)

    def on_closed(self) -> dict[str, Any]:
        return {"was_cut_off": self._tracker.closed()}

    def on_stopping(self) -> None:
        self._child.stop(_LEAVING_SECONDS, _KILL_SECONDS)

    def on_note(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log.warning("%s", line)

    def on_plan(self, plan: str, fields: dict[str, Any]) -> None:
        self._channel.send(Progress.of_plan(plan, fields))
        self._tracker.configure(fields)
        if fields["split_invariant"] is False:
            self.on_note(
                "Warning: the result depends on how the batch is split. `sweep logs` has the cause and the fix."
            )

    def on_training(self, updates: int) -> dict[str, Any]:
        self._score.updates, self._is_training = updates, True
        return {"stop": self._is_preempted or self._is_pruned, "score": self._score.state}

    def on_trained(self) -> None:
        self._is_training = False

    def on_resumed(self, score: dict[str, Any]) -> None:
        self._score.restore(score)

    def _tick(self) -> None:
        order = self._channel.order()
        if order is StopRequest.PRUNE and not self._is_pruned:
            self._prune()
        if not self._is_preempted:
            self._folder.look(self._score.state)
            self._keep()
        if order is StopRequest.PREEMPT and not self._is_preempted:
            self._is_preempted = True
            self._channel.send(Saving())  # so that the agent waits for as long as we do
            self._child.stop(_UPDATE_SECONDS if self._is_training else 0, _KILL_SECONDS)
        if time.monotonic() - self._pulsed_at > _PULSE_SECONDS and not self._is_preempted:
            if (self._child.shows_life() and not self._is_training) or self._has_spoken or not self._pulsed_at:
                self._channel.send(StillRunning(self._score.progress))
            for warning in self._score.warnings(is_final=False):
                self.on_note(warning)
            if self._location.is_wanted_by_later_attempt():  # so this one's lease has ended
                self._is_preempted = self._is_replaced = True
                self._child.stop(0, 0)
            self._pulsed_at, self._has_spoken = time.monotonic(), False

    def _prune(self) -> None:
        self._is_pruned = True
        self._child.stop(_CLOSING_SECONDS, _KILL_SECONDS)

    def _keep(self, is_last: bool = False, is_result: bool = False) -> None:
        if self._job.checkpoints is None or self._is_pruned or self._is_replaced:
            return
        if self._is_preempted and not is_last:
            return
        try:
            archive = self._folder.pack(is_result) if is_last else self._folder.pack_if_due(self._child.writers)
        except OSError as error:
            self.on_note(f"Warning: the checkpoint folder was not saved. {error.strerror} on the agent.")
        else:
            if archive is not None:
                progress = self._score.progress
                number = self._saved_number = max(progress, self._saved_number + 1)
                self._channel.send(
                    Saved(archive, number, not is_result, is_result, None if number == progress else progress)
                )

    def _outcome(self) -> Outcome:
        score, name = self._score, self._job.sweep.objective.name
        if self._is_pruned:
            return Outcome(state="pruned", value=score.value or 0)
        if self._child.has_signalled_itself():
            self._child.status = self._status_under_wrapper()
        if self._is_preempted or self._channel.order() is StopRequest.PREEMPT:  # it may well exit with 0, work undone
            return Outcome(state="released")
        if self._child.status:
            return self._child.failure(self._has_logged)
        if self._given_up_with:
            error = f"The program finished its W&B run as failed, with exit_code={self._given_up_with}."
            return Outcome(state="failed", cause="error" if self._has_logged else "unproven", error=error)
        if score.result is None and score.has_diverged:
            return Outcome(state="failed", cause="diverged", error=f"Training diverged: {name} is not finite.")
        for warning in score.warnings(is_final=True):
            self.on_note(warning)
        return Outcome(state="complete", value=score.result)

    def _status_under_wrapper(self) -> int:
        """A wrapper that has died of its own signal leaves no exit status, so its last Python's stands in."""
        if self._pythons_status is not None:
            return self._pythons_status
        return -signal.SIGKILL if self._has_logged else 0

    def _end(self, outcome: Outcome) -> None:
        if outcome.state != "failed" or outcome.cause not in ("error", "diverged"):
            self._folder.look(self._score.state, now=True)
            self._keep(is_last=True, is_result=outcome.state == "complete")
        self._location.release()  # before the next attempt can want it
        if outcome.state == "released":
            self._tracker.finish(None)  # before the next attempt can open the same run
        accepted = self._channel.ask(TrialEnded(outcome.model_copy(update={"updates": self._score.progress})))
        self._tracker.finish(accepted, "diverged" if self._score.has_diverged else outcome.cause)
