"""Makes virtual environments that have nothing of ours, and only tiny packages that a test has written."""

import shutil
import venv

from support.folders import write


def bare_environment(folder, **versions):
    """Make the environment, with a package of each name and version, and give its Python."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    for name, version in versions.items():
        install_package(python, name, version)
    return python


def install_package(python, name, version, module=None):
    """Write a package and its metadata as an installer would, in place of any other version."""
    site_packages = next(python.parent.parent.glob("lib/*/site-packages"))
    for earlier in site_packages.glob(f"{name}-*.dist-info"):
        shutil.rmtree(earlier)
    source = f"{module or name}/__init__.py"
    files = {
        source: f"__version__ = {version!r}\n",
        f"{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{name}-{version}.dist-info/RECORD": f"{source},,\n",
    }
    write(site_packages, files)
