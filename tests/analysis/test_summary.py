import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.analysis.figures import latency
from ckptbench.analysis.schema import Requests
from tests.support.results import make_case, refreshed


def test_a_rate_is_total_bytes_over_total_seconds_without_warm_ups():
    case = make_case(saves=[50, 1, 1, 4])
    case.saves[0].warmup = True
    summary = refreshed(case).summary
    assert (summary.save_mb_s, summary.load_mb_s) == (500, 2000)
    assert (summary.save_s.median, summary.save_s.max) == (1, 4)
    assert (summary.save_first_rank_s, summary.save_last_rank_s) == (0.5, 1)


def test_only_real_variation_is_noisy():
    def codes(saves):
        return [warning.code for warning in make_case(saves=saves).warnings]

    assert codes([1, 1.1, 0.9]) == codes([0.001, 0.003, 0.001]) == []
    assert codes([1, 3, 1]) == ["noisy"]


@given(st.lists(st.floats(1e-5, 100), min_size=2), st.sampled_from([0.5, 0.95, 0.99]))
def test_merged_histograms_give_percentiles_within_half_a_percent(times, share):
    halves = [Counter(map(latency.bucket_of, half)) for half in (times[::2], times[1::2])]
    [merged] = latency.merge(Requests(op="get", size_class="none", buckets=h) for h in halves)
    exact = sorted(times)[math.ceil(share * len(times) - 1e-9) - 1]
    assert latency.percentile(merged.buckets, share) == pytest.approx(exact, rel=0.005)
