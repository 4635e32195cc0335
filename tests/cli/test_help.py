import re

import pytest

from ckptbench.app import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_80_columns_whole_with_no_colour_and_has_examples(cli, command):
    text = cli(command, "--help", env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text and "…" not in text
    assert not re.search(r"<(bool|str|list)|[{}]", text.replace("{folder}", ""))
    assert f"$ ckptbench {command}" in text


def test_the_version_and_shell_completion(cli):
    assert cli("--version").stdout.startswith("ckptbench 2.")
    env = {
        "_CKPTBENCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "ckptbench run --stra",
        "COMP_CWORD": "2",
    }
    assert cli(env=env).stdout.split() == ["--strategy"]


def test_a_stray_word_is_refused_and_not_repeated_where_it_may_be_a_secret(cli):
    assert "stray" in cli("plan", "stray", code=2).stderr
    said = cli("plan", "--storage-option", "secret_access_key", "hunter22", code=2).stderr
    assert "KEY=VALUE" in said and "hunter22" not in said


def test_the_help_of_run_leads_with_a_dozen_options(cli):
    first_panel = cli("run", "--help").stdout.partition("Options")[2].partition("╰")[0]
    flags = re.findall(r"^│ (--[\w-]+)", first_panel, re.M)
    assert flags[:2] == ["--target", "--workload"] and len(flags) == 13 and flags[-1] == "--help"
