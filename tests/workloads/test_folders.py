"""Checkpoints as users really have them: what is on disk decides."""

import json

import pytest
import torch
from safetensors.torch import save_file

from ckptbench.errors import UsageError
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options
from ckptbench.workloads import existing
from ckptbench.workloads.tensors import Named
from ckptbench.workloads.writers import writers_of
from tests.support.command import ONCE

CONFIG = {"config.json": json.dumps({"model_type": "known"})}
QUANTIZED = {"config.json": json.dumps({"model_type": "known", "quantization_config": {"a": 1}})}
WEIGHTS = {"model.safetensors": {"w": torch.ones(500, 400, dtype=torch.bfloat16)}}
FP8 = {"model.safetensors": {"w": torch.ones(500, 400).to(torch.float8_e4m3fn)}}
FP4 = {
    "model.safetensors": {
        "w": torch.zeros(500, 400, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    }
}
DEEPSPEED = {"step5/mp_rank_00_model_states.pt": 9_000_000} | {
    f"step5/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": 1000 + rank for rank in range(8)
}


@pytest.fixture(autouse=True)
def transformers(monkeypatch):
    """`test_existing.py` builds real configs, which takes seconds each."""

    def build(path):
        if "known" not in path.read_text():
            raise UsageError("transformers cannot build it")
        return [Named("w", "bfloat16", (500, 400))]

    monkeypatch.setattr(existing, "model_tensors", build)


def make(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            save_file(content, path)
        else:
            path.write_bytes(b"\xff" * content if isinstance(content, int) else content.encode())
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def planned(path, **options):
    request = parse_request({"workload": [path], "strategy": "sync", **options}, run_options())
    plan = Planner(request).plan(Capacity())
    return plan.cases[0].work, plan.notices[0] if plan.notices else None


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (CONFIG | WEIGHTS | {"optimizer.pt": 800_000}, "a training checkpoint of 3 files"),
        (QUANTIZED | FP8 | {"optimizer.pt": 800_000}, "a training checkpoint of 3 files"),
        (CONFIG | WEIGHTS | DEEPSPEED, "on the rank in its name"),
        (CONFIG | WEIGHTS | {"whatever.dat": 5_000_000}, "spread evenly"),
        (CONFIG | {"model.gguf": 500_000}, "2 files, with their real sizes"),
        ({"config.json": '{"model_type": "own"}'} | WEIGHTS, "config.json cannot be used"),
        (QUANTIZED | FP8, "quantized weights, by their safetensors headers"),
        (CONFIG | FP8, "do not match"),
        (FP4, "by their safetensors headers"),
    ],
)
def test_a_folder_is_planned_at_its_bytes_and_says_how_it_was_read(tmp_path, files, words):
    disk_bytes = make(tmp_path, files)
    work, notice = planned(tmp_path)
    assert work.payload_bytes() == pytest.approx(disk_bytes, rel=0.01)
    assert words in notice and "1.00× the" in notice and "\n" not in notice


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (CONFIG | {"tokenizer.json": 9_000_000}, {}),
        (CONFIG | WEIGHTS, {}),
        (
            CONFIG | WEIGHTS | {"pytorch_model.bin": 401_000, "original/consolidated.pth": 401_000},
            {},
        ),
        (CONFIG | {"pytorch_model.bin": 401_000}, {}),
        (CONFIG | WEIGHTS | DEEPSPEED, {"layout": "ddp"}),
    ],
)
def test_plain_weights_or_an_option_for_models_give_a_model_with_adam(tmp_path, files, options):
    make(tmp_path, files)
    work, notice = planned(tmp_path, **options)
    assert work.payload_bytes() == 14 * 200_000 and "Adam's state is assumed" in notice


