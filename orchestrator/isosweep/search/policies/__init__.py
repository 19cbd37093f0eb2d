"""Holds a policy for each kind of search, and picks the one that a sweep asks for."""

from isosweep.search.policies.base import Policy
from isosweep.search.policies.freeze_thaw import FreezeThawPolicy
from isosweep.search.policies.ladder import LadderPolicy
from isosweep.search.policies.sampler import SamplerPolicy
from isosweep.search.state import SearchState


def make_policy(sweep: SearchState) -> Policy:
    """Return a new policy for the sweep."""
    if sweep.spec.ladder:
        return LadderPolicy(sweep)
    if sweep.spec.method == "freeze_thaw":
        return FreezeThawPolicy(sweep)
    return SamplerPolicy(sweep)
