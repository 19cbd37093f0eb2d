"""Describes the cut calls that no audit covers yet, so that a loop which resumes after them audits them first."""

from weakref import WeakKeyDictionary

from torch import nn

from isobatch.adapters.plain.hook import Unaudited
from isobatch.calls.splitter import CallSplitter
from isobatch.memory import total_bytes


class UnauditedCalls:
    """Holds those of the present run, and those that it has `inherited` from the run before it."""

    def __init__(self, splitter: CallSplitter, inherited: Unaudited) -> None:
        self._splitter = splitter
        self._inherited = inherited
        self._not_called = dict(inherited)
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def before_call(self, module: nn.Module) -> None:
        """Have the module's first call of each kind audited if it is an inherited one, even if it now fits."""
        if self._inherited and (name := self._name_of(module)) in self._inherited:
            self._splitter.states.restore_unaudited(module, self._inherited[name])
            self._not_called.pop(name, None)

    def describe(self) -> Unaudited:
        """Return them as they are now."""
        unaudited = self._splitter.states.unaudited()
        return self._not_called | {self._name_of(module): layers for module, layers in unaudited.items()}

    def _name_of(self, module: nn.Module) -> str:
        """Return a name that is the same in every run. Modules that share it are all audited."""
        if module not in self._names:
            self._names[module] = f"{type(module).__qualname__} of {total_bytes(module.parameters())} bytes"
        return self._names[module]
