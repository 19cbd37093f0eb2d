"""Holds the core's and the recipes' uses of other libraries' private or undocumented names. Adapters have their own.

Each has a case in tests/trainer/test_compat*.py, which says what a new release of a library has broken, and a line in
`isobatch.private_names`, which looks for it at start-up. Only torch is imported at the top, so that importing this
package loads no other library.
"""

from isobatch._compat.other_libraries import *  # noqa: F403
from isobatch._compat.random_dispatch import *  # noqa: F403
from isobatch._compat.standard_library import *  # noqa: F403
from isobatch._compat.torch_internals import *  # noqa: F403
from isobatch._compat.wrapper_tensors import *  # noqa: F403
