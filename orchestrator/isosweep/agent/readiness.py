"""Decides whether this machine has a sweep's code, packages and data, before it takes one of its trials."""

import time
from functools import partial
from pathlib import Path

from isosweep import program_python
from isosweep.agent.context import Context
from isosweep.code import comparison
from isosweep.code.code_copy import CodeCopy, fetch_copy
from isosweep.code.python_check import PythonCheck, check_python
from isosweep.code.requirements import find_requirements
from isosweep.code.same_data import LocalData, MissingDataError
from isosweep.errors import SweepError
from isosweep.protocol.agent_api import CodeVersion, DataOffer
from isosweep.protocol.packages import describe_difference
from isosweep.protocol.records import DataDigests
from isosweep.script.connection import as_message

_MISSING_CODE_ADVICE = (
    "Start the agent in the folder that has the code, copy the launcher's code here, or launch with --ship-code."
)
_CHANGED_CODE_ADVICE = (
    "If you have mended the code, run the sweep's `sweep launch` command again. Otherwise, copy the launcher's code "
    "there, or start the agent with --ignore-code-mismatch."
)
_DATA_ADVICE = "Copy the data here. If it was meant to change, launch with --new."
_DATA_CHECK_SHARE = 0.05
"""The largest share of the time that goes to looking for changes in data that has matched."""
_MAX_REASON_LENGTH = 5000


class Readiness:
    """Checks each sweep before each lease. With `ignore_code`, other code or a missing package only gives a warning."""

    def __init__(self, context: Context, ignore_code: bool) -> None:
        self._context = context
        self._ignore_code = ignore_code
        self.is_checking = False
        """Whether a sweep is being checked. The first check of a large data set takes long, and is no idle time."""
        self._copies: dict[str, CodeCopy] = {}
        """The shipped code that has been fetched, by `CodeVersion.key`."""
        self._python_checks: dict[str, PythonCheck] = {}
        self._reference_data: dict[str, DataDigests] = {}
        self._data_matches_until: dict[str, float] = {}

    def why_not_ready(self, version: CodeVersion) -> str | None:
        """Return why this agent takes no trial of that sweep, and say so once. Returns None if it is ready."""
        Path.cwd()  # This raises if the agent's folder has been deleted, which must end the agent.
        self.is_checking = True
        try:
            self._fetch_copy(version)
            reason = self._check_code(version) or self._check_python(version) or self._check_data(version)
        except OSError as error:
            reason = f"its shipped code cannot be fetched or unpacked ({error}). Free some space, or launch it again."
        except SweepError as error:
            reason = str(error)
        finally:
            self.is_checking = False
        if reason is None:
            return None
        self._context.echo_once(f"Taking no trial of {version.sweep}: {reason}")
        return as_message(reason, _MAX_REASON_LENGTH)

    def copy_of(self, version: CodeVersion | None) -> CodeCopy | None:
        """Return the shipped code of a sweep for which this agent is ready, or None if it ships none."""
        return self._copies.get(version.key) if version else None

    def python_of(self, version: CodeVersion | None) -> PythonCheck:
        """Return what was found in the Python that runs a sweep for which this agent is ready."""
        return self._python_checks[version.key] if version else PythonCheck()

    def _working_dir(self, version: CodeVersion) -> Path:
        copy = self.copy_of(version)
        return copy.working_dir if copy else Path.cwd()

    def _fetch_copy(self, version: CodeVersion) -> None:
        """Fetch the sweep's shipped code, unless it has none or that has been done."""
        context = self._context
        known = self.copy_of(version)
        if version.archive is None or (known is not None and known.folder.exists()):
            return
        download = partial(context.client.code_archive, version.archive)
        fetch = partial(fetch_copy, context.settings.home, version.sweep_key, version.archive, download)
        copy = context.retry_until_reachable(fetch)
        copy.link_local_files(version.data_paths)
        if copy.manifest.is_project:
            context.echo_once(f"Trials of {version.sweep} run in {copy.folder}, a copy of the launcher's project.")
        self._copies[version.key] = copy

    def _check_python(self, version: CodeVersion) -> str | None:
        """Return what the sweep's Python lacks. Once that has passed, it is checked only if its packages change."""
        known = self._python_checks.get(version.key)
        if known is not None and known.is_current() and (self._ignore_code or not known.problem):
            return None
        copy = self.copy_of(version)
        if copy is None:
            imports = version.imports
            if not imports.required:  # The launcher may have had no copy of the code.
                imports = find_requirements(version.spec, version.spec.modules).imports
            check = check_python(version.spec, imports, loads_trainer=True)
        else:
            copy.link_local_files(version.data_paths)  # The command may name a Python inside the project.
            check = check_python(
                version.spec, version.imports, copy.manifest, copy.import_dirs, copy.working_dir, loads_trainer=True
            )
        self._python_checks[version.key] = check
        if check.problem and not self._ignore_code:
            return check.problem
        echo_once = self._context.echo_once
        if check.problem or check.warning:
            echo_once(f"warning: running {version.sweep} although {check.problem or check.warning}")
        if difference := describe_difference(check.packages or {}, version.imports.versions, "the launcher"):
            echo_once(f"warning: running {version.sweep} with {difference}")
        if version.spec.recipe and program_python.chosen() and not program_python.is_own(program_python.chosen()):
            echo_once(f"{version.sweep} has a recipe, which runs in isosweep's own Python whatever --python says.")
        return None

    def _check_code(self, version: CodeVersion) -> str | None:
        difference = comparison.difference(version.code, self._working_dir(version))
        if difference is None:
            return None
        if self._ignore_code:
            self._context.echo_once(f"warning: running {version.sweep} although {difference.text}.")
            return None
        advice = _MISSING_CODE_ADVICE if difference.is_missing else _CHANGED_CODE_ADVICE
        return f"{difference.text}. {advice}"

    def _check_data(self, version: CodeVersion) -> str | None:
        """Compare the data with the sweep's. If the sweep has no digests yet, this machine's become its own."""
        context = self._context
        started_at = time.monotonic()
        if not version.data_paths or started_at < self._data_matches_until.get(version.key, 0):
            return None
        if copy := self.copy_of(version):
            copy.link_local_files(version.data_paths)
        try:
            data = LocalData(version.data_paths, self._working_dir(version), context.settings.home, context.echo_once)
        except MissingDataError as error:
            problem = str(error).replace(str(self._working_dir(version)), str(Path.cwd()))  # The copy only links to it.
            return f"{problem} Copy the data to this machine, and start the agent in the folder that has it."
        if version.key not in self._reference_data:
            offer = DataOffer(sweep=version.sweep, digests=data.summary(context.info.name))
            self._reference_data[version.key] = context.retry_until_reachable(partial(context.client.offer_data, offer))
        if difference := data.difference(self._reference_data[version.key]):
            return f"{difference} {_DATA_ADVICE}"
        seconds = time.monotonic() - started_at
        self._data_matches_until[version.key] = started_at + seconds / _DATA_CHECK_SHARE
        return None
