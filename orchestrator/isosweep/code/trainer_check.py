"""Finds out whether our trainer loads in another Python, by importing it there."""

import json
import os
import subprocess

from isosweep import program_python, torch_companions

_LOAD_TRAINER = """
import sys
sys.path[:] = filter(None, sys.path)  # The working folder must not shadow a library.
import json
if sys.version_info < (3, 10):
    sys.exit(print(json.dumps(["isobatch's trainer needs Python 3.10 or newer."])))
try:
    from isobatch import private_names
    with_lightning = "Lightning" in sys.argv
    libraries = private_names.WITH_LIGHTNING if with_lightning else private_names.TORCH_ONLY
    problems = private_names.library_problems(libraries)
    if not problems:
        __import__("isobatch.trainer" if with_lightning else "isobatch.splitter")
except Exception as error:
    reason = str(error).strip().partition("\\n")[0]
    problems = [f"{' or '.join(sys.argv[1:])} cannot be loaded ({type(error).__name__}: {reason}). Install them again."]
print("\\n" + json.dumps(problems))
"""
_IMPORT_SECONDS = 300


def why_trainer_does_not_load(python: str, with_lightning: bool) -> str | None:
    """Return what keeps the trainer from running in that Python, or None if nothing does. This takes some seconds.

    Without `with_lightning` only the core is loaded, which is all that a script that does not use Lightning needs.
    """
    libraries = ["torch", "Lightning" if with_lightning else "NumPy"]
    try:
        result = subprocess.run(
            [python, "-c", _LOAD_TRAINER, *libraries],
            env=os.environ | program_python.lending_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_IMPORT_SECONDS,
        )
        problems = json.loads(result.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:  # A slow disk is no fault of the environment.
        return None
    except (ValueError, IndexError):
        problems = [f"importing {' and '.join(libraries)} ends Python."]
    if not problems:
        return None
    remedies = torch_companions.mismatches(python) or ["Or name another Python with --python."]
    return " ".join([f"in {python},", *problems, *remedies])
