import ast
import sys

import pytest

from ckptbench.probe.places import place_of
from tests.support.command import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("ckptbench/probe/**/*.py")), ids=lambda p: p.name)
def test_the_probe_needs_only_the_standard_library_of_python_3_8(path):
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module]
        assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


@pytest.mark.parametrize(
    "password", ["secret", "se/cret", "12/cret", "s@e/cret", "se?cret", "s#e:/"]
)
def test_a_url_loses_its_credentials(password):
    assert place_of(f"az://user:{password}@box/run/5/?sig=secret") in ("az://box/run/5", "az://***")
    assert place_of(f"simplecache::s3://user:{password}@box/5") == "simplecache::s3://box/5"


def test_a_url_keeps_all_else_and_loses_a_query_that_has_an_at_sign():
    assert place_of("s3://box/run@2/step:5") == "s3://box/run@2/step:5"
    assert "secret" not in place_of("https://box:443/5?mail=a@b&sig=secret")
