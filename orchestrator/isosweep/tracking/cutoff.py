"""Ending W&B's wait to close a run once that has stopped getting anywhere.

The client's own time limit would also cut short a large upload to a healthy server.
"""

import logging
import threading
import time
from contextlib import suppress

import httpx
import psutil

from isosweep.tracking.login import base_url

log = logging.getLogger("isosweep")

_PING_SECONDS = 2
_QUIET_SECONDS = (2, 15, 120)
"""With no data moving, the server must answer after the first. Even so it is given up after the second, and a
second more for each 10 MB that it has been sent, up to the third."""
_MOVING_BYTES = 2**18


class Cutoff:
    """Watches the W&B processes below this one, from now until `cancel`."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self.has_fired = False
        threading.Thread(target=self._watch, daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self) -> None:
        since, first = time.monotonic(), None
        while not self._cancelled.wait(0.5) and (cores := _cores()):
            moved = sum(map(_bytes_moved, cores))
            if first is None:
                first = before = moved
            if moved - before > _MOVING_BYTES:
                since, before = time.monotonic(), moved
            quiet, (least, usual, most) = time.monotonic() - since, _QUIET_SECONDS
            is_over = quiet > min(usual + (moved - first) / 1e7, most) or (quiet > least and not _answers())
            if is_over and not self._cancelled.is_set():
                self.has_fired = True
                log.warning("W&B did not take the end of a run in time. `sweep sync` delivers the rest later.")
                for core in cores:
                    with suppress(psutil.Error):
                        core.kill()
                return


def _cores() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (process.name() == "wandb-core" and process.status() != psutil.STATUS_ZOMBIE)
    return found


def _bytes_moved(process: psutil.Process) -> int:
    with suppress(psutil.Error, OSError, AttributeError, ValueError, RuntimeError):
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0


def _answers() -> bool:
    """No key or data is sent, so a refusal is an answer, and the certificate does not matter."""
    try:
        with httpx.Client(base_url=base_url(), timeout=_PING_SECONDS, verify=False) as client:
            ping = {"query": "query Ping { __typename }"}
            statuses = (client.post(path, json=ping).status_code for path in ("graphql", "files/-/-/-/file_stream"))
            return all(status < 500 and status != 429 for status in statuses)
    except (httpx.HTTPError, httpx.InvalidURL):
        return False
