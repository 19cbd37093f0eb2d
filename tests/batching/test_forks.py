import os
import sys
import threading
import time
from pathlib import Path

import pytest

from isobatch.distributed import wait_for_gloo_before_forks


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later versions reset the lock first")
@pytest.mark.parametrize(("name", "is_awaited"), [("pt_gloo_runloop", True), ("another", False)])
def test_a_fork_waits_until_gloos_threads_are_idle(name, is_awaited):
    named, forked, finished = threading.Event(), threading.Event(), threading.Event()

    def work():
        Path("/proc/thread-self/comm").write_text(name)
        named.set()
        until = time.monotonic() + (0.3 if is_awaited else 60)
        while time.monotonic() < until and not forked.is_set():
            pass
        finished.set()

    wait_for_gloo_before_forks()
    thread = threading.Thread(target=work)
    thread.start()
    named.wait()
    if (child := os.fork()) == 0:
        os._exit(finished.is_set())
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == is_awaited
