"""Fetching a trial's checkpoint and sending its new ones, through the controller or the sweep's own URL."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

from isosweep import remote_checkpoints
from isosweep.agent.context import Context
from isosweep.client.connection import LeaseLost
from isosweep.protocol.agent_api import Assignment, Receipt
from isosweep.protocol.records import Checkpoint
from isosweep.remote_checkpoints import CHUNK, CorruptCheckpointError, Misconfigured, StoreError, UrlStore, receive
from isosweep.trial.messages import Saved

_OTHER_OPINIONS = 2
"""How many agents may fail to see a trial's folder before it is taken to have been deleted."""
_OUTAGE_SECONDS = 60
"""How long a trial's start waits for a checkpoint URL that fails."""


def fetch(
    context: Context, assignment: Assignment, target: Path, check: Callable[[], None], warn: Callable[[str], None]
) -> Checkpoint | None:
    """Download the trial's latest checkpoint that is whole. `check` is called meanwhile, and may raise to give up.

    Raises `StoreError` if this agent cannot use the sweep's URL, which it finds out before it trains.
    """
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return _fetch(context, assignment, target, check, warn)
        except StoreError as error:
            if isinstance(error, Misconfigured) or time.monotonic() > deadline:
                raise
            context.say_once(f"{error} Trying again.", again_after=600)
        context.stopping.wait(1)
        check()


def _fetch(
    context: Context, assignment: Assignment, target: Path, check: Callable[[], None], warn: Callable[[str], None]
) -> Checkpoint | None:
    holdings = assignment.holdings
    if holdings.url is not None and holdings.url not in context.checked_urls:
        remote_checkpoints.check_url(holdings.url)
        context.checked_urls.add(holdings.url)
    tries = assignment.attempt - max((point.attempt for point in holdings.checkpoints), default=-_OTHER_OPINIONS)
    if holdings.url is not None and tries <= _OTHER_OPINIONS and not UrlStore(holdings).exists():
        raise Misconfigured(f"the trial's checkpoints are not in {holdings.url}, as seen from here. Is it mounted?")

    def download(point: Checkpoint) -> None:
        through_controller = holdings.url is None
        chunks = (
            context.client.checkpoint(assignment.token, point.name)
            if through_controller
            else UrlStore(holdings).read(point.name)
        )
        receive(_checking(chunks, check), point, target)

    for point in reversed([point for point in holdings.checkpoints if point.resumable]):
        try:
            context.patiently(partial(download, point))
        except CorruptCheckpointError as error:
            warn(f"Warning: trial {assignment.number}: {error} It goes on from an earlier point.")
        else:
            return point
    return None


class CheckpointUpload:
    """A checkpoint on its way. However often it is sent, it is hashed once, and put at the sweep's URL once."""

    def __init__(self, context: Context, assignment: Assignment, saved: Saved) -> None:
        self._client, self._assignment, self.saved = context.client, assignment, saved
        self._is_shelved = False

    def replaces(self, older: "CheckpointUpload") -> bool:
        """Return whether the older one is of no use once this has arrived."""
        return self.saved.resumable >= older.saved.resumable and self.saved.is_result >= older.saved.is_result

    def send(self, check: Callable[[], None]) -> None:
        token, holdings = self._assignment.token, self._assignment.holdings
        if holdings.url is None:
            with self.saved.file.open("rb") as file:
                self._client.upload(token, self._point, _checking(iter(lambda: file.read(CHUNK), b""), check))
            return
        may_be_recorded, folder = self._is_shelved, UrlStore(holdings)
        if not self._is_shelved:
            folder.put(self.saved.file, self._point.name)
            self._is_shelved = True
        try:
            tidy(self._client.register(token, self._point))
        except LeaseLost:
            if not may_be_recorded:
                folder.remove(self._point.name)
            raise

    @cached_property
    def _point(self) -> Checkpoint:
        saved = self.saved
        with saved.file.open("rb") as file:
            return Checkpoint(
                attempt=self._assignment.attempt,
                updates=saved.updates,
                progress=saved.progress,
                sha256=hashlib.file_digest(file, "sha256").hexdigest(),
                size=saved.file.stat().st_size,
                resumable=saved.resumable,
                is_result=saved.is_result,
            )


def tidy(receipt: Receipt) -> None:
    for holdings in receipt.untidy:
        UrlStore(holdings).tidy()


def _checking(chunks: Iterable[bytes], check: Callable[[], None]) -> Iterator[bytes]:
    for chunk in chunks:
        check()
        yield chunk
