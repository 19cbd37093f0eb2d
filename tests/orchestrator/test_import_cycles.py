"""import-linter is set to skip imports under `TYPE_CHECKING`, so this looks for the cycles that those would hide."""

import grimp


def test_no_package_has_an_import_cycle_even_for_types():
    graph = grimp.build_graph("isosweep", cache_dir=None)
    packages = [name for name in graph.modules if graph.find_children(name)]
    assert [edge for package in packages for edge in graph.nominate_cycle_breakers(package)] == []
