import pytest

from tests.support.results import on_hosts, refreshed, timed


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
    [case] = on_hosts(timed(1.0, engine=engine), 1).cases
    for info in case.ranks:
        info.cpus = cpus
    for part in (part for save in case.saves for part in save.ranks):
        part.cpu_s, part.requests = cpu_s, requests
    messages = [w.message for w in refreshed(case).warnings if w.code == "client-bound"]
    assert [advice in message for message in messages] == [True] * bool(advice)
