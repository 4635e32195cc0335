"""Describe an agent's host, without starting CUDA in the agent."""

import os
import platform
import socket
from contextlib import suppress
from importlib import metadata

import msgspec
import psutil
import torch

from ckptbench import host
from ckptbench.analysis.schema import Gpu, Host
from ckptbench.launch.wire import Hello
from ckptbench.version import __version__


def survey() -> Hello:
    versions = {"ckptbench": __version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    for package in ("numpy", "boto3", "google-cloud-storage", "fsspec", "megatron-core"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    described = Host(
        name=socket.gethostname(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=host.cpu_model(),
        cpus=host.usable_cpus(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=_gpus() if torch.backends.cuda.is_built() else [],
    )
    return Hello(described, versions, host.available_memory_bytes(), host.shared_memory_bytes())


def _gpus() -> list[Gpu]:
    """List the GPUs. A child asks, because no process that has started CUDA may fork."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            cards = map(torch.cuda.get_device_properties, range(count))
            gpus = [Gpu(name=card.name, memory_bytes=card.total_memory) for card in cards]
            os.write(writing, msgspec.json.encode(gpus))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return msgspec.json.decode(answer or b"[]", type=list[Gpu])
