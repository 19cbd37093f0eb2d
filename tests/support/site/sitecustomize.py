"""Makes the processes that tests start collect garbage less often, and not at their exit.

Importing Lightning makes a million objects and little garbage. Scanning them takes a sixth of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
