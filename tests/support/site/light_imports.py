"""Spares each process of the tests the costs that come only from the many packages in the tests' environment."""

import sys
from importlib.machinery import PathFinder


def _hide_optional_libraries(module):
    """Keep torchmetrics from importing what only BERTScore, plots and audio metrics need. That takes over a second."""
    module._TRANSFORMERS_GREATER_EQUAL_4_4 = False
    module._MATPLOTLIB_AVAILABLE = False
    module._SCIPI_AVAILABLE = False


def _hide_scipy(module):
    """Keep torchmetrics from importing scipy.signal, as it does before it has looked for its optional libraries."""
    is_available = module.package_available
    module.package_available = lambda name: name != "scipy" and is_available(name)


def _cache_entry_points(module):
    """Keep each new `Trainer` from reading the metadata of every installed package."""
    from functools import cache

    module.entry_points = cache(module.entry_points)


_CHANGES = {
    "torchmetrics.utilities.imports": _hide_optional_libraries,
    "lightning_utilities.core.imports": _hide_scipy,
    "lightning.fabric.utilities.registry": _cache_entry_points,
}


class _Finder:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in _CHANGES else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_change(module):
                load(module)
                _CHANGES[name](module)

            spec.loader.exec_module = load_and_change
        return spec


def install():
    """Make those changes as the modules are imported."""
    sys.meta_path.insert(0, _Finder())
