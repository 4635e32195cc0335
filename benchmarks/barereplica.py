"""A rank that loads a model in one way with no ckptbench, and prints the seconds that it took."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open

_BLOCK_BYTES = 4 * 2**20


def _read_my_part(path: Path, into: memoryview) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    first, end = (len(into) * number // ranks for number in (rank, rank + 1))
    descriptor = os.open(path, os.O_RDONLY)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read(offset: int) -> None:
        os.preadv(descriptor, [into[offset : min(offset + _BLOCK_BYTES, end)]], offset)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(read, range(first, end, _BLOCK_BYTES)))
    os.close(descriptor)


def main(path: Path, way: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    with safe_open(path, "pt", backend="pread") as file:
        model = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    whole, ranks = torch.ones(path.stat().st_size, dtype=torch.uint8), dist.get_world_size()
    dist.barrier()
    with path.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()
    start_s = time.monotonic()
    if way in ("prefetch", "share"):
        _read_my_part(path, memoryview(whole.numpy()))
    if way == "share":
        parts = [
            whole[len(whole) * n // ranks : len(whole) * (n + 1) // ranks] for n in range(ranks)
        ]
        for work in [dist.broadcast(part, n, async_op=True) for n, part in enumerate(parts)]:
            work.wait()
    else:
        dist.barrier()
        with safe_open(path, "pt", backend="pread" if way == "read" else "mmap") as file:
            for name, tensor in model.items():
                tensor.copy_(file.get_tensor(name))
    dist.barrier()
    if dist.get_rank() == 0:
        print(time.monotonic() - start_s)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
