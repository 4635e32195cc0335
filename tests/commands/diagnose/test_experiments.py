"""The cases of a diagnosis: less data, with the requests and the durability of the user's."""

import pytest

from ckptbench.commands.diagnose.experiments import Experiments
from ckptbench.commands.diagnose.request import as_diagnosis
from ckptbench.commands.diagnose.settings import in_framework, neighbours, tunables_of
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import diagnose_options, parse_request
from ckptbench.units import KIB, MIB


def experiments(**options):
    request = parse_request({"target": "s3://bucket", "ranks": 1} | options, diagnose_options())
    return Experiments(Planner(as_diagnosis(request), one_case=True), Capacity())


def test_small_files_get_fewer_and_a_large_one_gets_smaller():
    small = experiments(workload="kb").own("", {}, 400 * KIB)
    large = experiments(workload="gb").own("", {}, 64 * MIB)
    assert [(group.count, group.size_bytes) for group in small.work.groups] == [(100, 4 * KIB)]
    assert (large.work.payload_bytes(), large.config.part_size_bytes) == (64 * MIB, 32 * MIB)


def test_the_lower_rungs_of_dcp_move_its_bytes_in_as_many_files():
    lab = experiments(workload="llama3-8b", engine="dcp", dcp_threads=2)
    own, plain = lab.own("", {}, 200 * MIB), lab.plain("", {}, 200 * MIB)
    assert own.work.payload_bytes() == pytest.approx(200 * MIB, rel=0.3)
    assert plain.work.payload_bytes() == pytest.approx(own.work.payload_bytes(), abs=2)
    assert (plain.config.engine, plain.work.file_count()) == ("native", 2)


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, "client concurrency part_size_bytes"),
        ({"target": "."}, "concurrency part_size_bytes"),
        ({"target": ".", "engine": "torch"}, ""),
        ({"target": ".", "engine": "dcp"}, "dcp_threads dcp_plan_cache dcp_stager"),
    ],
)
def test_only_settings_that_reach_the_io_are_searched(options, fields):
    assert list(tunables_of(experiments(**options).start.config)) == fields.split()


def test_parts_stay_within_the_stores_limits_and_settings_are_spelt_for_the_framework():
    config = experiments(engine="dcp", client="s3torchconnector").start.config
    start = tunables_of(config)
    sizes = [each["part_size_bytes"] for each in neighbours("part_size_bytes", start, config)]
    assert sizes == [5 * MIB, 16 * MIB]
    lines = in_framework(start | {"dcp_threads": 4, "part_size_bytes": 16 * MIB}, start, config)
    assert "class CheckedWriter(S3StorageWriter):" in lines
    assert lines[-2:] == [
        "dcp.save(..., storage_writer=CheckedWriter(region, path, thread_count=4))"
        "  # or async_save",
        "s3torchconnector: S3ClientConfig(part_size=16777216, throughput_target_gbps=10)",
    ]
