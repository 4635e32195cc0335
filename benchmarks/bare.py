"""What a user's own script does. ckptbench only lends it the shapes.

Arguments: engine, folder, workload, scale and saves. Of several saves the first is a warm-up.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import timed
from ckptbench.workloads.catalog import load_workload
from ckptbench.workloads.shape import Shape
from ckptbench.workloads.shards import Shard

Files = list[dict[str, torch.Tensor]]


def save_torch(files: Files, folder: Path) -> None:
    folder.mkdir()
    for number, tensors in enumerate(files):
        with open(folder / f"{number}.pt", "wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())


def load_torch(files: Files, folder: Path) -> None:
    for number, tensors in enumerate(files):
        for name, loaded in torch.load(folder / f"{number}.pt", weights_only=True).items():
            tensors[name].copy_(loaded)


def save_dcp(files: Files, folder: Path) -> None:
    planner = dist.checkpoint.DefaultSavePlanner(enable_plan_caching=True)
    dist.checkpoint.save(_joined(files), checkpoint_id=folder, planner=planner)


def load_dcp(files: Files, folder: Path) -> None:
    dist.checkpoint.load(_joined(files), checkpoint_id=folder)


def _joined(files: Files) -> dict[str, torch.Tensor]:
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


def _random(shard: Shard) -> torch.Tensor:
    data = torch.frombuffer(
        bytearray(os.urandom(shard.size_bytes)), dtype=getattr(torch, shard.dtype)
    )
    return data.view(shard.size).clone()


def _evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(engine: str, parent: str, workload: str, scale: str, saves: str) -> None:
    torch.set_num_threads(1)  # As torchrun sets it.
    if engine == "dcp":
        __import__("torch.distributed.checkpoint")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    work = load_workload(workload).resolve(Shape(ranks=1, scale=float(scale)))
    files = [{shard.name: _random(shard) for shard in file.shards} for file in work.files_of(0)]
    save, load = {"torch": (save_torch, load_torch), "dcp": (save_dcp, load_dcp)}[engine]
    folders = [Path(parent, str(number)) for number in range(int(saves))]
    first = len(folders) > 1
    save_s = [timed(partial(save, files, folder)) for folder in folders][first:]
    load_s = []
    for folder in folders[first:]:
        _evict(folder)
        load_s.append(timed(partial(load, files, folder)))
    size_mb = len(load_s) * work.payload_bytes() / 1e6
    print(json.dumps({"save MB/s": size_mb / sum(save_s), "load MB/s": size_mb / sum(load_s)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
