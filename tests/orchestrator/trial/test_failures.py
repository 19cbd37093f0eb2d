"""How an error is judged in a recipe, in a Python program that sends it, and in a program that only prints it."""

import errno
import traceback

import pytest
import torch

import isobatch
from isosweep.errors import InputError
from isosweep.script.connection import describe_error
from isosweep.trial.failures import Failure, ending_of_error


def raised(error):
    with pytest.raises(type(error)) as caught:
        raise error
    return caught.value


def wrapped(cause, message="training failed"):
    error = RuntimeError(message)
    error.__cause__ = cause
    return error


def endings(error):
    """Return the ends of a recipe, of a program that sends the error, and of one that prints it."""
    printed = "".join(traceback.format_exception(raised(error)))
    failures = Failure(**describe_error(error)), Failure.last_in(printed)
    return [ending_of_error(error), *(failure.program_ending("", has_logged=True) for failure in failures)]


@pytest.mark.parametrize(
    ("error", "recipe_cause", "blames_machine", "program_cause"),
    [
        (KeyError("a bug"), "error", False, "error"),
        (isobatch.DivergedError("any words"), "diverged", False, "diverged"),
        (isobatch.DoesNotFitError("any words"), "too_big", False, "too_big"),
        (isobatch.InexactSplitError("any words"), "too_big", False, "too_big"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "too_big", False, "too_big"),
        (RuntimeError("CUDA error: out of memory"), "error", True, "too_big"),
        (RuntimeError("RESOURCE_EXHAUSTED"), "error", False, "too_big"),
        (RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED"), "error", True, "error"),
        (RuntimeError("NCCL error"), "error", True, "unproven"),
        (ModuleNotFoundError("No module named 'timm'"), "error", False, "unproven"),
        (FileNotFoundError(errno.ENOENT, "No such file"), "error", True, "unproven"),
        (OSError(errno.ENOSPC, "No space left on device"), "error", True, "unproven"),
        (TimeoutError("slow"), "error", True, "error"),
        (ConnectionResetError(errno.ECONNRESET, "reset"), "error", True, "error"),
        (RuntimeError("training failed: DoesNotFitError('no room')"), "too_big", False, "too_big"),
    ],
)
def test_what_an_error_says_about_its_trial_and_its_machine(error, recipe_cause, blames_machine, program_cause):
    ends = endings(error)
    assert [ending.outcome.cause for ending in ends] == [recipe_cause, program_cause, program_cause]
    assert ends[0].blames_machine == blames_machine
    for ending in ends:
        assert ending.is_disk_full == ("No space" in str(error))
        assert ending.outcome.fits_inexactly == isinstance(error, isobatch.InexactSplitError)


@pytest.mark.parametrize(
    ("cause", "expected"), [(isobatch.DoesNotFitError(), ["too_big"] * 2), (FileNotFoundError(), ["error", "unproven"])]
)
def test_an_error_is_judged_with_those_that_it_was_raised_from(cause, expected):
    assert [ending.outcome.cause for ending in endings(wrapped(wrapped(cause)))[:2]] == expected


def test_taken_memory_is_known_wherever_the_message_goes():
    error = isobatch.DoesNotFitError("any words")
    assert not any(ending.outcome.memory_was_taken for ending in endings(error))
    error.memory_was_taken = True
    for form in (error, wrapped(error, repr(error)), isobatch.DoesNotFitError(f"Rank 1 failed: {error}")):
        assert all(ending.outcome.memory_was_taken for ending in endings(form))


def test_a_full_disk_is_known_by_its_words_also_beside_another_code():
    error = RuntimeError("IO error: No space left on device (os error 28)")
    error.__context__ = FileNotFoundError(errno.ENOENT, "No such file")
    assert all(ending.is_disk_full for ending in endings(error))


def test_a_full_disk_is_known_by_its_code_also_behind_an_error_of_ours():
    error = raised(InputError("any words"))
    error.__context__ = OSError(errno.ENOSPC, "in another language")
    ending = ending_of_error(error)
    assert (ending.is_disk_full, ending.bad_input, ending.outcome.error) == (True, True, "any words")
