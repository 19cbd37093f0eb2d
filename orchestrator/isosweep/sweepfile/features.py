"""Lists the keys and values of a sweep that are newer than the first release, whose agents refuse them.

A feature is a key, as in `Training.tf32`, or one of a key's listed values, as in `Sweep.method=gp`.
"""

from collections.abc import Iterator
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel

SectionT = TypeVar("SectionT", bound=BaseModel)

_FIRST_RELEASE = {
    "Budget": "units updates",
    "EarlyTerminate": "type type=hyperband min_iter max_iter s eta strict",
    "Limits": "wall_time device_hours trial_time stall_time",
    "LrScaling": "rule reference_batch",
    "Metric": "name goal goal=minimize goal=maximize summary summary=last summary=best target",
    "Parameter": """
        distribution distribution=constant distribution=categorical distribution=categorical_w_probabilities
        distribution=int_uniform distribution=uniform distribution=q_uniform distribution=log_uniform
        distribution=log_uniform_values distribution=q_log_uniform distribution=q_log_uniform_values
        distribution=inv_log_uniform distribution=inv_log_uniform_values distribution=normal
        distribution=q_normal distribution=log_normal distribution=q_log_normal distribution=beta
        distribution=q_beta value values probabilities min max q mu sigma a b when
    """,
    "Pruner": """
        name name=median name=percentile name=successive_halving name=hyperband name=threshold name=patient
        name=wilcoxon name=nop n_startup_trials n_warmup_steps interval_steps n_min_trials percentile
        min_resource max_resource reduction_factor min_early_stopping_rate bootstrap_count lower upper patience
        min_delta wrapped_pruner p_threshold n_startup_steps
    """,
    "Sweep": """
        name description entity project recipe program command method method=bayes method=random method=grid
        method=gp method=cmaes method=qmc metric run_cap seed parameters nesting early_terminate pruner limits
        training
    """,
    "Training": """
        budget validations precision precision=32-true precision=64-true precision=16-mixed precision=bf16-mixed
        precision=bf16-true tf32 devices max_micro_batch equal_micro_batches lr_scaling checkpoint_every
        checkpoint_url
    """,
}
"""By section. Never add to this: a new key is then sent only when it is set, and only to agents that know it."""

RELEASED = frozenset(f"{section}.{word}" for section, words in _FIRST_RELEASE.items() for word in words.split())


def unset_new_keys(section: BaseModel) -> set[str]:
    """Return the section's newer keys that are at their defaults, which are left out when it is stored or sent."""
    kind = type(section)
    return {
        key
        for key, field in kind.model_fields.items()
        if f"{kind.__name__}.{key}" not in RELEASED
        and getattr(section, key) == field.get_default(call_default_factory=True)
    }


def without_new_keys(section: SectionT) -> SectionT:
    """Return a copy of the section in which its own newer keys are at their defaults."""
    kind = type(section)
    defaults = {
        key: field.get_default(call_default_factory=True)
        for key, field in kind.model_fields.items()
        if f"{kind.__name__}.{key}" not in RELEASED
    }
    return section.model_copy(update=defaults)


def needed_by(value: Any) -> set[str]:
    """Return the newer features that a sweep, or any part of one, uses."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return {feature for item in items for feature in needed_by(item)}
    if not isinstance(value, BaseModel):
        return set()
    kind, used = type(value), set()
    for key in kind.model_fields.keys() - unset_new_keys(value):
        item = getattr(value, key)
        used |= {f"{kind.__name__}.{key}", *needed_by(item)}
        if item in _listed_values(kind.model_fields[key].annotation):
            used.add(f"{kind.__name__}.{key}={item}")
    return used - RELEASED


def known(section: type[BaseModel]) -> set[str]:
    """Return the newer features that this version has in that section and those below it."""
    features = set()
    for key, field in section.model_fields.items():
        features.add(f"{section.__name__}.{key}")
        features.update(f"{section.__name__}.{key}={value}" for value in _listed_values(field.annotation))
        for kind in _types_in(field.annotation):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not section:
                features |= known(kind)
    return features - RELEASED


def _listed_values(annotation: Any) -> list[Any]:
    return [value for kind in _types_in(annotation) if get_origin(kind) is Literal for value in get_args(kind)]


def _types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types_in(argument)
