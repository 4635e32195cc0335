"""A job's diagnosis, with trials whose times are known."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from ckptbench.commands.diagnose import jobpage
from ckptbench.commands.diagnose.experiments import Experiments
from ckptbench.commands.diagnose.jobsearch import diagnose_job
from ckptbench.commands.diagnose.lab import TrialResult
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import diagnose_options, parse_request
from tests.planning.test_replay import WEIGHTS, content, recording, trainer
from tests.support.results import make_case


def diagnosed(workload, times, **options):
    """`times` gives a trial's stall, save and load from its settings."""

    def measure(plan, **_):
        stall_s, save_s, load_s = times(plan.config)
        return TrialResult(make_case([save_s], [load_s], [stall_s]))

    request = parse_request({"workload": workload, **options}, diagnose_options())
    lab = SimpleNamespace(
        experiments=Experiments(Planner(request, one_case=True), Capacity()),
        clock=SimpleNamespace(limit_s=300),
        most_bytes=2**40,
        trial_shares=[],
        measure=measure,
        tell=lambda _: None,
        has_time_for=lambda *_: True,
    )
    diagnosis = diagnose_job(lab)
    return diagnosis.job, [block.text for block in jobpage.answer(diagnosis, diagnosis.job)]


def told(path, traits=(), **versions):
    """Add what a recording knows of the job's set-up."""
    document = json.loads(Path(path).read_text())
    document["cases"][0]["job"]["traits"] = dict.fromkeys(traits, "yes")
    Path(path).write_text(json.dumps(document | {"environment": {"versions": versions}}))
    return path


USUAL = ("dcp.called", "dcp.whole_group", "main_guard")


def dcp_job(tmp_path, traits=USUAL, torch="2.13.0", stacks=("dcp",), **more):
    contents = [content("s", [0], [[*WEIGHTS[0][:3], True]], 2)]
    return told(recording(tmp_path, stacks, contents, **more), traits, torch=torch)


def kept(job):
    return [change.name for change in job.changes if change.is_kept]


def of_dcp(config):
    if config.strategy == "sync":
        return 4, 4, 3
    stall_s = 0.1 if config.dcp_stager == "reused" else 0.4
    return stall_s, 9 if config.strategy == "async-process" else 4, 3


def test_it_keeps_what_gains_and_prints_dcps_own_lines(tmp_path):
    job, lines = diagnosed(dcp_job(tmp_path), of_dcp)
    assert {change.name: change.why_not for change in job.changes} == {
        "4 writer threads": "it gained too little",
        "16 writer threads": "it gained too little",
        "the plan cache": "it gained too little",
        "a background save": None,
        "a writer process": "it made the stall longer",
        "a reused stager": None,
    }
    assert job.stall_gain.value == pytest.approx(40) and job.load_gain is None
    assert lines[0] == (
        "Give your DCP job a background save and a reused stager: its stall falls from 4 s to "
        "100 ms (40.0×)."
    )
    assert any("dcp.async_save(" in line for line in lines)


def test_a_background_save_gains_only_what_the_jobs_pace_allows(tmp_path):
    job, _ = diagnosed(dcp_job(tmp_path, between_s=1.0), of_dcp)
    assert job.changed.stall_s == pytest.approx(3)


def test_trainer_is_offered_nothing_that_changes_how_it_trains(tmp_path):
    job, lines = diagnosed(told(trainer(tmp_path), transformers="4.57.1"), lambda _: (1, 4, 3))
    assert not job.changes and lines[0].startswith("ckptbench knows no setting")


THREADS = {"4 writer threads", "16 writer threads"}
CACHE, BACKGROUND = "the plan cache", "a background save"
PROCESS, STAGER = "a writer process", "a reused stager"


