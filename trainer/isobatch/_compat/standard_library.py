"""Uses the private names of Python's own modules."""

import builtins
import io
import pathlib
import sys
from collections.abc import Callable
from typing import Any

caller_frame: Callable[[int], Any] = sys._getframe
"""Return the stack frame that is the given number of calls above the present one."""


def holders_of_open() -> list[Any]:
    """Return the objects through whose attribute `open` files are opened. Python 3.10 has one for pathlib."""
    accessor = getattr(pathlib, "_normal_accessor", None)
    return [builtins, io] if accessor is None else [builtins, io, accessor]
