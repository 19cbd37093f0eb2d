"""Decides on a sweep for a script: its command, its method, its metric and its parameters."""

import ast
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from isosweep.code.frameworks import Framework, guess_framework
from isosweep.code.init.folders import folder_doubts
from isosweep.code.init.inputs.detection import find_interface
from isosweep.code.init.metrics.candidate import Candidate
from isosweep.code.init.metrics.doubts import metric_doubts
from isosweep.code.init.metrics.ranking import ranked_metrics
from isosweep.code.init.parameters import Entry, constant, searched_parameters
from isosweep.code.init.roles import Roles, find_roles
from isosweep.code.init.settings import Interface, Setting
from isosweep.code.init.source.names import library_calls, resolved
from isosweep.code.init.source.project import Project, short_path
from isosweep.code.init.source.syntax import argument, is_main_guard
from isosweep.errors import InputError

_TRIAL_DIR = "${trial_dir}"


@dataclass
class Draft:
    """Holds all that a new sweep file says."""

    script: str
    program: str
    """The script's path, or its module's name if it must run with `-m`."""
    command: list[str]
    framework: Framework | None
    can_resume: bool
    interface: str
    """How the script takes its settings, in a few words."""
    metrics: list[Candidate]
    """The candidates, of which the first is used."""
    parameters: list[Entry] = field(default_factory=list)
    seed: int | None = None
    """The sweep's own seed, if the script gets that in place of its default one."""
    notes: list[str] = field(default_factory=list)
    command_doubts: list[str] = field(default_factory=list)
    metric_doubts: list[str] = field(default_factory=list)
    parameter_doubts: list[str] = field(default_factory=list)

    @property
    def doubts(self) -> list[str]:
        """Sentences on all that the user must check or fill in."""
        return [*self.command_doubts, *self.metric_doubts, *self.parameter_doubts]


def draft_sweep(script: Path, arguments: list[str]) -> Draft:
    """Return a sweep for the script run with those arguments. Raises `InputError` if it cannot be swept as it is."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Parsing warns of the escapes in the user's strings.
            return _draft(Project(script), arguments)
    except RecursionError:
        raise InputError(f"{script} is nested too deeply to be read. Write its sweep file by hand.") from None


def _draft(project: Project, arguments: list[str]) -> Draft:
    interface = find_interface(project, arguments)
    framework = interface.framework or guess_framework(project.text)
    has_trainer = framework in (Framework.LIGHTNING, Framework.HUGGING_FACE)
    script = short_path(project.script.file)
    path = f"./{script}" if script.startswith("-") else script
    as_module = ["-m"] if project.has_relative_imports else []
    draft = Draft(
        script=script,
        program=project.module_name if as_module else path,
        command=["${env}", "${interpreter}", *as_module, "${program}", *interface.arguments],
        framework=framework,
        can_resume=has_trainer or b"SWEEP_CHECKPOINT_DIR" in project.text,
        interface=interface.description,
        metrics=ranked_metrics(project, framework, interface.config),
        notes=[*interface.notes],
    )
    roles = find_roles(project, interface.settings)
    draft.parameters, draft.parameter_doubts = searched_parameters(roles, interface.settings)
    if roles.length:
        draft.parameters.append(constant(roles.length.name, roles.length.default, "how long each trial trains"))
    _add_seed(project, draft, interface, roles.seed)
    _add_folders(draft, interface, roles.folders)
    draft.notes += _weights_notes(project, draft)
    draft.command_doubts = [*interface.doubts, *_missing_arguments(interface, roles), *_entry_doubts(project)]
    draft.command_doubts += folder_doubts(interface.settings)
    draft.metric_doubts = metric_doubts(draft.metrics)
    return draft


def _add_seed(project: Project, draft: Draft, interface: Interface, seed: Setting | None) -> None:
    """Let `sweep repeat` vary the script's seed. It varies a parameter named `seed`, or else `SWEEP_SEED`."""
    if seed is None:
        calls = project.calls("manual_seed", "seed_everything", "set_seed")
        fixed = [call for call in calls if isinstance(resolved(project, argument(call, "seed", 0)), ast.Constant)]
        if fixed and b"SWEEP_SEED" not in project.text:
            draft.notes.append(f"{project.place_of(fixed[0])} fixes the seed, so `sweep repeat` cannot vary it.")
        return
    is_usable = type(seed.default) is int and 0 <= seed.default < 2**32
    value = seed.default if is_usable else 1  # Some scripts take 0 for no seed.
    if seed.name == "seed":
        draft.parameters.append(constant("seed", value, "`sweep repeat` varies this"))
    elif interface.prefix is not None:
        draft.seed = value
        _add_argument(draft, f"{interface.prefix}{seed.name}=${{envvar:SWEEP_SEED}}")
    else:
        draft.seed = value
        draft.parameters.append(constant(seed.name, "${envvar:SWEEP_SEED}", "`sweep repeat` varies this"))


def _add_folders(draft: Draft, interface: Interface, folders: list[Setting]) -> None:
    """Point the script's output at the trial's own folder. A config's copy gets it only as a parameter."""
    has_config_copy = any("${config:" in item for item in interface.arguments)
    for folder in folders:
        if interface.prefix is None or has_config_copy:
            draft.parameters.append(constant(folder.name, _TRIAL_DIR, "each trial writes in a folder of its own"))
        else:
            _add_argument(draft, f"{interface.prefix}{folder.name}={_TRIAL_DIR}")


def _weights_notes(project: Project, draft: Draft) -> list[str]:
    """Return a note if a script that does not resume saves its weights outside the trial's own folder."""
    saves = library_calls(project, "torch", "save")
    has_folder = _TRIAL_DIR in str([draft.command, draft.parameters])
    if not saves or has_folder or draft.can_resume:
        return []
    return [
        f"{project.place_of(saves[0])} saves outside the trial's folder, so `sweep best --checkpoint` cannot fetch "
        "the weights. For that, save in the folder that the variable SWEEP_CHECKPOINT_DIR names."
    ]


def _add_argument(draft: Draft, item: str) -> None:
    """Add an item to the command, next to the parameters."""
    last_macro = max(place for place, known in enumerate(draft.command) if known.startswith("${args"))
    draft.command.insert(last_macro + 1, item)


def _missing_arguments(interface: Interface, roles: Roles) -> list[str]:
    supplied = {setting.name.lstrip("-") for setting in roles.chosen}
    examples = [example for name, example in interface.required.items() if name not in supplied]
    if not examples:
        return []
    return [f"The script requires {' '.join(examples)}. Add that to `command`, or give it to `sweep init` after `--`."]


def _entry_doubts(project: Project) -> list[str]:
    """Return a doubt if running the script would only define things, as for a package's entry point."""
    body = project.script.tree.body
    has_main = any(isinstance(statement, ast.FunctionDef) and statement.name == "main" for statement in body)
    is_named = any(isinstance(node, ast.Name) and node.id == "main" for node in ast.walk(project.script.tree))
    if not has_main or is_named or any(map(is_main_guard, body)):
        return []
    return ["Nothing in the script calls its main. Start `command` with the command that does, in place of Python."]
