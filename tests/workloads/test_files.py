import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.errors import UsageError
from ckptbench.workloads.catalog import load_workload
from ckptbench.workloads.shape import Shape


def load(tmp_path, data):
    (tmp_path / "mine.toml").write_bytes(data)
    return load_workload(str(tmp_path / "mine.toml"))


def test_a_users_file_reads_as_a_windows_editor_saves_it(tmp_path):
    text = '\ufeff[[Files]]\r\nCount = 3\r\nsize = "2 kib"\r\ndtype = "BF16"\r\n'
    files = load(tmp_path, text.encode()).resolve(Shape()).files_of(1)
    assert [(f.shards[0].dtype, f.shards[0].shape, f.writer) for f in files] == [
        ("bfloat16", (1024,), 1)
    ] * 3


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "at least one"),
        (b"[[files]]\nsize = 4\ncuont = 2", "did you mean 'count'"),
        (b"[[files]]\nsize = 5", "no whole number of float32"),
        (b'[[files]]\nsize = 4\nname = "../x"', "must be up to 64"),
        (b"[[files]\n", "not valid TOML"),
        (b'description = "caf\xe9"', "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, words):
    with pytest.raises(UsageError, match=rf"mine\.toml.*{words}"):
        load(tmp_path, data)


@given(st.sampled_from(["kb", "mb", "gb", "mixed"]), st.integers(11 * 2**20, 2**40))
def test_resizing_reaches_the_payload_with_the_same_files(name, size):
    workload = load_workload(name)
    before, after = (workload.resolve(Shape(ranks=1, size_per_rank_bytes=s)) for s in (None, size))
    assert size - 4 < after.payload_bytes() <= size
    assert len({file.name for file in after.files_of(0)}) == before.file_count()
