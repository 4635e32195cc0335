"""DLIO's and MLPerf Storage's YAML files."""

import msgspec
import pytest
import yaml

from ckptbench.errors import UsageError
from ckptbench.workloads.catalog import load_workload
from ckptbench.workloads.kinds import AnyWork
from ckptbench.workloads.shape import Shape

KEYS = ("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_kv_heads", "vocab_size")
SMALL = {"num_layers": 2, "transformer": dict(zip(KEYS, (8, 16, 2, 2, 10), strict=True))}
PARAMETERS = 2 * 10 * 8 + 8 + 2 * (16 + 8 * 24 + 64 + 3 * 16 * 8)


def read(tmp_path, model, ranks=None):
    document = {
        "model": {"name": "x", **model},
        "framework": "pytorch",
        "checkpoint": {"fsync": True},
    }
    (path := tmp_path / "work.YAML").write_text("\ufeff" + yaml.dump(document), newline="\r\n")
    workload = load_workload(str(path))
    work = workload.resolve(Shape(ranks=ranks or workload.default_ranks(Shape())))
    return work, workload.reading(path, work)


@pytest.mark.parametrize(
    ("sizes", "layers", "split", "size_bytes", "files"),
    [
        ((4096, 14336, 32, 8), 32, {"zero_stage": 3}, 112_425_623_552, 16),
        ((8192, 28672, 128, 8), 80, {"tensor": 8, "zero_stage": 3}, 978_406_572_032, 128),
        (
            (16384, 53248, 128, 8),
            126,
            {"tensor": 8, "pipeline": 32, "data": 2, "zero_stage": 1},
            5_682_508_791_808,
            1544,
        ),
    ],
)
def test_mlperfs_files_give_its_published_bytes(tmp_path, sizes, layers, split, size_bytes, files):
    transformer = dict(zip(KEYS, (*sizes, 128256), strict=True))
    model = {"num_layers": layers, "transformer": transformer, "parallelism": split}
    work, reading = read(tmp_path, model | {"type": "transformer", "model_size": 30102})
    assert (work.payload_bytes(), work.file_count()) == (size_bytes, files)
    assert "ignoring checkpoint.fsync, framework, model.name" in reading


@pytest.mark.parametrize(
    ("model", "size_bytes", "files"),
    [
        (SMALL, 14 * PARAMETERS + 12 * 40, 2),
        (SMALL | {"model_datatype": "fp32"}, 16 * PARAMETERS + 12 * 40, 2),
        (SMALL | {"parallelism": {"data": 2, "zero_stage": 2}}, 14 * PARAMETERS + 24 * 40, 3),
        ({"model_size": 5000}, 5000, 1),
        ({"model_size_bytes": 5000}, 5000, 1),
        (
            {"num_layers": 4, "layer_parameters": [100, 20], "optimization_groups": [7]}
            | {"parallelism": {"tensor": 2, "pipeline": 2, "zero_stage": 1}},
            4 * 120 + 4 * 21,
            8 + 4,
        ),
    ],
)
def test_other_settings_give_dlios_files(tmp_path, model, size_bytes, files):
    work, _ = read(tmp_path, model)
    assert (work.payload_bytes(), work.file_count()) == (size_bytes, files)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({}, "gives no checkpoint"),
        ({"num_layers": "many"}, "model.num_layers"),
        (SMALL | {"model_datatype": "fp3"}, "fp32"),
    ],
)
def test_a_mistake_is_named(tmp_path, model, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, model)


@pytest.mark.parametrize(("datatype", "item_bytes"), [("fp16", 2), ("fp32", 4)])
def test_the_ranks_give_the_data_parallel_size(tmp_path, datatype, item_bytes):
    model = SMALL | {"model_datatype": datatype, "parallelism": {"zero_stage": 1}}
    work, _ = read(tmp_path, model, ranks=8)
    assert work.payload_bytes() == (item_bytes + 12) * PARAMETERS + 8 * 12 * 40
    assert [len(work.files_of(rank)) for rank in range(8)] == [2] + [1] * 7


def test_under_zero_1_only_the_first_replica_reads_the_model():
    work = load_workload("mlperf-405b").resolve(Shape(ranks=512))
    read_bytes = sum(file.payload_bytes for rank in range(512) for file in work.files_of(rank))
    assert read_bytes == work.loaded_bytes() == work.payload_bytes() == 5_682_508_791_808


def test_a_kept_plan_in_which_every_replica_reads_the_model_stays_so():
    sizes = {"hidden": 8, "ffn": 16, "layers": 2, "heads": 2, "kv_heads": 2, "vocabulary": 10}
    kept = {"kind": "mlperf", "ranks": 2, "tp": 1, "pp": 1, "dp": 2, "zero": 1, **sizes}
    work = msgspec.convert(kept, AnyWork)
    assert work.file_count() == 7 and len(work.files_of(1)) == 6
