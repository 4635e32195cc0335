"""The manual's commands run, its links lead somewhere, and its schema is the code's."""

import json
import re
import shlex

import jsonschema
import msgspec
import pytest

from ckptbench import Result
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.analysis.warnings import WARNINGS
from ckptbench.specs.engines import ENGINES
from ckptbench.specs.strategies import STRATEGIES
from tests.support.command import ONCE, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEMA = ROOT / "docs/result.schema.json"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    """List those that need no mount or server. A folder stands in for a named example bucket."""
    lines = "".join(blocks(page, "sh")).replace("=s3://bucket/", "=bucket/").splitlines()
    ours = (
        line for line in lines if line.startswith("ckptbench ") and not re.search("://|/mnt/", line)
    )
    return [shlex.split(line, comments=True)[1:] for line in ours]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_that_need_no_cloud_run(cli, page):
    """With one small save each, and a gate that this machine's noise cannot fail."""
    scripts = blocks(page, "python")
    for code in [code for code in scripts if re.match(r"# \w+\.py\n", code)]:
        (cli.folder / code.split()[1]).write_text(code)
        scripts.remove(code)
    lenient = ("--max-slowdown", "99999%")
    for words in commands(page):
        small = ("--scale", "0.01") if "llama-tiny" in words else ("--size-per-rank", "11MiB")
        small = () if small[0] in words else small
        cli(*words, *{"run": (*ONCE, *small), "drill": small, "gate": lenient}.get(words[0], ()))
    for code in scripts:
        (cli.folder / "example.py").write_text(code)
        cli(module="example")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        place = page.parent / path if path else page
        assert place.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", place.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_json_schema_is_current_and_real_results_meet_it():
    """`make schema` writes it."""
    schema = json.loads(SCHEMA.read_text())
    assert schema == json.loads(msgspec.json.encode(msgspec.json.schema(Result)))
    for path in ROOT.glob("results/reference/*.json"):
        jsonschema.validate(json.loads(path.read_text()), schema)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("engines.md", ENGINES),
        ("method.md", STRATEGIES),
        ("warnings.md", WARNINGS),
        ("metrics.md", [name for name in METRICS if not re.search(r"_p\d\d_", name)]),
    ],
    ids=["engines", "strategies", "warnings", "metrics"],
)
def test_a_reference_page_has_every_name_of_its_kind(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    names = [page.name for page in ROOT.glob("docs/*.md")]
    assert [name for name in names if f"(docs/{name}" not in readme] == []
