import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptbench import units
from ckptbench.errors import UsageError


def test_quantities_as_people_type_them():
    sizes = {"1GB": 10**9, "1 gib": 2**30, "1.5G": 3 * 2**29, "4096": 4096, "2kb": 2000}
    assert {text: units.parse_size(text) for text in sizes} == sizes
    times = {"500ms": 0.5, "2": 2, "1.5 min": 90, "2H": 7200}
    assert {text: units.parse_duration(text) for text in times} == times
    assert units.parse_share("25%") == units.parse_share("0.25") == 0.25


@pytest.mark.parametrize("parse", [units.parse_size, units.parse_duration, units.parse_share])
@pytest.mark.parametrize("text", ["", "-1", "nan", "1,5", "3 parsecs"])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(UsageError):
        parse(text)


@given(st.integers(1, 2**60))
def test_an_exact_size_parses_back(size):
    assert units.parse_size(units.exact_size(size)) == size
