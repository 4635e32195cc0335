"""Describe an agent's host, without starting CUDA in the agent."""

import platform
import socket
from contextlib import suppress
from importlib import metadata

import psutil
import torch

from ckptbench import host
from ckptbench.analysis.schema import Host
from ckptbench.launch.wire import Hello
from ckptbench.rank.gpuprobe import probe_gpus
from ckptbench.version import __version__

# Every client and framework that a case can go through.
_PACKAGES = (
    *("numpy", "safetensors", "megatron-core", "nvidia-resiliency-ext", "transformers", "ray"),
    *("boto3", "botocore", "awscrt", "urllib3", "google-cloud-storage", "google-crc32c"),
    *("obstore", "s3torchconnector", "s3torchconnectorclient"),
    *("fsspec", "s3fs", "aiobotocore", "gcsfs", "adlfs"),
    *("lightning", "pytorch-lightning", "deepspeed", "accelerate"),
)


def survey() -> Hello:
    versions = {"ckptbench": __version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpus, gpu_problem = probe_gpus()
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
