"""Checks how this machine's cores are counted."""

import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cores_follow_the_affinity_and_counting_them_sets_no_variable(monkeypatch):
    monkeypatch.delenv("KMP_INIT_AT_FORK", raising=False)
    code = (
        "import os\n"
        "from isosweep import host\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "before = dict(os.environ)\n"
        "print(host.cpu_count(), dict(os.environ) == before)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1 True\n"
