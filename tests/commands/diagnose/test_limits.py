"""Each kind of evidence gets its limit, and noise gets none."""

import math
import random

import pytest

from ckptbench.analysis.comparison.rounds import Pairing
from ckptbench.analysis.schema import CurvePoint, Diagnosis, Evidence, Ratio, Rung
from ckptbench.commands.diagnose.limits import judge
from ckptbench.commands.diagnose.page import opening
from ckptbench.units import KIB, MIB
from tests.support.results import make_result

FLAT = [CurvePoint(connections=1, mb_s=95), CurvePoint(connections=4, mb_s=100)]


def about(value, span=1.05):
    return Ratio(value=value, low=value / span, high=value * span)


def ladder(*rates):
    names = ("storage", "client", "strategy")
    return [Rung(name=name, what="", mb_s=mb_s) for name, mb_s in zip(names, rates, strict=True)]


def evidence(client_mb_s=100, **seen):
    usual = {
        "request_bytes": 8 * MIB,
        "connections": 4,
        "curve": [CurvePoint(connections=4, mb_s=100)],
        "scaling": about(1),
        "ladder": [Rung(name="client", what="", mb_s=client_mb_s)],
        "rank_cpu": 0.1,
        "host_cpu": 0.05,
    }
    return Evidence(**usual | seen)


@pytest.mark.parametrize(
    ("seen", "limit"),
    [
        ({}, "total-bandwidth"),
        ({"scaling": about(0.7)}, "total-bandwidth"),
        ({"scaling": about(3.5)}, "per-connection"),
        ({"scaling": about(3.5), "request_bytes": 4 * KIB}, "latency"),
        ({"request_bytes": 4 * KIB, "rank_cpu": 0.9}, "client-cpu"),
        ({"request_bytes": 4 * KIB, "rank_cpu": 0.4}, "unclear"),
        ({"request_bytes": 4 * KIB, "rank_cpu": 0.6, "scaling": about(1.3)}, "unclear"),
        ({"request_bytes": 4 * KIB, "rank_cpu": 0.6, "client_cost": about(1)}, "total-bandwidth"),
        ({"rank_cpu": 0.9}, "total-bandwidth"),
        ({"host_cpu": 0.9, "rank_cpu": 2}, "client-cpu"),
        ({"rank_cpu": 0.5, "client_cost": about(2)}, "client-cpu"),
        ({"engine_cost": about(3), "scaling": about(3.5)}, "engine"),
        ({"engine_cost": about(3), "engine_cost_at_full_size": 1.05}, "total-bandwidth"),
        ({"engine_cost": about(1.05)}, "total-bandwidth"),
        ({"engine_cost": about(0.3)}, "unclear"),
        ({"engine_cost": about(1.6, span=2)}, "unclear"),
        ({"scaling": about(1, span=2)}, "unclear"),
        ({"scaling": about(1, span=2), "curve": FLAT}, "total-bandwidth"),
        ({"scaling": about(1.28)}, "unclear"),
        ({"scaling": None}, "unclear"),
        ({"client_mb_s": 30}, "unclear"),
        ({"ladder": ladder(100, 95, 90)}, "total-bandwidth"),
        ({"ladder": ladder(100, 65, 50), "engine_cost": about(1.3)}, "unclear"),
        (
            {
                "ladder": ladder(100, 98, 40),
                "engine_cost": about(2.5),
                "engine_cost_at_full_size": 1,
            },
            "unclear",
        ),
    ],
)
def test_the_evidence_names_the_limit(seen, limit):
    finding = judge(evidence(**seen))
    assert finding.limit == limit and bool(finding.doubt) == (limit == "unclear")


@pytest.mark.parametrize(
    ("gain", "cap"), [(None, None), (about(3.8), "host"), (about(1), "store"), (about(2), None)]
)
def test_only_several_hosts_tell_whose_cap_it_is(gain, cap):
    assert judge(evidence(hosts=4, hosts_gain=gain)).cap == cap


@pytest.mark.parametrize(("scaling", "right"), [(1, "total-bandwidth"), (3, "per-connection")])
@pytest.mark.parametrize(("noise", "least_right"), [(0.03, 0.97), (0.25, 0.05)])
def test_noise_makes_it_unclear_and_seldom_wrong(scaling, right, noise, least_right):
    rng, found = random.Random(1), []
    for _ in range(1000):
        rates = ([mean * math.exp(rng.gauss(0, noise)) for _ in range(3)] for mean in (scaling, 1))
        found.append(judge(evidence(scaling=Pairing.of(*rates).ratio)).limit)
    assert found.count(right) >= least_right * 1000
    assert found.count(right) + found.count("unclear") >= 990


def test_a_disk_is_not_said_to_have_a_link():
    finding = judge(evidence(path="disk"))
    said = " ".join(
        block.text for block in opening(make_result(), Diagnosis(save=finding, load=finding))
    )
    assert "The disk is the limit" in said and "link" not in said and "connection" not in said
