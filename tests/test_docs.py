"""The manual's commands run, its links lead somewhere, and its generated parts are current."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import msgspec
import pytest
import torch
import typer.main
import yaml
from safetensors.torch import save_file

from ckptbench import Result
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.analysis.warnings import WARNINGS
from ckptbench.app import COMMANDS, app_of
from ckptbench.specs.engines import ENGINES
from ckptbench.specs.strategies import STRATEGIES
from tests.support.command import ONCE, ROOT, TINY
from tests.support.needs import thorough

DOCS, EXAMPLES = ROOT / "docs", ROOT / "docs/examples"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
WITH_OUR_PYTHON = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
SMALLER = {
    r"--ranks 8": "--ranks 2",
    r"--duration 30s": "--duration 2s",
    r"--time-limit \w+": "--time-limit 20s",
    r"^ckptbench diagnose (?!.*--time-limit)": "ckptbench diagnose --time-limit 20s ",
    r"(?<=[ =])/(mnt|var/lib)/": "mnt/",
}


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    return [block.replace("\\\n", "") for block in found]


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if not line.startswith("make ")]


def starts_a_job_or_searches(page):
    return any(re.search(r" -- |^ckptbench diagnose", line) for line in commands(page))


def lay_out_what_the_manual_assumes(folder, page):
    """Only the tutorial gets the job that has mistakes."""
    for script in EXAMPLES.glob("*.py"):
        shutil.copy(script, folder)
    if page.name != "tutorial.md":
        shutil.copy(folder / "train_fixed.py", folder / "train.py")
    for name in ("nfs", "scratch", "node_exporter", "run-7", "models/minilm"):
        (folder / "mnt" / name).mkdir(parents=True)
    weights = {"weight": torch.randn(512, 512)}
    torch.save(weights, folder / "mnt/run-7/step-1.pt")
    save_file(weights, folder / "mnt/models/minilm/model.safetensors")


def made_small(words):
    """With one small save each, and a gate that this machine's noise cannot fail."""
    size = ("--scale", "0.01") if "llama-tiny" in words else ("--size-per-rank", "11MiB")
    if {"--scale", "--size-per-rank", "job.json", "--", "--config"} & set(words):
        size = ()
    once = () if "--duration" in words else ONCE
    more = {"run": (*once, *size), "drill": size, "gate": ("--max-slowdown", "99999%")}
    return [words[0], *more.get(words[0], ()), *words[1:]]


@pytest.mark.parametrize(
    "page",
    [
        thorough(page) if starts_a_job_or_searches(page) else page
        for page in PAGES
        if commands(page)
    ],
    ids=lambda page: page.name,
)
def test_the_commands_of_a_page_run_in_their_order(cli, s3, page):
    lay_out_what_the_manual_assumes(cli.folder, page)
    scripts = [] if page.name == "fix-a-job.md" else blocks(page, "python")
    for code in [code for code in scripts if re.match(r"# \w+\.py\n", code)]:
        (cli.folder / code.split()[1]).write_text(code)
        scripts.remove(code)
    env = WITH_OUR_PYTHON | {f"AWS_{name.upper()}": value for name, value in s3.options.items()}
    for line in commands(page):
        reach = {"AWS_ENDPOINT_URL": s3.endpoint_url} if "s3://" in line else {}
        for pattern, smaller in (SMALLER | {"s3://bucket": s3.place}).items():
            line = re.sub(pattern, smaller, line)
        program, *words = shlex.split(line, comments=True)
        if program != "ckptbench":
            subprocess.run([program, *words], cwd=cli.folder, check=True)
            continue
        done = cli(*made_small(words), env=env | reach, code=None)
        allowed = re.findall(r"\d", line.partition("# exits")[2]) or ["0"]
        assert str(done.popen.returncode) in allowed, (line, done.stdout, done.stderr)
    for code in scripts:
        (cli.folder / "example.py").write_text(code)
        cli(module="example")


def test_every_command_in_the_manual_and_its_examples_has_only_real_options():
    """This covers those that need a cluster."""
    known = typer.main.get_command(app_of(COMMANDS)).commands
    texts = [path.read_text() for path in (*PAGES, *EXAMPLES.glob("*.*"), ROOT / "action.yml")]
    text = re.sub(r"args: \[(.*)\]", r"ckptbench \1", "\n".join(texts).replace("\\\n", ""))
    found = re.findall(rf"ckptbench ({'|'.join(COMMANDS)})\b([^`\n]*)", text)
    assert len(found) > 70
    for name, rest in found:
        flags = {flag for p in known[name].params for flag in (*p.opts, *p.secondary_opts)}
        ours = re.sub("'.*?'", "", rest).partition(" -- ")[0]
        assert set(re.findall(r"--[a-z-]+", ours)) <= flags, (name, rest)


def run_action_step(folder, number, **inputs):
    step = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][number]
    assert set(inputs) <= set(step["env"])
    env = os.environ | WITH_OUR_PYTHON | dict.fromkeys(step["env"], "") | inputs
    script = ["bash", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(script, cwd=folder, env=env | {"GITHUB_SHA": "abc"}).returncode


@pytest.mark.thorough
def test_the_github_action_gates_storage_and_drills_a_job(tmp_path):
    gate = {"CKPTBENCH_TARGET": "a folder", "OPTIONS": shlex.join((*TINY, *ONCE)), "BASELINE": "h"}
    assert run_action_step(tmp_path, 2, **gate, INIT="--init") == 0
    assert run_action_step(tmp_path, 2, **gate, GATE_OPTIONS="--budget 'save_mb_s>=1e9'") == 1
    assert run_action_step(tmp_path, 2, **gate, ACCEPT="new $(disks)") == 0
    drill = {"OPTIONS": "--when mid-save", "CKPTBENCH_TARGET": "a folder"}
    job = f"python {EXAMPLES}/train.py --output {{folder}}"
    assert run_action_step(tmp_path, 1, **drill, DRILL=job) == 4
    assert "<failure" in (tmp_path / "ckptbench-results/drill.xml").read_text()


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
    schema = json.loads((DOCS / "result.schema.json").read_text())
    assert schema == json.loads(msgspec.json.encode(msgspec.json.schema(Result)))
    for path in ROOT.glob("results/reference/*.json"):
        jsonschema.validate(json.loads(path.read_text()), schema)


def test_the_reference_of_options_is_current():
    """`make schema` writes it."""
    generated = runpy.run_path(DOCS / "generate_options.py")["page"]()
    assert (DOCS / "reference/options.md").read_text() == generated


def test_the_tutorials_helper_is_the_code_that_the_manual_shows():
    shown = blocks(DOCS / "guides/fix-a-job.md", "python")[0]
    assert (EXAMPLES / "durable.py").read_text().endswith(shown)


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
    text = (DOCS / "reference" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [page.relative_to(ROOT) for page in DOCS.rglob("*.md")]
    assert [path for path in paths if f"({path}" not in readme] == []
