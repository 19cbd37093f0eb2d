"""Holds every use of a private or undocumented name of torch, Lightning, torchmetrics, torchaudio or transformers.

Each has a case in tests/trainer/test_compat*.py, which says what a new release of a library has broken. Only torch is
imported at the top, so that importing this package loads no other library.
"""

from isobatch._compat.lightning_collectives import *  # noqa: F403
from isobatch._compat.lightning_internals import *  # noqa: F403
from isobatch._compat.other_libraries import *  # noqa: F403
from isobatch._compat.random_dispatch import *  # noqa: F403
from isobatch._compat.torch_internals import *  # noqa: F403
