"""Imports point one way inside api/ too, and only the route table knows a dialect."""

from graphlib import TopologicalSorter

from tests.test_layers import ROOT, imports

FOLDERS = ["http", "openai", "anthropic", "generation", "structured", "text"]  # Each may import those behind it.
DIALECTS = {"openai", "anthropic"}
FILES = {path.relative_to(ROOT / "api").with_suffix("").parts: path for path in (ROOT / "api").rglob("*.py")}


def imported_by(module):
    names = [tuple(name[2:]) for name in imports(FILES[module]) if name[:2] == ["rankguard", "api"]]
    return {name if name in FILES else name[:-1] for name in names}


def depth(module):
    return FOLDERS.index(module[0]) if len(module) > 1 else len(FOLDERS)


def test_imports_point_one_way_with_no_circle():
    graph = {module: imported_by(module) for module in FILES}
    TopologicalSorter(graph).prepare()
    assert [(module, other) for module in graph for other in graph[module] if depth(other) < depth(module)] == []


def test_only_the_route_table_knows_a_dialect():
    users = {module for module in FILES for other in imported_by(module) if module[0] != other[0] in DIALECTS}
    assert users == {("http", "dialects")}
