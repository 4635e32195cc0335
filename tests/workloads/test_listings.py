"""Folders as training libraries write them. Each plans as its one checkpoint, from above too."""

import json
import os

import pytest

from ckptbench.errors import UsageError
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options

MB = 10**6


def make(folder, files):
    """A number is a sparse file's size, "-> x" is a link, and other text is a file's."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str) and content.startswith("-> "):
            path.symlink_to(content.removeprefix("-> "))
        elif isinstance(content, str):
            path.write_text(content)
        else:
            path.write_bytes(header(name, content) if name.endswith(".safetensors") else b"")
            os.truncate(path, path.stat().st_size + content)


def header(name, size):
    entry = {name: {"dtype": "F16", "shape": [size // 2], "data_offsets": [0, size]}}
    text = json.dumps(entry).encode()
    return len(text).to_bytes(8, "little") + text


def planned(path, **options):
    settings = {"workload": [path], "engine": "native", "strategy": "sync", **options}
    request = parse_request(settings, run_options())
    [case] = Planner(request).plan(Capacity()).cases
    return case.work, case.reading


def each(pattern, numbers, files):
    """Repeat a listing for each number, which fills `{}` in the pattern before the names."""
    return {pattern.format(n) + name: size for n in numbers for name, size in files.items()}


def ranks(pattern, count, size):
    return {pattern.format(rank): size for rank in range(count)}


STEPS = (500, 1000, 1500)
WEIGHTS = {"model.safetensors": 10 * MB}
TRAINER = WEIGHTS | {"optimizer.pt": 20 * MB, "scheduler.pt": 9, "trainer_state.json": "{}"}
TRAINER |= ranks("rng_state_{}.pth", 4, 9)
ZERO = {"mp_rank_00_model_states.pt": 10 * MB}
ZERO |= ranks("bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt", 4, 15 * MB)
TRAINER_WITH_ZERO = WEIGHTS | ranks("rng_state_{}.pth", 4, 9) | {"latest": "global_step7"}
TRAINER_WITH_ZERO |= each("global_step{}/", [7], ZERO)
ACCELERATE = WEIGHTS | {"model_1.safetensors": 10 * MB, "optimizer.bin": 20 * MB}
ACCELERATE |= ranks("random_states_{}.pkl", 2, 9) | ranks("custom_checkpoint_{}.pkl", 2, 2 * MB)
MEGATRON = {
    f"mp_rank_{tensor:02}_{stage:03}_{experts:03}/model_optim_rng.pt": 2 * MB
    for tensor in range(2)
    for stage in range(2)
    for experts in range(4)
}
NEMO_1 = {f"tp_rank_{t:02}_pp_rank_{p:03}/{{}}": 5 * MB for t in range(2) for p in range(3)}
DISTCP = ranks("__{}_0.distcp", 8, 3 * MB)
VERL = {"data.pt": 9} | {
    f"{role}/{kind}_world_size_4_rank_{rank}.pt": 2 * MB
    for role in ("actor", "critic")
    for kind in ("model", "optim")
    for rank in range(4)
}
COMPONENTS = {"unet/diffusion_pytorch_model": 40 * MB, "text_encoder/model": 8 * MB}
PIPELINE = {"model_index.json": json.dumps({"unet": [], "text_encoder": []})} | {
    f"{stem}{ending}": size // share
    for stem, size in COMPONENTS.items()
    for ending, share in ((".safetensors", 1), (".fp16.safetensors", 2), (".bin", 1))
}
LOGS = {"runs/events.out.tfevents.1.host": 3 * MB, "samples/step_900.png": 2 * MB}

# A listing, the checkpoint within it, its megabytes, and its ranks where the files tell.
LISTINGS = {
    "trainer": (each("checkpoint-{}/", STEPS, TRAINER) | WEIGHTS | LOGS, "checkpoint-1500", 30, 4),
    "trainer, one kept": (each("checkpoint-{}/", [9], TRAINER) | WEIGHTS, "checkpoint-9", 30, 4),
    "trainer, killed in a save": (
        each("checkpoint-{}/", [5, 10], TRAINER) | each("checkpoint-{}/", [15], WEIGHTS),
        "checkpoint-10", 30, 4,
    ),
    "trainer with deepspeed": (
        each("checkpoint-{}/", STEPS, TRAINER_WITH_ZERO), "checkpoint-1500", 80, 4,
    ),
    "accelerate": (
        each("checkpoints/checkpoint_{}/", range(3), ACCELERATE), "checkpoints/checkpoint_2", 44, 2,
    ),
    "lightning": (
        each("version_0/checkpoints/epoch=0-step={}", STEPS, {".ckpt": 9 * MB})
        | each("version_1/checkpoints/epoch=0-step={}", STEPS, {".ckpt": 7 * MB})
        | {"version_1/checkpoints/last.ckpt": 7 * MB, "version_1/hparams.yaml": "a: 1"},
        "version_1/checkpoints/epoch=0-step=1500.ckpt", 7, None,
    ),
    "lightning, one step and copies": (
        dict.fromkeys(["epoch=1-step=8.ckpt", "epoch=1-step=8-v1.ckpt", "last.ckpt"], 7 * MB),
        "epoch=1-step=8.ckpt", 7, None,
    ),
    "lightning, named by a metric": (
        {"val_loss=0.31.ckpt": 7 * MB, "val_loss=0.25.ckpt": 7 * MB}, "val_loss=0.25.ckpt", 7, None,
    ),
    "lightning, sharded": (
        each("epoch=0-step={}.ckpt/", STEPS, DISTCP | {"meta.pt": 9}),
        "epoch=0-step=1500.ckpt", 24, 8,
    ),
    "lightning with deepspeed": (
        each("epoch=0-step={}.ckpt/checkpoint/", STEPS, ZERO)
        | each("epoch=0-step={}.ckpt/", STEPS, {"latest": "checkpoint"}),
        "epoch=0-step=1500.ckpt", 70, 4,
    ),
    "deepspeed": (
        each("global_step{}/", STEPS, ZERO) | {"latest": "global_step1500", "zero_to_fp32.py": "#"},
        "global_step1500", 70, 4,
    ),
    "deepspeed, with tags of its own": (
        each("{}/", ["warm"], {"mp_rank_00_model_states.pt": MB})
        | each("{}/", ["tuned"], ZERO) | {"latest": "tuned\r\n"},
        "tuned", 70, 4,
    ),
    "megatron": (
        each("iter_{:07}/", STEPS, MEGATRON) | {"latest_checkpointed_iteration.txt": "1000"},
        "iter_0001000", 32, 16,
    ),
    "megatron, converted": (
        each("{}/", ["release"], MEGATRON) | {"latest_checkpointed_iteration.txt": "release"},
        "release", 32, 16,
    ),
    "nemo 1": (
        {
            name.format(f"gpt--val_loss=1.{step}-step={step}{last}.ckpt"): size
            for name, size in NEMO_1.items()
            for step, last in ((5, ""), (9, ""), (9, "-last"))
        },
        ".", 30, 6,
    ),
    "nemo 2": (
        each("run--val_loss=0.5-step={0}-consumed_samples={0}0.0/weights/", STEPS, DISTCP)
        | each("run--val_loss=0.5-step={0}-consumed_samples={0}0.0-last/weights/", [1500], DISTCP)
        | each("run--val_loss=nan-step={}/weights/", [2000], DISTCP)
        | {"run--val_loss=nan-step=2000-unfinished": ""},
        "run--val_loss=0.5-step=1500-consumed_samples=15000.0", 24, 8,
    ),
    "torchtitan": (
        each("checkpoint/step-{}/", STEPS, DISTCP) | {"tb/20250101-1200/events.out.tfevents": 9},
        "checkpoint/step-1500", 24, 8,
    ),
    "verl": (
        each("global_step_{}/", STEPS, VERL) | {"latest_checkpointed_iteration.txt": "1500"},
        "global_step_1500", 32, 4,
    ),
    "diffusers": (
        PIPELINE | {"whole-pruned.safetensors": 48 * MB, "vae_1_0/model.safetensors": 4 * MB},
        ".", 48, None,
    ),
    "diffusers, after training": (
        PIPELINE | each("checkpoint-{}/", STEPS, {"unet/model.safetensors": 40 * MB})
        | each("checkpoint-{}/", STEPS, {"optimizer.bin": 80 * MB, "random_states_0.pkl": 9}),
        "checkpoint-1500", 120, None,
    ),
    "composer": (
        each("ep0-ba{}-", STEPS, ranks("rank{}.pt", 4, 3 * MB))
        | {"latest-rank0.pt": "-> ep0-ba1500-rank0.pt"},
        ".", 12, 4,
    ),
    "hub cache": (
        {"blobs/aa": 2 * MB, "blobs/bb": 6 * MB, "refs/main": "new"}
        | {"snapshots/old/model.pt": "-> ../../blobs/aa"}
        | {"snapshots/new/model.pt": "-> ../../blobs/bb"},
        "snapshots/new", 6, None,
    ),
    "shards of an earlier save beside an index": (
        {"model-00001-of-00002.safetensors": 4 * MB, "model-00002-of-00002.safetensors": 4 * MB}
        | {"model-00001-of-00001.safetensors": 6 * MB}
        | {
            "model.safetensors.index.json": json.dumps(
                {"weight_map": {n: f"model-0000{n}-of-00002.safetensors" for n in "12"}}
            )
        },
        "model.safetensors.index.json", 8, None,
    ),
    "shards that count from one": (
        {f"model/shard-{rank:05}-model-00001-of-00001.safetensors": MB for rank in (1, 2, 3, 4)}
        | ranks("optim/__{}_0.distcp", 4, 4 * MB),
        ".", 20, 4,
    ),
    "steps with no word": (each("{}/", STEPS, ranks("rank{}.pt", 3, 2 * MB)), "1500", 6, 3),
    "files of one step": (
        each("model_{}", STEPS, {".pt": 2 * MB}) | each("optimizer_{}", STEPS, {".pt": 4 * MB}),
        ".", 6, None,
    ),
    "a folder for each kind": (
        each("model/step{}", STEPS, {".pt": 2 * MB}) | each("optim/step{}", STEPS, {".pt": 4 * MB}),
        ".", 6, None,
    ),
    "best and last": ({"out/best.pt": 5 * MB, "out/last.pt": 5 * MB}, "out/last.pt", 5, None),
    "the best weights beside a whole save": (
        {"checkpoint.pth": 6 * MB, "best_model.pth": 2 * MB}, "checkpoint.pth", 6, None,
    ),
    "best and last, in two files each": (
        each("model_{}", ["best", "last"], {".pt": 2 * MB})
        | each("optimizer_{}", ["best", "last"], {".pt": 4 * MB}),
        ".", 6, None,
    ),
    "mmengine": (
        each("epoch_{}", (11, 12), {".pth": 6 * MB})
        | {"best_mAP_epoch_12.pth": 2 * MB, "last_checkpoint": "/job/epoch_12.pth"},
        "epoch_12.pth", 6, None,
    ),
    "one optimizer beside many epochs": (
        each("model_epoch_{}", (1, 2, 3), {".pt": 2 * MB}) | {"optimizer.pt": 4 * MB}, ".", 6, None,
    ),
    "torchtune": (
        each("epoch_{}/", (0, 1), WEIGHTS) | {"recipe_state/recipe_state.pt": 20 * MB},
        ".", 30, None,
    ),
    "torchtune's older shards": (
        {f"hf_model_000{n}_0.pt": size * MB for n, size in enumerate((50, 50, 49, 11), 1)},
        ".", 160, None,
    ),
    "fairseq": (
        each("checkpoint_{}", ["1_1000", "1_2000", "2_3000", "best", "last"], {".pt": 6 * MB}),
        "checkpoint_2_3000.pt", 6, None,
    ),
    "olmo": (
        each("step{}/", STEPS, ranks("rank{}.pt", 4, 2 * MB))
        | {"step1500-unsharded/model.pt": 3 * MB, "step1500-unsharded/optim.pt": 5 * MB},
        "step1500", 8, 4,
    ),
    "a step, then a rank": (each("ckpt_{}_", STEPS, ranks("{}.pt", 2, 2 * MB)), ".", 4, None),
    "a fraction in a part's name": (
        each("model0{}", STEPS, {".pt": 2 * MB}) | each("ema_0.99_0{}", STEPS, {".pt": 2 * MB}),
        ".", 4, None,
    ),
    "parts with numbers": (ranks("consolidated.0{}.pth", 4, 2 * MB), ".", 8, 4),
    "any files": (ranks("data/{}.dat", 4, 2 * MB), "data", 8, None),
}  # fmt: skip


@pytest.mark.parametrize("name", LISTINGS)
def test_a_folder_plans_as_its_checkpoint_does(tmp_path, name):
    files, inside, megabytes, writers = LISTINGS[name]
    make(tmp_path / "above" / "run", files)
    works = [planned(tmp_path / "above" / path)[0] for path in (".", "run", f"run/{inside}")]
    assert works[0] == works[1] == works[2]
    assert works[0].payload_bytes() == pytest.approx(megabytes * MB, rel=1e-3)
    assert works[0].ranks == (writers or 2)


def test_megatrons_writers_each_get_their_own_file(tmp_path):
    make(tmp_path, MEGATRON)
    work, _ = planned(tmp_path)
    assert [len(work.written_by(rank)) for rank in range(work.ranks)] == [1] * 16


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("trainer", "several steps (3). Its newest, checkpoint-1500, is a training checkpoint"),
        ("trainer", "it leaves out model.safetensors"),
        ("trainer, killed in a save", "checkpoint-15 looks unfinished"),
        ("megatron", "The one that latest_checkpointed_iteration.txt names, iter_0001000"),
        ("diffusers", "it leaves out text_encoder/model.bin, text_encoder/model.fp16.safetensors"),
    ],
)
def test_the_note_names_each_choice(tmp_path, name, words):
    make(tmp_path, LISTINGS[name][0])
    assert words in planned(tmp_path)[1]


@pytest.mark.parametrize(
    ("files", "one_mb", "all_mb"),
    [
        (ranks("model_{}.pt", 4, 2 * MB), 2, 8),
        (ranks("checkpoint_{}.pt", 4, 2 * MB), 2, 8),
        (each("{}/", ["adamw", "lion"], TRAINER), 30, 60),
        (each("{}/step-9/", ["small", "wide"], DISTCP), 24, 48),
        ({"cats.ckpt": 2 * MB, "dogs.ckpt": 2 * MB}, 2, 4),
        (each("{}", ["baseline", "dropout", "augment"], {".pt": 2 * MB}), 2, 6),
        (each("{}_model/checkpoint-9/", ["sft", "reward"], TRAINER), 30, 60),
        (each("lr{}e-4_epochs10/checkpoint-9/", [1, 2], TRAINER), 30, 60),
        ({"data/train.bin": 50 * MB, "out/ckpt.pt": 2 * MB}, 2, 52),
    ],
)
def test_two_readings_are_refused_until_one_is_chosen(tmp_path, files, one_mb, all_mb):
    make(tmp_path, files)
    with pytest.raises(UsageError, match=r"may be \d .*, or the parts of one .* --read-as whole"):
        planned(tmp_path)
    for read_as, megabytes in (("newest", one_mb), ("whole", all_mb)):
        work, _ = planned(tmp_path, **{"read-as": read_as})
        assert work.payload_bytes() == pytest.approx(megabytes * MB, rel=1e-3)


def test_two_quantizations_are_refused(tmp_path):
    make(tmp_path, {"llama-7b.Q4_K_M.gguf": 4 * MB, "llama-7b.Q8_0.gguf": 7 * MB})
    with pytest.raises(UsageError, match="two versions of the same weights"):
        planned(tmp_path)


def test_a_file_with_two_names_counts_once_and_a_loop_of_links_ends(tmp_path):
    make(tmp_path, TRAINER | {"loop": "-> .", "alias.pt": "-> optimizer.pt", "gone.pt": "-> none"})
    os.link(tmp_path / "optimizer.pt", tmp_path / "optimizer.bin")
    assert planned(tmp_path)[0].payload_bytes() == pytest.approx(30 * MB, rel=1e-3)
