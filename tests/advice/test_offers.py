"""Each combination of changes that `diagnose` can print is pasted into a real job."""

import re
from dataclasses import replace
from importlib import metadata
from typing import NamedTuple

import pytest

from ckptbench.commands.diagnose.offers import settings_of, with_offer
from ckptbench.jobs import advice as catalog
from ckptbench.planning.config import Config
from ckptbench.probe.stacks import STACKS
from ckptbench.probe.stacks.advice import TUNING, Setup, lines_of
from tests.advice.running import IN_FULL, assert_passes_the_drill, run, written
from tests.advice.test_fixes import APART
from tests.support.needs import thorough

MOMENTS = ("mid-save", "delete", "before-commit", "after-save")
VERSIONS = {"torch": "2.13.0", "megatron.core": "0.16.1"}


class Start(NamedTuple):
    """A job that passes the drill, before any change."""

    script: str
    habits: str
    stack: str
    in_bucket: bool = False
    traits: tuple[str, ...] = ()
    settings: tuple = ()


STARTS = {
    "plain": Start("plain", "careful", "torch"),
    "plain on rank 0": Start("plain", "careful rank-0", "torch"),
    "plain in a bucket": Start("plain", "careful one-rank", "torch", True),
    "dcp": Start("dcp", "careful", "dcp"),
    "dcp in a bucket": Start("dcp", "careful", "dcp", True),
    "dcp in the background": Start(
        "dcp", "careful background own-group", "dcp", settings=(("strategy", "async"),)
    ),
    "lightning": Start("lightning", "", "lightning", settings=(("save_last", True),)),
    "lightning with a link": Start(
        "lightning", "one-rank link", "lightning", traits=("lightning.save_last_link",)
    ),
    "lightning in a bucket": Start("lightning", "one-rank", "lightning", True),
    "megatron": Start("megatron", "careful", "megatron"),
}


def combinations(start, versions=VERSIONS):
    """Give the lines of each by its names. Those that differ only in a number count as one."""
    traits = frozenset((*catalog.advice_of(start.stack).usual_traits, *start.traits))
    setup = Setup(start.stack, traits, versions)
    store = {"backend": "s3", "client": "fsspec"} if start.in_bucket else {"backend": "local"}
    config = Config(engine=start.stack, target="t", workload="job", **store, **dict(start.settings))

    def config_with(settings):
        return replace(config, **settings)

    found = [[]]
    for offer in catalog.offers_for(setup):
        before = [kept for kept in found if offer.is_open(config_with(settings_of(kept)))]
        found += [with_offer(kept, offer, config_with) for kept in before]
    by_text = {}
    for kept in found[1:]:
        final = config_with(settings_of(kept))
        lines = [line for offer in kept for line in lines_of(offer.code(final, setup))]
        names = ", ".join(offer.name for offer in kept)
        by_text.setdefault(re.sub(r"=\d+", "", "\n".join(lines)), (names, lines))
    return dict(by_text.values())


def test_every_offer_has_a_job():
    for stack, advice in (
        (name, each.advice) for name, each in STACKS.items() if name not in APART
    ):
        starts = [s for s in STARTS.values() if catalog.advice_of(s.stack).fixes is advice.fixes]
        tried = " ".join(names for start in starts for names in combinations(start))
        tried = f"{tried} 16 writer threads larger blocks"  # They differ only in a number.
        for_jobs = [offer for offer in advice.offers if TUNING not in offer.needs.has]
        assert all(offer.name in tried for offer in for_jobs), stack


ONE_AFTER_ANOTHER = """
import importlib, sys, fsspec, training

def main():
    folder, count, *habits = sys.argv[1:]
    for number in range(int(count)):
        fsspec.config.conf.clear()
        job = importlib.import_module(f"job{number}")
        for steps in (9, 11):
            sys.argv[1:] = f"{folder}/{number}", str(steps), *habits
            job.main()
            training.barrier()

if __name__ == "__main__":
    import torch._dynamo
    training.launch(main, joins=JOINS)
"""


def assert_each_rank_resumes(folder, start, all_lines, s3=None):
    """One start of the ranks runs all jobs, each of which checks its values at every step."""
    for number, lines in enumerate(all_lines):
        written(folder, start.script, lines, name=f"job{number}")
    driver = folder / "driver.py"
    driver.write_text(ONE_AFTER_ANOTHER.replace("JOINS", str(start.script != "lightning")))
    done = run(driver, s3.place if s3 else "out", len(all_lines), *start.habits.split(), s3=s3)
    for rank in range(1 if "one-rank" in start.habits else 2):
        starts = re.findall(rf"rank {rank} starts after step (\d+)", done.stdout)
        assert starts == ["0", "8"] * len(all_lines)


@pytest.mark.parametrize("name", [n if n in ("plain", "dcp") else thorough(n) for n in STARTS])
def test_each_rank_gets_its_own_values_back_under_every_combination(tmp_path, request, name):
    start = STARTS[name]
    s3 = request.getfixturevalue("s3") if start.in_bucket else None
    offered = combinations(start, VERSIONS | {"torch": metadata.version("torch")})
    if not offered:
        pytest.skip("nothing is offered for the installed torch")
    assert_each_rank_resumes(tmp_path, start, list(offered.values()), s3)


def drilled():
    """Yield each combination with a moment. Where there are variants, only the longest ones."""
    for name, start in STARTS.items():
        found = combinations(start)
        if name not in ("dcp", "lightning") and not IN_FULL:
            longest = max(found, key=lambda names: names.count(","))
            with_connector = [names for names in found if "connector" in names][-1:]
            found = {names: found[names] for names in (longest, *with_connector)}
        for number, (names, lines) in enumerate(found.items()):
            when = MOMENTS[number % (3 if start.in_bucket else 4)]
            if start.script == "lightning" and not start.in_bucket:
                when = MOMENTS[1 + 2 * (number % 2)]
            elif start.script == "megatron":  # The drill cannot stop its writer processes mid-way.
                when = "delete"
            yield pytest.param(start, lines, when, id=f"{name}: {names}")


@pytest.mark.thorough
@pytest.mark.parametrize(("start", "lines", "when"), list(drilled()))
def test_a_combination_passes_the_drill(cli, request, start, lines, when):
    s3 = request.getfixturevalue("s3") if start.in_bucket else None
    job = written(cli.folder, start.script, lines)
    assert_passes_the_drill(cli, job, start.habits.split(), [when], s3)
