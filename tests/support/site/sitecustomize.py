"""Makes the processes that tests start quicker to start and to end."""

import atexit
import gc
import os

import light_imports

light_imports.install()
# Importing Lightning makes a million objects and little garbage. Scanning them takes a sixth of a short process's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

if "TEST_IMPORT_SERVERS" in os.environ:
    import shared_imports

    shared_imports.hand_over()
