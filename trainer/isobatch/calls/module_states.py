"""Keeps the `CallState` of each module and kind of call, and says which of them await an audit."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import nn

from isobatch.calls.call import Call
from isobatch.calls.state import CallState
from isobatch.engine.audit_schedule import AuditSchedule


class ModuleStates:
    """Holds the states of a loop's modules, without keeping those alive."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[nn.Module, dict[tuple[torch.device, str], CallState]] = WeakKeyDictionary()
        self._inherited: WeakKeyDictionary[nn.Module, Mapping[str, Sequence[str]]] = WeakKeyDictionary()

    def of(self, call: Call) -> CallState:
        """Return the state of the calls that are like this one."""
        by_kind = self._states.setdefault(call.module, {})
        kind = _kind_of(call)
        if (call.device, kind) not in by_kind:
            state = by_kind[call.device, kind] = CallState.of(call.layers, call.parameters)
            if call.module in self._inherited:
                state.audits = AuditSchedule(unaudited_since=0, is_resumed=True)
                state.inherited_layers = set(self._inherited[call.module].get(kind, ()))
        return by_kind[call.device, kind]

    def modules(self) -> list[nn.Module]:
        """Return the modules that have been called."""
        return list(self._states)

    def all(self) -> list[CallState]:
        """Return the states of all modules."""
        return [state for by_kind in list(self._states.values()) for state in by_kind.values()]

    def unaudited(self) -> dict[nn.Module, dict[str, list[str]]]:
        """Return the modules whose latest cut calls no audit covers, with the layers that each kind of call has cut."""
        unaudited: dict[nn.Module, dict[str, list[str]]] = {}
        for module, by_kind in list(self._states.items()):
            for (_, kind), state in by_kind.items():
                if state.audits.unaudited_since is not None:
                    unaudited.setdefault(module, {})[kind] = sorted(state.inherited_layers | state.unaudited_layers)
        return unaudited

    def restore_unaudited(self, module: nn.Module, layers: Mapping[str, Sequence[str]]) -> None:
        """Take up one item of an earlier run's `unaudited`.

        The module's first calls are audited, cut or not. The audit also fails if this run's checks would keep one of
        those layers whole.
        """
        self._inherited[module] = layers


def _kind_of(call: Call) -> str:
    """Return a name for the kind of call, which is the same in every run and on every device."""
    return str((call.has_gradients, call.module.training, tuple(each.ndim for each in call.inputs[:1])))
