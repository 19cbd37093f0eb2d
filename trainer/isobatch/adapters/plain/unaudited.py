"""Names the modules whose cut calls no audit covers yet, so that a loop which resumes after them audits them first."""

from collections.abc import Iterable

from torch import nn

from isobatch.calls.splitter import CallSplitter


class UnauditedModules:
    """Holds those of the present run, and the `inherited` names of the run before it."""

    def __init__(self, splitter: CallSplitter, inherited: Iterable[str]) -> None:
        self._splitter = splitter
        self._inherited = set(inherited)
        self._not_called = set(self._inherited)

    def before_call(self, module: nn.Module) -> None:
        """Have the module's first call of each kind audited if it is an inherited one, even if it now fits."""
        if self._inherited and _name_of(module) in self._inherited:
            self._splitter.restore_unaudited([module])
            self._not_called.discard(_name_of(module))

    def names(self) -> list[str]:
        """Return the names as they are now, in order."""
        return sorted(self._not_called.union(map(_name_of, self._splitter.unaudited_modules())))


def _name_of(module: nn.Module) -> str:
    """Return a name that is the same in every run. Modules that share it are all audited, which does no harm."""
    return type(module).__qualname__
