"""An error is judged alike in a recipe, in a Python program that sends it, and in a program that only prints it."""

import errno
import traceback

import pytest

import isobatch
from isosweep.errors import InputError
from isosweep.trial.failures import Failure, ending_of_error


def raised(error):
    with pytest.raises(type(error)) as caught:
        raise error
    return caught.value


@pytest.mark.parametrize(
    ("error", "cause", "blames_machine", "is_disk_full"),
    [
        (KeyError("a bug"), "error", False, False),
        (isobatch.DivergedError("any words"), "diverged", False, False),
        (isobatch.DoesNotFitError("any words"), "too_big", False, False),
        (isobatch.InexactSplitError("any words"), "too_big", False, False),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "too_big", False, False),
        (RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED"), "error", True, False),
        (ModuleNotFoundError("No module named 'timm'"), "error", True, False),
        (FileNotFoundError(errno.ENOENT, "No such file"), "error", True, False),
        (OSError(errno.ENOSPC, "No space left on device"), "error", True, True),
    ],
)
def test_an_exception_and_its_printed_form_end_a_trial_alike(error, cause, blames_machine, is_disk_full):
    printed = "".join(traceback.format_exception(raised(error)))
    for ending in (ending_of_error(error), Failure.last_in(printed).ending("")):
        assert (ending.outcome.cause, ending.blames_machine, ending.is_disk_full) == (
            cause,
            blames_machine,
            is_disk_full,
        )
        assert ending.outcome.fits_inexactly == isinstance(error, isobatch.InexactSplitError)


def test_a_full_disk_is_known_by_its_code_also_behind_an_error_of_ours():
    error = raised(InputError("any words"))
    error.__context__ = OSError(errno.ENOSPC, "in another language")
    ending = ending_of_error(error)
    assert (ending.is_disk_full, ending.bad_input, ending.outcome.error) == (True, True, "any words")
