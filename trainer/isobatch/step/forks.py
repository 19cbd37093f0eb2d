"""Keeps a rank's loader workers from hanging as they start, on Python 3.11.

After a collective has returned, gloo's thread enters the interpreter to free its tensors. A child forked just then
inherits the interpreter's list of threads locked, and Python before 3.12 waits for that lock before it resets it.
"""

import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_LONGEST_WAIT_SECONDS = 5


@cache
def wait_for_gloo_before_forks() -> None:
    if sys.version_info < (3, 12) and sys.platform == "linux":
        os.register_at_fork(before=_settle)


def _settle() -> None:
    """Return once gloo's threads have slept through a pause in which the interpreter was free for them."""
    deadline, now = time.monotonic() + _LONGEST_WAIT_SECONDS, _activity()
    while now and time.monotonic() < deadline:
        time.sleep(0.001)
        before, now = now, _activity()
        if before == now and not any("running" in line for line in now):
            return


def _activity() -> list[str]:
    """Each gloo thread's state, and how often it has been switched out."""
    lines = []
    for status in Path("/proc/self/task").glob("*/status"):
        with suppress(OSError):  # the thread has ended
            if (text := status.read_text(errors="replace")).startswith("Name:\tpt_gloo"):
                lines += [line for line in text.splitlines() if line.startswith("State:") or "ctxt_switches" in line]
    return lines
