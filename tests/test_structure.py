"""Rules for the source that no linter knows."""

import ast
from graphlib import TopologicalSorter

import grimp

from ckptbench.probe.stacks import STACKS
from tests.support.command import ROOT

PACKAGE = ROOT / "ckptbench"
CONSTANTS = {name.upper() for name in STACKS}


def names_a_stack(node):
    if isinstance(node, ast.Tuple | ast.Set | ast.List):
        return any(map(names_a_stack, node.elts))
    if isinstance(node, ast.Attribute) and node.attr == "name":
        return ast.unparse(node.value).rpartition(".")[2] in CONSTANTS
    return isinstance(node, ast.Constant) and node.value in STACKS


def comparisons_in(text):
    for node in ast.walk(ast.parse(text)):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        if any(map(names_a_stack, [node.value] if isinstance(node, ast.MatchValue) else sides)):
            yield ast.unparse(node)


def test_only_a_stacks_own_module_knows_it_by_name():
    assert len([*comparisons_in("a == 'dcp'; a in (DCP.name, b); a == 'other'")]) == 2
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "probe/stacks"]
    found = [(path.name, each) for path in paths for each in comparisons_in(path.read_text())]
    # torch is also the name of a Python module.
    assert [each for each in found if "module" not in each[1]] == []


def test_no_two_modules_import_each_other():
    graph = grimp.build_graph("ckptbench", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len([*TopologicalSorter(imports).static_order()]) == len(imports)
