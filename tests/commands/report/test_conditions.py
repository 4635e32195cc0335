import json
import re

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.commands.report.page import saved
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.report.formats.markdown import to_markdown
from ckptbench.report.phrases import conditions, run_warnings
from tests.support.results import make_case, make_result

CODES = ("cpu-stall", "idle-compute", "best-case-stall")
BEST_CASE = (
    "Background saves are a best case: the trainer slept (see --compute) and no save waited for "
    "the one before (see --interval)."
)


def default_result(**settings):
    cases = (make_case(id=s, strategy=s, device="cpu", **settings) for s in ("sync", "async"))
    return make_result(*cases)


def said(*cases):
    return [line.text for line in conditions([], case_runs([make_result(*cases)]))]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("report", None),
        ("report", "o.md"),
        ("report", "o.html"),
        ("compare", None),
        ("compare", "o.md"),
    ],
)
def test_what_is_true_by_default_is_said_once_and_is_no_warning(cli, tmp_path, command, output):
    path = tmp_path / "result.json"
    path.write_text(to_json(default_result()))
    done = cli(command, str(path), *(["-o", str(tmp_path / output)] if output else []))
    text = " ".join(((tmp_path / output).read_text() if output else done.stdout).split())
    text = re.sub("</?span[^>]*>", "", text)
    assert text.count(BEST_CASE) == text.count("Measured on CPUs, so the stall") == 1
    assert not any(code in text + done.stderr for code in CODES)


def test_the_codes_stay_in_the_result_though_a_run_prints_none():
    result = default_result()
    stored = json.loads(to_json(result))["cases"][1]["warnings"]
    assert tuple(warning["code"] for warning in stored) == CODES
    assert run_warnings(result) == []


def test_a_default_run_says_its_size_and_ranks_and_names_the_sandbox_once():
    result = default_result(backend="s3", sandbox=True)
    text = to_markdown(saved([result], in_detail=False))
    assert "Checkpoints of 954 MiB, from 2 ranks on cpu." in text
    assert text.count("sandbox") == 1 and run_warnings(result) == []


def test_a_run_with_no_background_save_has_no_caveat_about_gpus():
    assert "GPU" not in to_markdown(saved([make_result(make_case(strategy="sync", device="cpu"))]))


def test_other_warnings_are_still_printed():
    assert "warning (no-fsync)" in to_markdown(saved([default_result(fsync=False)]))


def test_a_single_background_case_says_that_it_is_a_best_case():
    assert BEST_CASE in to_markdown(saved([make_result(make_case(strategy="async"))]))


def test_only_the_reasons_that_apply_are_given():
    real = make_case(strategy="async", compute="train", interval_s=1.0)
    assert said(make_case(), real) == []
    assert said(real, make_case(strategy="async", interval_s=1.0)) == [
        "Background saves are a best case: in some cases the trainer slept (see --compute)."
    ]


def test_stand_ins_for_cuda_are_named():
    assert said(make_case(engine="megatron", device="cpu")) == [
        "Megatron ran on stand-ins for its CUDA calls."
    ]
