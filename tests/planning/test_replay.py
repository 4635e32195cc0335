"""What `run` plans for a recording, and for a checkpoint that a known stack wrote."""

import json
from pathlib import Path

import pytest

from ckptbench.errors import UsageError
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options
from ckptbench.specs import engines, stores
from tests.support.needs import thorough

MIB = 2**20
WEIGHTS = [["lm_head.weight", "bfloat16", [1024, 1024], False]]
MOMENTS = [[f"state.0.{name}", "float32", [1024, 1024], False] for name in ("m", "v")]


def content(file, ranks, tensors, size_mib):
    return {"file": file, "ranks": ranks, "tensors": tensors, "size_bytes": size_mib * MIB}


def recording(tmp_path, stacks, contents, ranks=2, strategy="sync", codes=(), between_s=5.0):
    size_bytes = sum(each["size_bytes"] * len(each["ranks"]) for each in contents)
    parts = [
        {"rank": rank, "stored_bytes": size_bytes // ranks, "files": 2} for rank in range(ranks)
    ]
    case = {
        "config": {"ranks": ranks, "strategy": strategy},
        "payload_bytes": size_bytes or 8 * MIB,
        "job": {"stacks": stacks, "contents": contents, "between_s": between_s},
        "saves": [{"stored_bytes": size_bytes, "ranks": parts, "recorded": {}}],
        "warnings": [{"code": code} for code in codes],
    }
    path = tmp_path / "job.json"
    path.write_text(json.dumps({"schema_version": 1, "command": "record", "cases": [case]}))
    return str(path)


def trainer(tmp_path, **more):
    files = [
        content("model.safetensors", [0], WEIGHTS, 2),
        content("optimizer.pt", [0], MOMENTS, 8),
    ]
    return recording(tmp_path, ["trainer", "safetensors", "torch"], files, **more)


def zero(tmp_path, ranks):
    states = content("zero_pp_rank_0_optim_states.pt", list(range(ranks)), MOMENTS, 8)
    files = [content("mp_rank_00_model_states.pt", [0], WEIGHTS, 2), states]
    return recording(tmp_path, ["torch"], files, ranks)


def planned(workload, **options):
    return Planner(parse_request({"workload": workload, **options}, run_options())).plan(Capacity())


def written_mib(case):
    ranks = range(case.config.ranks)
    return [sum(file.payload_bytes for file in case.work.written_by(n)) / MIB for n in ranks]


def test_a_recording_is_its_stack_with_the_ceiling_beside_it(tmp_path):
    own, ceiling = planned(trainer(tmp_path)).cases
    assert (own.id, ceiling.id) == ("local-job-trainer-sync-r2", "local-job-native-sync-r2")
    assert written_mib(own) == written_mib(ceiling) == [10, 0]
    assert (own.work.loaded_bytes(), ceiling.work.loaded_bytes()) == (20 * MIB, 10 * MIB)
    assert own.chosen["engine"] == "trainer"


def test_an_engine_of_the_users_wins_and_dcp_shards_what_one_rank_wrote(tmp_path):
    [case] = planned(trainer(tmp_path), engine="dcp", strategy="sync", scale="0.25").cases
    assert written_mib(case) == [1.25, 1.25]


def test_a_missing_library_has_a_stand_in_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda name: name != "accelerate")
    plan = planned(trainer(tmp_path))
    assert [case.config.engine for case in plan.cases] == ["torch", "native"]
    assert "Trainer is not installed, so torch.save stands in for it" in " ".join(plan.notices)


def test_other_ranks_share_the_same_bytes_and_a_large_job_is_a_subset(tmp_path):
    assert written_mib(planned(zero(tmp_path, 4)).cases[0]) == [10, 8, 8, 8]
    folded = planned(zero(tmp_path, 4), ranks=1).cases[0]
    assert written_mib(folded) == [34]
    subset = planned(zero(tmp_path, 512)).cases[0]
    assert (written_mib(subset), subset.config.world_size) == ([10, 8], 512)
    assert subset.full_size.payload_bytes == (2 + 512 * 8) * MIB


