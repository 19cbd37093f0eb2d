"""Finds a torchvision or torchaudio that does not match the torch beside it, in the environment of any Python.

torchmetrics imports torchvision if it is there, so such a mismatch may keep Lightning itself from loading.
"""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

_COMPANIONS = ("torchvision", "torchaudio")
_IMPORT_SECONDS = 300
_MARK = "isosweep: "
_PROBE = f"""
import sys
sys.path = [folder for folder in sys.path if folder]
import json
from importlib import import_module, metadata, util

def tell(**facts):
    print("\\n{_MARK}" + json.dumps(facts), flush=True)

name = sys.argv[1]
if util.find_spec(name) is not None:
    import torch

    tell(torch=str(torch.__version__), error="importing it ends Python")
    for found in list(metadata.distributions(name=name))[:1]:
        tell(version=found.version, requires=found.requires or [], installed_torch=metadata.version("torch"))
    try:
        import_module(name)
    except Exception as error:
        tell(error=type(error).__name__ + ": " + str(error).strip().partition("\\n")[0])
    else:
        tell(error=None)
"""
"""Prints what it learns as it goes, since a compiled library that does not match may crash the process."""


def mismatches(python: str | Path = sys.executable, environment: Mapping[str, str] | None = None) -> list[str]:
    """Return a message for each companion that asks for another torch, or that cannot be imported beside this one.

    Each one that is installed is imported in a new process of that Python, which needs nothing of isosweep. If torch
    itself cannot be imported there, nothing is reported.
    """
    messages = []
    for name in _COMPANIONS:
        facts = _probe(python, name, environment)
        if facts and (reason := _why_mismatched(facts)):
            package = f"{name} {facts['version']}" if "version" in facts else name
            remedy = _remedy(name, facts["torch"])
            messages.append(f"{package} does not match torch {facts['torch']} in {python}: {reason}. {remedy}")
    return messages


def _probe(python: str | Path, name: str, environment: Mapping[str, str] | None) -> dict[str, Any]:
    """Return all that the probe has printed, which is nothing if the companion is not installed."""
    command = [python, "-c", _PROBE, name]
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:  # A slow disk is no mismatch.
        return {}
    facts: dict[str, Any] = {}
    for line in done.stdout.decode(errors="replace").splitlines():
        if line.startswith(_MARK):
            facts |= json.loads(line.removeprefix(_MARK))
    return facts


def _why_mismatched(facts: dict[str, Any]) -> str | None:
    reasons = []
    for requirement in map(Requirement, facts.get("requires", ())):
        is_on_torch = requirement.name == "torch" and requirement.marker is None
        if is_on_torch and not requirement.specifier.contains(facts["installed_torch"], prereleases=True):
            reasons.append(f"it needs {requirement}")
    if facts["error"]:
        reasons.append(f"it cannot be loaded ({facts['error']})")
    return ", and ".join(reasons) or None


def _remedy(name: str, torch_version: str) -> str:
    """Return the commands that replace the companion. Naming torch's version makes pip look for one that suits it."""
    release, _, build = torch_version.partition("+")
    install = f"pip install {name} torch=={release}"
    if re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", build):
        install += f" --index-url https://download.pytorch.org/whl/{build}"
    return f"Run `pip uninstall {name}` there and, if your code needs it, `{install}`, which keeps this torch."
