"""A job's diagnosis, with trials whose times are known."""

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
        has_time_for=lambda _: True,
    )
    diagnosis = diagnose_job(lab)
    return diagnosis.job, [block.text for block in jobpage.answer(diagnosis, diagnosis.job)]


def dcp_job(tmp_path, **more):
    return recording(tmp_path, ["dcp"], [content("s", [0], [[*WEIGHTS[0][:3], True]], 2)], **more)


def of_dcp(config):
    if config.strategy == "sync":
        return 4, 4, 3
    stall_s = 0.1 if config.dcp_stager == "reused" else 0.4
    return stall_s, 9 if config.strategy == "async-process" else 4, 3


def test_it_keeps_what_gains_and_prints_dcps_own_lines(tmp_path):
    job, lines = diagnosed(dcp_job(tmp_path), of_dcp)
    assert {change.name: change.why_not for change in job.changes} == {
        "8 writer threads": "it gained too little",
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


def test_trainer_is_offered_no_background_save_and_no_loss_of_durability(tmp_path):
    def times(config):
        return (0.1, 20, 3) if config.engine == "dcp" else (1, 4, 3)

    job, lines = diagnosed(trainer(tmp_path), times)
    assert [(change.name, change.why_not) for change in job.changes] == [
        ("sharding", "it made the time until durable longer")
    ]
    assert lines[0].startswith("Keep your job as it is")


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
    kept = [change.name for change in job.changes if change.is_kept]
    assert not lucky_stalls_s and kept == ["a background save", "a reused stager"]