def test_a_background_save_keeps_a_short_pace_and_tells_of_a_long_one(tmp_path):
    files = [content("step-4", [0], [[*WEIGHTS[0][:3], True]], 2)]
    config = planned(recording(tmp_path, ["dcp"], files, strategy="async")).cases[0].config
    assert (config.strategy, config.interval_s, config.dcp_threads) == ("async", 5, 2)
    assert (config.dcp_plan_cache, config.dcp_stager) == (False, "fresh")
    plan = planned(recording(tmp_path, ["dcp"], files, strategy="async", between_s=1800))
    assert plan.cases[0].config.interval_s is None and "not waited for" in " ".join(plan.notices)


def test_a_background_save_that_is_replayed_in_the_foreground_is_told(tmp_path):
    plan = planned(trainer(tmp_path, strategy="async-process"))
    assert plan.cases[0].config.strategy == "sync"
    assert "the most that the job would wait" in " ".join(plan.notices)
    assert "the job would wait" not in " ".join(planned(trainer(tmp_path)).notices)


def test_lightning_writes_twice_if_the_job_did(tmp_path):
    files = [content("last.ckpt", [0], WEIGHTS, 2)]
    path = recording(tmp_path, ["lightning", "torch"], files, ranks=1, codes=["written-twice"])
    assert [case.config.save_last for case in planned(path).cases] == [True, False]


@pytest.mark.parametrize(
    ("names", "engine"),
    [
        (("model.safetensors", "optimizer.pt", "trainer_state.json"), "trainer"),
        (("epoch=0-step=5.ckpt",), "lightning"),
        (("weights.bin", "optimizer.bin"), None),
    ],
)
def test_a_folder_is_known_by_its_files(tmp_path, names, engine):
    for name in names:
        (tmp_path / name).write_bytes(bytes(4096))
    expected = [engine, "native"] if engine else ["native", "native"]
    assert [case.config.engine for case in planned(str(tmp_path)).cases] == expected


def test_a_result_of_a_run_and_a_recording_with_no_save_are_refused(tmp_path):
    path = tmp_path / "result.json"
    path.write_text('{"schema_version": 1, "command": "run", "cases": []}')
    with pytest.raises(UsageError, match="no recording"):
        planned(str(path))
    document = json.loads(open(trainer(tmp_path)).read())  # noqa: SIM115
    document["cases"][0]["saves"] = []
    path.write_text(json.dumps(document))
    with pytest.raises(UsageError, match="no save"):
        planned(str(path))


def test_a_framework_takes_fsspec_or_names_the_extra_and_the_client(monkeypatch):
    options = {"target": "s3://bucket/prefix", "strategy": "sync"}
    cases = planned("gb", engine="native,torch,dcp", **options).cases
    assert [case.config.client for case in cases] == ["lean", "fsspec", "fsspec"]
    monkeypatch.setattr(stores, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"ckptbench\[s3fs\].*--client boto3"):
        planned("gb", engine="dcp", **options)
    assert planned("gb", engine="dcp", client="boto3", **options).cases


def with_job(path, **fields):
    document = json.loads(Path(path).read_text())
    document["cases"][0]["job"] |= fields
    Path(path).write_text(json.dumps(document))
    return path


def test_a_gather_of_sharded_state_is_replayed(tmp_path):
    own, ceiling = planned(with_job(trainer(tmp_path), traits={"sharded": "yes"})).cases
    assert (own.config.gather, ceiling.config.gather) == (True, False)
    assert not planned(trainer(tmp_path)).cases[0].config.gather


@pytest.mark.parametrize("engine", ["trainer", thorough("lightning")])
def test_a_gather_leaves_the_state_as_it_was(cli, tmp_path, engine):
    how = ("--engine", engine, "--gather", "--strategy", "sync", "--iterations", 1, "--json")
    [case] = cli("run", "--workload", trainer(tmp_path), *how).json["cases"]
    assert case["config"]["gather"] and [load["verified"] for load in case["loads"]] == [True]


@pytest.mark.parametrize(("base_s", "is_replayed"), [(4.6, True), (0.2, False)])
def test_a_base_model_that_slows_a_restart_is_read_by_every_rank(tmp_path, base_s, is_replayed):
    start = {"base_bytes": 200 * MIB, "restart": {"total_s": 10, "base_s": base_s}}
    path = with_job(trainer(tmp_path), starts=[start])
    _, _, *others = planned(path).cases
    assert len(others) == is_replayed
    for base in others:
        assert (written_mib(base), base.work.loaded_bytes()) == ([200, 0], 400 * MIB)
        assert planned(base.chosen["workload"]).cases[0].digest == base.digest
