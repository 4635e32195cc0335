import re

import pytest

from ckptbench.app import COMMANDS
from ckptbench.options.option import option_name
from ckptbench.planning.request import run_options


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_80_columns_whole_with_no_colour_and_has_examples(cli, command):
    text = cli(command, "--help-all", env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text and "…" not in text
    assert not re.search(r"<(bool|str|list)|[{}]", text.replace("{folder}", ""))
    assert f"$ ckptbench {command}" in text


def test_the_version_and_shell_completion(cli):
    assert cli("--version").stdout.startswith("ckptbench 3.")
    env = {
        "_CKPTBENCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "ckptbench run --warm",
        "COMP_CWORD": "2",
    }
    assert cli(env=env).stdout.split() == ["--warmup"]


def test_a_stray_word_is_refused_and_not_repeated_where_it_may_be_a_secret(cli):
    assert "stray" in cli("plan", "stray", code=2).stderr
    said = cli("plan", "--storage-option", "secret_access_key", "hunter22", code=2).stderr
    assert "KEY=VALUE" in said and "hunter22" not in said


def flags_in(text):
    return re.findall(r"^│ (--[\w-]+)", text, re.M)


def test_the_help_of_run_has_a_dozen_options_and_help_all_has_the_rest(cli):
    *common, help_all, _ = flags_in(cli("run", "--help").stdout)
    assert common[0] == "--target" and len(common) == 12 and help_all == "--help-all"
    every = {f"--{option_name(field)}" for field in run_options()}
    assert every <= set(flags_in(cli("run", "--help-all").stdout))


def test_the_commands_are_grouped_by_purpose(cli):
    panels = cli("--help").stdout.split("╭─ ")[2:]
    firsts = [(panel.split(" ─")[0], re.search(r"│ (\w+)", panel)[1]) for panel in panels]
    assert firsts == [
        ("Benchmark storage", "run"),
        ("Measure and test your training job", "record"),
        ("Use saved results", "report"),
    ]