@pytest.mark.parametrize(
    ("job", "offered"),
    [
        ({"torch": "2.6.0+cu124"}, set()),
        ({"torch": "2.7.1"}, {*THREADS, CACHE, BACKGROUND, PROCESS}),
        ({"torch": "2.11.0"}, {*THREADS, CACHE, BACKGROUND, PROCESS}),
        ({"traits": ()}, {BACKGROUND}),
        ({"traits": USUAL[:2]}, {*THREADS, CACHE, BACKGROUND, STAGER}),
        ({"traits": (*USUAL, "dcp.own_planner", "dcp.own_writer")}, {BACKGROUND}),
        ({"traits": (*USUAL, "dcp.own_stager"), "strategy": "async"}, {*THREADS, CACHE}),
        ({"stacks": ("trainer", "dcp")}, set()),
    ],
)
def test_nothing_is_offered_that_the_job_lacks_or_does_or_cannot_paste(tmp_path, job, offered):
    found, _ = diagnosed(dcp_job(tmp_path, **job), of_dcp)
    assert {change.name for change in found.changes} == offered


@pytest.mark.parametrize(
    ("traits", "offered"),
    [
        (("lightning.trainer",), [BACKGROUND]),
        ((), []),
        (("lightning.trainer", "lightning.own_save"), []),
        (("lightning.trainer", "lightning.own_io"), []),
    ],
)
def test_lightning_gets_a_plugin_only_where_one_is_known_to_work(tmp_path, traits, offered):
    def times(config):
        return 4 if config.strategy == "sync" else 0.5, 4, 3

    path = recording(tmp_path, ["lightning", "torch"], [content("s", [0], WEIGHTS, 2)])
    job, lines = diagnosed(told(path, traits, lightning="2.5.3"), times)
    assert kept(job) == offered and "AsyncCheckpointIO" not in "".join(lines)


def test_a_job_whose_ranks_save_their_own_tensors_is_not_moved_to_dcp(tmp_path):
    def times(config):
        assert config.engine != "dcp"
        return 4 if config.strategy == "sync" else 0.5, 4, 3

    path = recording(tmp_path, ["torch"], [content("rank-0.pt", [0, 1], WEIGHTS, 2)])
    job, lines = diagnosed(path, times)
    assert kept(job) == [BACKGROUND] and "dcp" not in "".join(lines).lower()


def test_a_change_that_a_later_one_makes_needless_is_dropped(tmp_path):
    def times(config):
        save_s = 4 if config.dcp_threads < 4 else 3
        in_background_s = 1.04 if config.dcp_threads < 4 else 1.03
        return save_s if config.strategy == "sync" else in_background_s, save_s, 3

    job, lines = diagnosed(dcp_job(tmp_path), times)
    assert kept(job) == [BACKGROUND] and "thread_count" not in "".join(lines)
    assert job.changes[0].why_not == "it adds too little to the others"


def test_a_change_stays_if_the_others_do_not_make_up_for_it(tmp_path):
    def times(config):
        save_s = 4 if config.dcp_threads < 4 else 2
        return save_s if config.strategy == "sync" else 0.1, save_s, 3

    job, _ = diagnosed(dcp_job(tmp_path, between_s=1.0), times)
    assert kept(job) == ["4 writer threads", BACKGROUND]


def test_a_change_to_the_saves_is_not_kept_for_a_faster_load(tmp_path):
    job, _ = diagnosed(dcp_job(tmp_path), lambda config: (4, 4, 3 if config.dcp_threads < 4 else 1))
    assert kept(job) == []


def test_one_slow_trial_does_not_cost_the_job_a_gain(tmp_path):
    slow_loads_s = [9]

    def times(config):
        stall_s, save_s, load_s = of_dcp(config)
        if config.strategy == "async" and slow_loads_s:
            load_s = slow_loads_s.pop()
        return stall_s, save_s, load_s

    job, _ = diagnosed(dcp_job(tmp_path), times)
    assert not slow_loads_s and job.stall_gain.value == pytest.approx(40)


def test_one_lucky_trial_does_not_recommend_a_change(tmp_path):
    lucky_stalls_s = [3]

    def times(config):
        stall_s, save_s, load_s = of_dcp(config)
        if config.dcp_plan_cache and lucky_stalls_s:
            stall_s = lucky_stalls_s.pop()
        return stall_s, save_s, load_s

    job, _ = diagnosed(dcp_job(tmp_path), times)
    assert not lucky_stalls_s and kept(job) == ["a background save", "a reused stager"]
