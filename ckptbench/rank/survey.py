"""Describe an agent's host, without starting CUDA in the agent."""

import platform
import socket
from contextlib import suppress
from importlib import metadata

import psutil

from ckptbench import host
from ckptbench.analysis.schema import Gpu, Host
from ckptbench.launch.wire import Hello
from ckptbench.version import __version__

# Every client and framework that a case can go through.
_PACKAGES = (
    *("numpy", "safetensors", "megatron-core", "nvidia-resiliency-ext", "transformers", "ray"),
    *("boto3", "botocore", "awscrt", "urllib3", "google-cloud-storage", "google-crc32c"),
    *("obstore", "s3torchconnector", "s3torchconnectorclient"),
    *("fsspec", "s3fs", "aiobotocore", "gcsfs", "adlfs"),
    *("lightning", "pytorch-lightning", "deepspeed", "accelerate"),
)


def survey(*, with_torch: bool = True) -> Hello:
    versions = {"ckptbench": __version__, "python": platform.python_version()}
    gpus, gpu_problem = _look_with_torch(versions) if with_torch else ([], None)
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    described = Host(
        name=socket.gethostname(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=host.cpu_model(),
        cpus=host.usable_cpus(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=gpus,
        gpu_problem=gpu_problem,
    )
    return Hello(described, versions, host.available_memory_bytes(), host.shared_memory_bytes())


def _look_with_torch(versions: dict[str, str]) -> tuple[list[Gpu], str | None]:
    import torch

    from ckptbench.rank.gpuprobe import probe_gpus

    versions["torch"] = str(torch.__version__)
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    return probe_gpus()
