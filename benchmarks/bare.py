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
    planner = dist.checkpoint.DefaultSavePlanner()
    dist.checkpoint.save(_joined(files), checkpoint_id=folder, planner=planner)


def load_dcp(files: Files, folder: Path) -> None:
    dist.checkpoint.load(_joined(files), checkpoint_id=folder)


def save_connector(files: Files, folder: str) -> None:
    planner = dist.checkpoint.DefaultSavePlanner()
    writer = _connector("S3StorageWriter", folder)
    dist.checkpoint.save(_joined(files), storage_writer=writer, planner=planner)


def load_connector(files: Files, folder: str) -> None:
    dist.checkpoint.load(_joined(files), storage_reader=_connector("S3StorageReader", folder))


def _connector(name: str, folder: str) -> object:
    from s3torchconnector import S3ClientConfig, dcp

    assert os.environ["AWS_ENDPOINT_URL"], "without it these classes go to AWS"
    config = S3ClientConfig(force_path_style=True)
    return getattr(dcp, name)("us-east-1", folder, s3client_config=config)


def _joined(files: Files) -> dict[str, torch.Tensor]:
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


def _random(shard: Shard) -> torch.Tensor:
    data = torch.frombuffer(
        bytearray(os.urandom(shard.size_bytes)), dtype=getattr(torch, shard.dtype)
    )
    return data.view(shard.size).clone()


def _evict(folder: Path | str) -> None:
    for path in folder.iterdir() if isinstance(folder, Path) else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(engine: str, parent: str, workload: str, scale: str, saves: str) -> None:
    torch.set_num_threads(1)  # As torchrun sets it.
    if engine != "torch":
        __import__("torch.distributed.checkpoint")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    work = load_workload(workload).resolve(Shape(ranks=1, scale=float(scale)))
    files = [{shard.name: _random(shard) for shard in file.shards} for file in work.files_of(0)]
    save, load = {
        "torch": (save_torch, load_torch),
        "dcp": (save_dcp, load_dcp),
        "connector": (save_connector, load_connector),
    }[engine]
    folders = [(str if "://" in parent else Path)(f"{parent}/{n}") for n in range(int(saves))]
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
