import pytest

from ckptbench.analysis.warnings import warnings_for
from tests.support.results import make_case, make_result, on_hosts, refreshed, timed


@pytest.mark.parametrize(
    ("cpu_s", "cpus", "requests", "engine", "advice"),
    [
        (0.9, 2, 4, "native", "more cores"),
        (0.9, 16, 4, "native", None),
        (0.9, 16, 1000, "native", "more --ranks"),
        (0.9, 16, 4, "torch", "kept a core busy"),
        (0.3, 2, 1000, "torch", None),
    ],
)
def test_a_busy_client_is_told_what_to_change(cpu_s, cpus, requests, engine, advice):
    messages = warnings_of(cpu_s, cpus, requests, engine=engine)
    assert [advice in message for message in messages] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("settings", "is_named"),
    [
        ({"backend": "s3"}, True),
        ({"backend": "gcs"}, True),
        ({"backend": "s3", "client": "obstore"}, False),
        ({"backend": "s3", "engine": "torch"}, False),
        ({"backend": "local"}, False),
    ],
)
def test_a_lighter_client_is_named_where_it_would_help(settings, is_named):
    [message] = warnings_of(0.9, 16, 1000, **settings)
    assert ("--client lean" in message) == is_named


def warnings_of(cpu_s, cpus, requests, **settings):
    [case] = on_hosts(timed(1.0, **settings), 1).cases
    for info in case.ranks:
        info.cpus = cpus
    for part in (part for save in case.saves for part in save.ranks):
        part.cpu_s, part.requests = cpu_s, requests
    return [w.message for w in refreshed(case).warnings if w.code == "client-bound"]


@pytest.mark.parametrize(
    ("barrier_s", "is_reported"), [(0.009, False), (0.02, True), (None, False)]
)
def test_a_barrier_over_a_hundredth_of_a_save_is_reported(barrier_s, is_reported):
    case = on_hosts(make_result(make_case([1] * 3, [1], ranks=2)), 1).cases[0]
    case.ranks[1].barrier_s = barrier_s
    assert ("slow-barrier" in [each.code for each in warnings_for(case)]) == is_reported
