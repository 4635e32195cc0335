import re

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.schema import JobStart, RecordedJob, Restart
from ckptbench.commands.advise.advice import advise
from ckptbench.commands.advise.cluster import Cluster
from ckptbench.commands.advise.decision import to_decision_page
from ckptbench.commands.advise.page import page, recommendation
from ckptbench.errors import UsageError
from ckptbench.report.formats.markdown import to_markdown
from tests.support.results import timed

GB = 10**9
JOB = {"gpus": 2, "gpus_per_host": 2, "checkpoint_size_bytes": GB, "mtbf_s": 86_400}


def on(target, save_s, engine="native", **settings):
    return timed(save_s, save_s, id=f"{target}-{engine}", target=target, engine=engine, **settings)


def advice(*results, **cluster):
    return advise(case_runs(results), Cluster(**JOB | cluster))


def recording():
    result = on("local", 50, "dcp")
    result.command, result.cases[0].job = "record", RecordedJob(stacks=["dcp"], between_s=600)
    return result


def test_the_store_is_chosen_for_the_jobs_stack_with_today_and_the_ceilings_beside_it():
    others = on("a", 1), on("b", 3), on("a", 2, "megatron")
    given = advice(recording(), on("a", 40, "dcp"), on("b", 10, "dcp"), *others)
    assert recommendation(given).startswith("Choose b for DCP: ")
    assert (given.today.forecast.cost_s, given.today.forecast.interval_s) == (50, 600)
    assert given.left_out == {"a-megatron": "it is not the recorded job's stack"}
    text = to_markdown(page(given)).replace("\\", "")
    assert "your job today" in text and "a (ceiling)" in text
    assert "your job today" in to_decision_page(given)


def read(html):
    text = re.sub(r"<(style|footer).*?</\1>", "", html, flags=re.S)
    return " ".join(re.sub("<[^>]*>", "", text).split())


@pytest.mark.parametrize("engine", ["native", "dcp"])
@pytest.mark.parametrize("gpus", [2, 4096])
def test_the_decision_page_has_a_short_headline_and_no_flags_or_jargon(engine, gpus):
    results = on("a", 40, engine, device="cpu"), on("b", 10, engine, device="cpu")
    for result in results:
        result.cases[0].storage.filesystem = "lustre"
    html = to_decision_page(advice(*results, gpus=gpus, gpu_price=2.5))
    assert read(re.search("<h3>.*</h3>", html)[0]).startswith("Choose b")
    assert len(read(re.search("<h3>.*</h3>", html)[0])) < 60
    assert not re.search(r"--\w|\b(stall|ceiling|goodput|rank|native|case)s?\b", read(html))


def test_the_decision_page_asks_for_what_would_narrow_a_useless_range():
    results = on("a", 40), on("b", 10)
    for result in results:
        result.cases[0].storage.filesystem = "lustre"
    cluster = {"gpus": 4096, "checkpoint_size_bytes": 1000 * GB}
    unknown = read(to_decision_page(advice(*results, **cluster)))
    assert "Still needed: the total write and read throughput of" in unknown
    assert not re.search(r"\d (s|min) to [\d.]+ h", unknown)
    quoted = advice(*results, **cluster, store_limit=(("a", 5e9), ("b", 20e9)))
    assert not re.search("Still needed|not known", read(to_decision_page(quoted)))


def test_a_recording_of_another_size_gets_no_row_beside_the_forecasts():
    given = advice(recording(), on("a", 40, "dcp"), checkpoint_size_bytes=50 * GB)
    assert given.today is None and "size" in given.left_out["your job today"]


def test_ceilings_alone_are_the_most_that_any_stack_could_get():
    text = recommendation(advice(on("a", 1), on("b", 30)))
    assert text.startswith("a has the highest ceiling") and "most that any stack could get" in text


@pytest.mark.parametrize(
    ("filesystem", "size_gb", "stall_s"),
    [("ext4", 4, 2), ("ext4", 27, 3.5 + 200), ("nfs4", 4, 2)],
    ids=["it fits", "7 GB of it fit", "in proportion"],
)
def test_a_stall_in_the_page_cache_meets_the_stores_pace_past_the_dirty_limit(
    filesystem, size_gb, stall_s
):
    """The store takes 100 MB/s, and the page cache 2 GB/s."""
    result = on("a", 10, "trainer", stall_s=0.5, ranks=1)
    storage = result.cases[0].storage
    storage.filesystem, storage.dirty_limit_bytes = filesystem, 8 * GB
    cluster = {"gpus": 1, "checkpoint_size_bytes": size_gb * GB}
    assert advice(result, **cluster).choices[0].worst.cost_s == pytest.approx(stall_s)


def test_on_nfs_a_quoted_limit_slows_the_stall_as_it_flushes_at_close():
    result = on("a", 10, "trainer", stall_s=9, ranks=1)
    result.cases[0].storage.filesystem, result.cases[0].storage.dirty_limit_bytes = "nfs4", 8 * GB
    worst = advice(result, gpus=1, write_limit=(("a", 10e6),)).choices[0].worst
    assert (worst.cost_s, worst.load_s) == pytest.approx((90, 10))


def test_a_stores_price_can_outweigh_its_speed():
    stores = on("fast", 10, "dcp"), on("slow", 100, "dcp")
    assert advice(*stores, gpu_price=2).choices[0].store == "fast"
    prices = {"store_price": (("fast", 1000), ("slow", 10)), "currency": "EUR"}
    text = recommendation(advice(*stores, gpu_price=2, **prices))
    assert text.startswith("Choose slow") and "EUR a month" in text
    with pytest.raises(UsageError, match="missing for slow"):
        advice(*stores, gpu_price=2, store_price=(("fast", 1000),))


@pytest.mark.parametrize(
    ("left_out", "asked"),
    [("checkpoint_size_bytes", "--checkpoint-size"), ("gpus_per_host", "--gpus-per-host")],
)
def test_it_asks_for_what_no_result_tells(left_out, asked):
    with pytest.raises(UsageError, match=asked):
        advice(on("a", 1), gpus=512, **{left_out: None})


@pytest.mark.parametrize(
    "framework",
    [{"strategy": "async", "stall_s": 0.1}, {"stall_s": 0.5}, {"save_s": 5}],
    ids=["in the background", "into the page cache", "faster than native"],
)
def test_a_ceiling_never_costs_more_than_a_framework_on_its_store(framework):
    given = advice(on("a", **{"save_s": 40, "engine": "lightning"} | framework), on("a", 10))
    [choice], [ceiling] = given.choices, given.ceilings
    assert ceiling.worst.loss <= choice.worst.loss and ceiling.best.loss <= choice.best.loss
    assert ceiling.worst.save_s == pytest.approx(min(10, choice.worst.save_s))


def test_a_restart_counts_whole_and_a_replayed_base_model_is_no_choice():
    job = recording()
    restart = Restart(total_s=100, startup_s=10, base_s=25, load_s=50, first_step_s=15)
    times = {"running_s": 900, "until_first_step_s": 100, "steps": 9, "unsaved_steps": 0}
    job.cases[0].job.starts = [JobStart(restart=restart, **times)]
    base = on("a", 1, "safetensors", workload="job#base")
    given = advice(job, on("a", 40, "dcp"), base, restart_time_s=60)
    assert (given.restart_time_s, given.job_start_s, given.left_out) == (110, 50, {})
