import tomllib

import pytest

from isobatch.versions import LOWEST, why_too_old
from support.paths import REPOSITORY


@pytest.mark.parametrize("package", LOWEST)
def test_the_lowest_versions_are_those_that_pyproject_allows(package):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    dependencies = project["dependencies"] + project["optional-dependencies"]["examples"]
    major, minor = LOWEST[package]
    assert f"{package}>={major}.{minor}" in dependencies


@pytest.mark.parametrize("version", ["2.8.0", "2.8.0a0+5228986c39.nv25.06", "2.10.0+cu128", "3.0.0.dev20270101"])
def test_a_supported_version_passes(version):
    assert why_too_old("torch", version) is None


@pytest.mark.parametrize(
    ("package", "version"), [("torch", "2.7.1+cu118"), ("torch", "1.13.1"), ("lightning", "2.4.0")]
)
def test_an_older_version_is_named_with_the_one_to_install(package, version):
    message = why_too_old(package, version)
    assert (
        f"{package} {version} is too old" in message
        and "Install {} {}.{} ".format(package, *LOWEST[package]) in message
    )
