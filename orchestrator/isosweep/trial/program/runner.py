"""Runs one attempt at a program: starts it, serves its calls until it ends, and decides its outcome."""

import time
from contextlib import ExitStack

from isosweep.protocol.agent_api import Cause, Outcome
from isosweep.trial.messages import Channel, Job, StopRequest, TrialEnded
from isosweep.trial.program.calls import ProgramCalls
from isosweep.trial.program.checkpoint_dir import CheckpointDirLocation
from isosweep.trial.program.environment import prepared_program
from isosweep.trial.program.exit_status import ProgramExit
from isosweep.trial.program.folder import ProgramFolder
from isosweep.trial.program.output import ProgramOutput
from isosweep.trial.program.process import ProgramProcess
from isosweep.trial.program.server import ProgramServer
from isosweep.trial.program.stopping import ProgramStopper
from isosweep.trial.session import TrialSession

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1


def run(job: Job, channel: Channel) -> None:
    """Run the job's program, and give the agent its outcome."""
    with ExitStack() as stack:
        work_dir = job.work_dir
        location = CheckpointDirLocation(job, work_dir)
        stack.callback(location.release)
        session = TrialSession(job, channel, work_dir)
        session.run.describe({"agent": job.agent})
        folder = ProgramFolder(session, location.path, work_dir)
        command, environment = stack.enter_context(prepared_program(job, work_dir, folder.files))
        server = ProgramServer(work_dir)
        pattern = job.sweep.objective.pattern
        output = None if pattern is None else ProgramOutput(pattern, session.warn_once)
        try:
            process = ProgramProcess(command, environment, (server, channel), output.write_end if output else None)
        except (OSError, IndexError) as error:
            reason = getattr(error, "strerror", "it is empty")
            message = f"The command {command[:1]} cannot be started ({reason}). Check `command` in the sweep file."
            ending = TrialEnded(Outcome(state="failed", cause="unproven", error=message))
        else:
            ending = ProgramRunner(session, process, folder, location, output).supervise(server)
        location.release()  # This comes first, since the next attempt may want the same path.
        session.finish(ending)


class ProgramRunner:
    """Supervises a program that has started.

    Unlike a recipe, a program may log a value that is not finite, has only some of its many values reported, and has a
    folder as its checkpoint, which is saved as a zip file whenever it changes.
    """

    def __init__(
        self,
        session: TrialSession,
        process: ProgramProcess,
        folder: ProgramFolder,
        location: CheckpointDirLocation,
        output: ProgramOutput | None,
    ) -> None:
        self._session = session
        self._process = process
        self._folder = folder
        self._location = location
        self._output = output
        self._stopper = ProgramStopper(session, process, folder)
        self._exit = ProgramExit(process)
        self._calls = ProgramCalls(session, folder, self._stopper, self._exit)
        self._is_replaced = False
        """Whether a later attempt has started on this machine already."""
        self._has_called_since_heartbeat = False
        self._heartbeat_at = 0.0

    def supervise(self, server: ProgramServer) -> TrialEnded:
        """Answer the program's calls until it ends, send what it has saved, and return how the attempt has ended."""
        if self._output is not None:
            self._calls.handlers["printing"] = self._output.on_printing
            self._output.start()
        while not self._process.has_ended():
            self._has_called_since_heartbeat |= server.serve(self._calls.handlers, _POLL_SECONDS)
            self._take_printed_values()
            self._poll()
        server.close()
        if self._output is not None:
            self._output.finish()
            self._take_printed_values()
        ending = self._ending()
        self._process.end_leftovers()
        self._send_last_folder(ending.outcome)
        self._calls.own_run.cancel_finish_timeout()
        if ending.outcome.state in ("complete", "paused") and self._session.early_outcome is not None:
            return TrialEnded(self._session.early_outcome)  # The folder could not be written.
        return ending

    def _take_printed_values(self) -> None:
        for value in self._output.take_values() if self._output else ():
            self._calls.add_printed(value)

    def _poll(self) -> None:
        """Obey the agent's stop request, save the folder if it has changed, and send a heartbeat if one is due."""
        request = self._session.stop_request()
        if request is StopRequest.PRUNE and not self._session.is_pruned:
            self._stopper.prune()
        if self._stopper.is_releasing:
            return
        self._folder.scan_between_calls()
        self._calls.send_folder()
        if request is StopRequest.PREEMPT or self._stopper.has_saved_for_pause():
            self._stopper.release()
        elif time.monotonic() - self._heartbeat_at > _HEARTBEAT_SECONDS:
            self._heartbeat()

    def _heartbeat(self) -> None:
        # Our trainer calls before each update, so while it trains, only a call shows that it has not hung.
        is_busy = self._process.shows_life() and not self._folder.fits.is_training
        is_first = not self._heartbeat_at
        if is_busy or self._has_called_since_heartbeat or is_first:
            self._session.report_still_running()
        for warning in self._calls.metrics.warnings(is_final=False):
            self._session.warn_once(warning)
        if self._location.is_wanted_by_later_attempt():  # This attempt's lease must have ended.
            self._stopper.is_releasing = self._is_replaced = True
            self._process.stop(0, 0)
        self._heartbeat_at = time.monotonic()
        self._has_called_since_heartbeat = False

    def _ending(self) -> TrialEnded:
        session = self._session
        if session.early_outcome is not None or session.is_pruned:
            return TrialEnded(session.early_outcome or session.outcome())
        if self._stopper.is_releasing or session.stop_request() is StopRequest.PREEMPT:
            return TrialEnded(session.unfinished_outcome())  # It may have exited with 0, and its work undone.
        return self._exit.failure() or TrialEnded(self._outcome_of_clean_exit())

    def _outcome_of_clean_exit(self) -> Outcome:
        session = self._session
        metrics = self._calls.metrics
        if failure_code := self._calls.own_run.failure_code:
            error = f"The program finished its W&B run as failed, with exit_code={failure_code}."
            cause: Cause = "error" if self._exit.has_logged else "unproven"
            return Outcome(state="failed", cause=cause, error=error)
        if session.has_diverged:
            error = f"Training diverged: {session.job.sweep.objective.name} is not finite."
            return Outcome(state="failed", cause="diverged", error=error)
        for warning in metrics.warnings(is_final=True):
            session.warn_once(warning)
        outcome = session.outcome()
        outcome.metrics = metrics.finite
        if outcome.value is None and session.job.sweep.metric is not None:
            outcome.instead_of_value = metrics.describe_logged()
        return outcome

    def _send_last_folder(self, outcome: Outcome) -> None:
        """Send the folder as the program has left it, unless nothing will resume from it or ask for it."""
        has_failed_for_good = outcome.state == "failed" and outcome.cause in ("error", "diverged")
        if has_failed_for_good or self._session.is_pruned or self._is_replaced or self._session.early_outcome:
            return
        self._folder.scan_between_calls(now=True)
        if outcome.state == "complete":
            self._folder.send_result()
        else:
            self._folder.send(is_last=True)
