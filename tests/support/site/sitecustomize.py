"""Makes the processes that tests start share their imports, collect garbage less often, and not collect at their exit.

Importing Lightning makes a million objects and little garbage. Scanning them takes a sixth of a short process's time.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)
atexit.register(gc.freeze)

if "TEST_IMPORT_SERVERS" in os.environ:
    import shared_imports

    shared_imports.hand_over()
