"""Follows the updates and the audits of a program's own loop. `script.plain.program_hook` is the other end."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from isosweep.trial.program.folder import ProgramFolder
from isosweep.trial.session import TrialSession


class ProgramLoop:
    """Counts a loop's updates over all attempts, and tells the session which of its work the audits cover.

    The loop saves its own checkpoints, so what a later attempt must know of it is kept in `TrialSession.loop`. That
    has the `updates`, and under `unaudited` the modules whose latest cut calls no audit covers.
    """

    def __init__(self, session: TrialSession, folder: ProgramFolder) -> None:
        self._session = session
        self._folder = folder
        self._attempt_updates = 0
        self._inherited: dict[str, Any] = {}
        """The modules that the attempt before this one has left unaudited, until they have passed an audit."""
        self._unaudited_by_pid: dict[int, dict[str, Any]] = {}
        self._owns_doubt = False
        """Whether the loop's are the only unaudited updates. Its audits say nothing of a trainer's."""
        if session.loop is not None:
            session.updates = session.loop["updates"] or None
            if not session.is_audited and session.loop["unaudited"]:
                self._inherited = session.loop["unaudited"]
                self._owns_doubt = True

    @property
    def has_updated(self) -> bool:
        """Whether the loop has made an update in this attempt."""
        return self._attempt_updates > 0

    def on_started(self, pid: int) -> dict[str, Any]:
        """Tell a process that makes its first module call which `unaudited` modules it must audit first."""
        if self._inherited:
            self._unaudited_by_pid[pid] = self._inherited
        return {"unaudited": self._inherited}

    def on_updates(self, count: int) -> None:
        """Count updates, after pairing any file that was saved before them with the earlier count."""
        self._folder.scan_between_calls(now=True)
        self.add_updates(count)

    def add_updates(self, count: int) -> None:
        """Count updates. If the program has started again by itself, only this attempt's count."""
        self._attempt_updates += count
        if self._attempt_updates and (count or self._session.loop is None):
            earlier = self._session.loop
            self._session.updates = self._attempt_updates if earlier is None else earlier["updates"] + count
            self._store(self._session.updates)

    def on_audited(self, pid: int, unaudited: dict[str, Any]) -> None:
        """Take note of the modules of a rank whose cut calls no audit covers at present."""
        session = self._session
        self._folder.scan_between_calls(now=True)
        if not unaudited:
            self._unaudited_by_pid.pop(pid, None)
        else:
            self._unaudited_by_pid[pid] = unaudited
        if not self._unaudited_by_pid:
            self._inherited = {}
            if self._owns_doubt:
                self._owns_doubt = False
                session.set_audited(True)
        elif session.is_audited:
            self._folder.send(is_last=False)  # If it were sent later, it would have to wait for the next audit.
            self._owns_doubt = True
            session.set_audited(False)
        self._store(session.loop["updates"] if session.loop else 0)

    def roll_back(self, failed_modes: Sequence[str], cause: str, to_start: bool) -> None:
        """Take the trial back to the last time that audits covered all calls. With a trainer, that is not known."""
        self._session.roll_back(failed_modes, cause, to_start=to_start or self._folder.fits.has_begun)

    def _store(self, updates: int) -> None:
        unaudited = dict(ChainMap(*self._unaudited_by_pid.values(), self._inherited))
        self._session.loop = {"updates": updates, "unaudited": unaudited}
