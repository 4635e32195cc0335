"""Standard output and standard error that are full or closed, and Ctrl-C during the start."""

import pytest

from tests.support.command import ONCE, TINY
from tests.support.results import timed, write


def redirected(how):
    return "sh", "-c", f'exec "$@" {how}', "sh"


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [
        (">/dev/full", 2, "No space left"),
        (">&-", 2, "it is closed"),
        ("2>&-", 0, ""),
        ("<&-", 0, ""),
    ],
)
def test_lost_output_is_an_error_and_a_lost_log_is_none(cli, how, code, words):
    write(cli.folder / "r.json", timed())
    done = cli("report", "r.json", "--format", "csv", under=redirected(how), code=code)
    assert words in done.stderr and ("save_s" in done.stdout) == (code == 0)


def test_a_run_whose_only_output_is_lost_fails(cli):
    options = (*TINY, *ONCE, "--strategy", "sync", "--json", "--no-save")
    cli("run", *options, under=redirected(">/dev/full 2>&-"), code=2)


def test_ctrl_c_within_an_import_prints_no_traceback(cli):
    (cli.folder / "typer.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGINT)")
    assert cli("run", cold=True, code=130).stderr == ""
