import ast
import sys

import pytest

from ckptbench.probe.places import place_of
from tests.support.command import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("ckptbench/probe/*.py")), ids=lambda p: p.name)
def test_the_probe_needs_only_the_standard_library_of_python_3_8(path):
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module]
        assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


def test_a_url_loses_its_credentials():
    assert place_of("az://user:secret@box/run/5/?sig=secret") == "az://box/run/5"
