import pytest

from ckptbench.backends.meter import Moved
from ckptbench.runner.series import MOST_SLICES, SeriesRecorder
from tests.support.results import make_case


def test_a_series_stays_bounded_and_loses_no_byte():
    case = make_case()
    recorder = SeriesRecorder(case)
    for second in range(0, 28_800, 3):
        recorder.add(second, second + 3, Moved(written_bytes=1_000_001, writes=1))
    assert MOST_SLICES / 2 <= len(case.series) <= MOST_SLICES
    assert sum(piece.written_bytes for piece in case.series) == 9600 * 1_000_001
    rates = [piece.written_bytes / piece.duration_s for piece in case.series[:-1]]
    assert rates == pytest.approx([1_000_001 / 3] * len(rates), rel=1e-4)
