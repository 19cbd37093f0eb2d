"""Points that follow from a seed and a number alone."""

import random
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from isosweep.sweepfile.cells import Params
from isosweep.sweepfile.parameters import Parameter

_BLOCK = 256
_SOBOL_POINTS = 2**30


def independent(parameters: Mapping[str, Parameter], seed: int, number: int | str) -> Params:
    """Pinning one parameter changes no other's draw."""
    return {name: p.at(random.Random(f"{seed}/{number}/{name}").random()) for name, p in parameters.items()}


def sobol(parameters: Mapping[str, Parameter], seed: int, number: int) -> Params:
    """The quantiles of Optuna's scrambled `QMCSampler`, through each parameter's own distribution."""
    varied = sorted(name for name, parameter in parameters.items() if parameter.kind != "constant")
    if not varied or number >= _SOBOL_POINTS:
        return independent(parameters, seed, number)
    quantiles = dict(zip(varied, _block(len(varied), seed, number // _BLOCK)[number % _BLOCK], strict=True))
    return {name: parameter.at(quantiles.get(name, 0)) for name, parameter in parameters.items()}


@lru_cache(8)
def _block(dimensions: int, seed: int, index: int) -> Any:
    from scipy.stats.qmc import Sobol  # slow to import

    sequence = Sobol(dimensions, seed=seed)
    return (sequence.fast_forward(index * _BLOCK) if index else sequence).random(_BLOCK).tolist()