def test_a_training_checkpoint_keeps_its_skew_and_restores(cli):
    make(cli.folder / "in", WEIGHTS | DEEPSPEED)
    work, _ = planned(cli.folder / "in", engine="native")
    written = [[file.payload_bytes for file in work.files_of(rank)] for rank in range(work.ranks)]
    assert written[0][0] == 9_000_000 and written[1:] == [[1000 + rank] for rank in range(1, 8)]
    done = cli(
        "run",
        "--workload",
        "in",
        "--engine",
        "native",
        "--ranks",
        3,
        *ONCE,
        "--strategy",
        "sync",
        "--keep-data",
        "--json",
    )
    [case] = done.json["cases"]
    assert "folded onto 3" in case["reading"] and case["reading"] in done.stderr
    cli("restore", case["location"])


@pytest.mark.parametrize(
    ("names", "writers"),
    [
        (["zero_pp_rank_1_mp_rank_01_optim_states.pt", "mp_rank_00_model_states.pt"], [3, 0]),
        (["mp_rank_00_001/a.pt", "mp_rank_01_000/a.pt", "mp_rank_00_000/a.pt"], [2, 1, 0]),
        (
            ["rng_state_3.pth", "model-00002-of-00004.bin", "__5_0.distcp", "rank-07.pt"],
            [3, 0, 5, 7],
        ),
        (["a.bin", "shard-00001-of-00002.bin"], []),
        (["rank1.pt", "rank2.pt", "rank3.pt"], [0, 1, 2]),
        (["__1_0.distcp", "__2_0.distcp"], [1, 2]),
        (["lora_rank_16/a.pt", "lora_rank_8/a.pt", "optimizer.pt"], [0, 0, 0]),
        (
            ["tp_rank_01_pp_rank_001/a", "tp_rank_00_pp_rank_001/a", "tp_rank_00_pp_rank_000/a"],
            [2, 1, 0],
        ),
        (
            [
                f"layer_0{layer}-model_0{part}-model_states.pt"
                for layer in range(4)
                for part in (0, 1)
            ]
            + [f"mp_rank_0{rank}_model_states.pt" for rank in range(4)],
            [0, 1, 0, 1, 2, 3, 2, 3, 0, 1, 2, 3],
        ),
        (
            [f"layer_0_expert_{expert}_mp_rank_00_model_states.pt" for expert in range(4)]
            + [f"expp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(2)],
            [0, 0, 1, 1, 0, 1],
        ),
    ],
)
def test_a_file_named_for_a_rank_goes_to_that_rank(names, writers):
    assert list(writers_of(names)) == writers


@pytest.mark.parametrize("names", ["checkpoint-{}/optimizer.pt", "epoch={}-step=7.ckpt"])
def test_of_several_steps_the_newest_is_planned(tmp_path, names):
    make(tmp_path, {names.format(step): step for step in (900, 1000)})
    work, notice = planned(tmp_path)
    assert work.payload_bytes() == 1000 and "a folder of several steps (2)" in notice


def test_any_other_file_is_a_file_of_that_size_and_a_script_gets_a_hint(tmp_path):
    files = {"best.pth.tar": 5000, "a.npz": 7, "blob": 20_000_000, "notes.txt": "hello"}
    make(tmp_path, files | {"work.txt": "[[files]]\nsize = '4KiB'", "save.py": "import torch"})
    for name in files:
        assert planned(tmp_path / name)[0].payload_bytes() == (tmp_path / name).stat().st_size
    assert planned(tmp_path / "work.txt")[0].payload_bytes() == 2 * 4096
    with pytest.raises(UsageError, match="--engine"):
        planned(tmp_path / "save.py")


@pytest.mark.parametrize("name", ["cafe\u0301", "परत" + "\u093f"])
def test_a_name_may_have_marks(tmp_path, name):
    make(tmp_path, {"work.toml": f"[[files]]\nname = '{name}'\nsize = '4KiB'"})
    assert name in planned(tmp_path / "work.toml")[0].files_of(0)[0].name


def test_a_targets_name_may_have_a_decomposed_accent():
    given = {"target": ["cafe\u0301=s3://b"], "storage_option": ["caf\u00e9:region=x"]}
    target = Planner(parse_request(given, run_options())).plan(Capacity()).cases[0].target
    assert (target.name, target.options) == ("caf\u00e9", {"region": "x"})
