import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ckptbench.commands.plan.preview import preview
from ckptbench.errors import UsageError
from ckptbench.planning.cases import Capacity
from ckptbench.planning.request import parse_request, run_options
from ckptbench.workloads.catalog import load_workload
from ckptbench.workloads.kinds import Model
from ckptbench.workloads.llama import Llama
from ckptbench.workloads.shape import Shape
from ckptbench.workloads.tensors import Named, arrange

ODD = [*Llama(6, 5, 3, 2, 1, 7, 3).tensors(), Named("count", "int64", (), False)]
ODD_MODEL = Model("odd", "", arrange([*ODD, Named("cube", "float32", (3, 2, 2))]))


def planned(**options):
    return preview(parse_request({"strategy": "sync"} | options, run_options()), Capacity())


@st.composite
def divisions(draw):
    degrees = {name: draw(st.integers(1, 3)) for name in ("tp", "pp", "ep", "replicas")}
    layout = draw(st.sampled_from(["fsdp", "ddp", "rank0"]))
    degrees["replicas"] = degrees["replicas"] if layout == "fsdp" else 1
    ranks = int(np.prod(list(degrees.values()))) * draw(st.integers(1, 4))
    assume(ranks <= 40)
    return ODD_MODEL.resolve(Shape(ranks=ranks, layout=layout, **degrees))


def box(shard):
    return tuple(slice(at, at + size) for at, size in zip(shard.start, shard.size, strict=True))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
    ],
)
def test_presets_have_their_published_size_on_1024_ranks(name, parameters):
    adam, bare = planned(workload=name, ranks=1024, optimizer="adam,none").cases
    assert (adam.parameters, adam.payload_bytes, adam.files) == (parameters, 14 * parameters, 2048)
    assert bare.payload_bytes == 2 * parameters


@pytest.mark.parametrize(
    ("name", "ranks", "size", "files"),
    [
        ("8b", 8, 112_425_623_552, 16),
        ("70b", 64, 978_406_572_032, 128),
        ("405b", 512, 5_682_508_791_808, 1544),
        ("1t", 1024, 16_564_174_094_592, 2072),
    ],
)
def test_mlperf_presets_have_its_bytes_and_files(name, ranks, size, files):
    [case] = planned(workload=f"mlperf-{name}").cases
    assert (case.config.ranks, case.payload_bytes, case.files) == (ranks, size, files)
    work = load_workload(f"mlperf-{name}").resolve(case.config)
    written = [file for rank in range(ranks) for file in work.written_by(rank)]
    assert (sum(f.payload_bytes for f in written), len({f.name for f in written})) == (size, files)


@given(divisions())
def test_every_element_has_exactly_one_writer_whose_file_each_holder_reads(work):
    written = [file for rank in range(work.ranks) for file in work.written_by(rank)]
    counts = {}
    for shard in (shard for file in written for shard in file.shards):
        counts.setdefault(shard.name, np.zeros(shard.shape, int))[box(shard)] += 1
    assert {tensor.name for tensor in work.tensors} <= set(counts)
    assert all((count == 1).all() for count in counts.values())
    assert len({file.name for file in written}) == len(written) == work.file_count()
    assert sum(file.payload_bytes for file in written) == work.payload_bytes()
    assert {file for rank in range(work.ranks) for file in work.files_of(rank)} == set(written)


@given(divisions(), divisions(), st.integers(0, 39))
def test_any_shard_is_found_whole_in_another_division(saved, loading, rank):
    shards = [shard for file in loading.files_of(rank % loading.ranks) for shard in file.shards]
    stored = [shard for file in saved.files_with(shards) for shard in file.shards]
    for shard in shards:
        pieces = (each.overlap(shard) for each in stored if each.name == shard.name)
        assert sum(piece.size_bytes for piece in pieces if piece) == shard.size_bytes


@pytest.mark.parametrize(("layout", "share"), [("ddp", 1 / 8), ("rank0", 1)])
def test_the_writers_of_replicas_are_balanced(layout, share):
    work = load_workload("llama3-8b").resolve(Shape(ranks=8, layout=layout))
    most = max(sum(file.payload_bytes for file in work.written_by(rank)) for rank in range(8))
    assert most == pytest.approx(share * work.payload_bytes(), rel=0.001)


def test_a_scale_and_a_subset_take_their_share():
    whole, scaled = planned(workload="llama3-8b", scale="1,0.01").cases
    assert scaled.payload_bytes == pytest.approx(whole.payload_bytes / 100, rel=0.02)
    [part] = planned(workload="llama3-8b", world_size=512, ranks=8).cases
    assert (part.subset, part.files) == (True, 16)
    assert part.payload_bytes == pytest.approx(whole.payload_bytes / 64, rel=0.001)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranks": 3, "tp": 2}, "3 ranks are no multiple of --tp 2"),
        ({"pp": 5}, "more than its 4 layers"),
        ({"ep": 2}, "0 separate experts"),
        ({"ranks": 8, "world_size": 4}, "less than --ranks"),
        ({"engine": "megatron", "target": "s3://bucket"}, "mounted file system"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        planned(workload="llama-tiny", **options)


def test_a_sweep_skips_what_cannot_work_and_what_would_repeat():
    plan = planned(workload="kb,llama-tiny", ranks="2,3", tp="1,2")
    assert [case.id.removeprefix("local-") for case in plan.cases] == [
        "kb-native-sync-r2",
        "kb-native-sync-r3",
        "llama-tiny-native-sync-r2-tp-1",
        "llama-tiny-native-sync-r3-tp-1",
        "llama-tiny-native-sync-r2-tp-2",
    ]
    assert [notice.split()[0] for notice in plan.notices] == ["--tp", "skipping"]
