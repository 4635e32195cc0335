"""What a framework raises reaches the user as one of our errors, with its cause."""

import errno

import pytest

from ckptbench.errors import DataError, MissingError, RankError
from ckptbench.rank.engines.base import parsing
from ckptbench.rank.engines.translation import translating


def test_a_translated_error_has_the_original_as_its_cause():
    original = ValueError("bad\n  header")
    with pytest.raises(DataError) as caught, parsing("model.pt"):
        raise original
    assert str(caught.value) == "model.pt cannot be read: ValueError: bad header"
    assert caught.value.__cause__ is original


def test_an_error_with_no_translation_passes_and_is_not_its_own_cause():
    with pytest.raises(RuntimeError) as caught, translating(RuntimeError, lambda _: None):
        raise RuntimeError("unknown")
    assert caught.value.__cause__ is None


@pytest.mark.parametrize(
    ("raised", "reported"),
    [
        (MissingError("gone"), MissingError),
        (MemoryError(), MemoryError),
        (RuntimeError("CUDA error: an illegal memory access"), RankError),
    ],
)
def test_a_failure_that_is_not_the_files_is_not_reported_as_damage(raised, reported):
    with pytest.raises(reported), parsing("model.pt"):
        raise raised


def test_a_lack_of_descriptors_in_a_load_is_no_damage():
    with pytest.raises(RankError, match="open files"), parsing("model.pt"):
        raise OSError(errno.EMFILE, "Too many open files")
