from types import SimpleNamespace

from ckptbench.commands.diagnose.jobsearch import _confirmed


def test_the_promised_gain_is_that_of_the_printed_medians():
    before, after = (
        [SimpleNamespace(stall_s=each) for each in stalls_s]
        for stalls_s in ((8, 8, 8, 8, 8), (1, 1, 3, 1, 1))
    )
    gain = _confirmed(before, after, "stall_s")
    assert gain.low < gain.value == 8 <= gain.high
