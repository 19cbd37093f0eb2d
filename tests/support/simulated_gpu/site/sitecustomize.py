"""Installs the simulated GPU as soon as the process has imported torch."""

import importlib.util
import runpy
import sys
from pathlib import Path


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load_torch = spec.loader.exec_module

        def load_and_install(module):
            load_torch(module)
            importlib.import_module("support.simulated_gpu.device").install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, TorchFinder())

_OTHER_SITE = Path(__file__).parents[2] / "site"  # This file hides that folder's, which every test's process needs.
if str(_OTHER_SITE) in sys.path:
    runpy.run_path(str(_OTHER_SITE / "sitecustomize.py"))
