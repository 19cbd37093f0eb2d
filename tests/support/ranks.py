"""Keeps gloo's ranks quick on a machine whose cores are all busy."""

import os
import sys


def avoid_preemption():
    """Keep this process's threads from taking the core as they wake, which makes an exchange three times as quick.

    Gloo's network thread spins on a lock if it has interrupted the thread that holds it.
    """
    if sys.platform == "linux":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
