"""A stand-in for several GPUs, behind torch's CUDA calls. As a module it runs the command on them.

Its memory is the host's. What makes it bite is that it is as late and as strict as CUDA may be:
- Work on a stream happens only when something waits for that stream.
- Each thread starts on GPU 0, and a rank that uses any GPU but its own fails.
- CUDA fails in the child of a process that has started it.

`STAND_IN_GPUS` gives their number, `STAND_IN_MIB` the size of each, and `STAND_IN_FAULT` a fault.
"""

import collections
import functools
import multiprocessing.spawn
import os
import signal
import threading
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch


class _Driver:
    def __init__(self):
        self.started_in = None
        self.thread = threading.local()
        self.lock = threading.RLock()
        self.defaults = {}
        self.streams = []
        self.pinned = []
        self.allocated_bytes = 0

    def count(self):
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        return 0 if hidden else int(os.environ.get("STAND_IN_GPUS", 3))

    def is_available(self):
        if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
            self.started_in = self.started_in or os.getpid()
        if os.environ.get("STAND_IN_FAULT") == "old":
            warnings.warn("CUDA initialization: The NVIDIA driver is too old", stacklevel=2)
            return False
        return self.count() > 0

    def start(self):
        if self.started_in not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        if os.environ.get("STAND_IN_FAULT") == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if os.environ.get("STAND_IN_FAULT") == "error":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if not self.count():
            raise RuntimeError("No CUDA GPUs are available")
        self.started_in = os.getpid()

    def use(self, device=None):
        """Make a context on a GPU, by default the thread's current one. Returns its index."""
        self.start()
        index = device if isinstance(device, int | None) else torch.device(device).index
        index = getattr(self.thread, "index", 0) if index is None else index
        if index != (own := int(os.environ["LOCAL_RANK"]) % self.count()):
            raise AssertionError(f"a context on GPU {index}, in a process of GPU {own}")
        return index

    def set_device(self, device):
        self.thread.index = self.use(device)

    def properties(self, index):
        self.start()
        size = int(os.environ.get("STAND_IN_MIB", 80_000)) << 20
        return SimpleNamespace(
            name="Stand-in", total_memory=size, uuid=f"uuid-{index}", major=9, minor=0
        )

    def current_stream(self, device=None):
        index = self.use(device)
        with self.lock:
            if index not in self.defaults:
                self.defaults[index] = Stream(index, first=True)
        return getattr(self.thread, "stream", None) or self.defaults[index]

    def synchronize(self, device=None):
        self.use(device)
        for stream in list(self.streams):
            stream.synchronize()

    def register(self, address, size, _flags):
        self.use()
        if any(address in each for each in self.pinned):
            return 712  # cudaErrorHostMemoryAlreadyRegistered
        self.pinned.append(range(address, address + size))
        return 0

    def unregister(self, address):
        self.pinned = [each for each in self.pinned if each.start != address]
        return 0

    def pending(self):
        return sum(len(stream.work) for stream in self.streams)


driver = _Driver()


class Stream:
    device_type = "cuda"

    def __init__(self, device=None, first=False):
        self.index, self.work = driver.use(device), collections.deque()
        # The default stream goes first in a wait for all, so that it overtakes a late snapshot.
        driver.streams.insert(0 if first else len(driver.streams), self)

    def synchronize(self):
        with driver.lock:
            while self.work:
                self.work.popleft()()

    def __enter__(self):
        driver.thread.outer = getattr(driver.thread, "stream", None)
        driver.thread.stream = self

    def __exit__(self, *_):
        driver.thread.stream = driver.thread.outer


class _CopyStream(Stream):
    """One of ours, on which a copy from or to memory that is not pinned would be slow."""


class _Event:
    def __init__(self, **_):
        self.stream = None

    def record(self, stream=None):
        self.stream = stream or driver.current_stream()

    def synchronize(self):
        if self.stream:
            self.stream.synchronize()


def _gpu_of(memory):
    storage = memory.untyped_storage() if type(memory) is torch.Tensor else memory
    return getattr(storage, "stand_in_gpu", None)


def _gpu_named(device):
    """Our tensors are on `cpu:N`, and a framework's on `cuda:N` or plain N."""
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        return driver.use(device) if device.type == "cuda" or device.index is not None else None
    return None if device is None else driver.use(device)


def _placed(tensor, gpu):
    tensor.untyped_storage().stand_in_gpu = gpu
    driver.allocated_bytes += tensor.nbytes
    if driver.allocated_bytes > int(os.environ.get("STAND_IN_FREE_MIB", 80_000)) << 20:
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 2.00 MiB. GPU 0 is full."
        )
    return tensor


def _factory(real):
    def make(*arguments, device=None, **options):
        if (gpu := _gpu_named(device)) is None:
            return real(*arguments, device=device, **options)
        return _placed(real(*arguments, **options), gpu)

    return make


def _kernel(real):
    def launch(first, *arguments):
        gpu = _gpu_of(first[0] if isinstance(first, list) else first)
        if gpu is None:
            return real(first, *arguments)
        driver.current_stream(gpu).work.append(lambda: real(first, *arguments))
        return first

    return launch


def _copy(real):
    def copy(destination, source, non_blocking=False):
        gpus = _gpu_of(destination), _gpu_of(source)
        if gpus == (None, None):
            return real(destination, source, non_blocking)
        stream = driver.current_stream(next(gpu for gpu in gpus if gpu is not None))
        if type(stream) is _CopyStream:
            address = (source if gpus[1] is None else destination).data_ptr()
            assert any(address in each for each in driver.pinned), "the host's side is not pinned"
        strided = gpus[1] is None and torch.is_tensor(source) and not destination.is_contiguous()
        if strided:  # torch uploads a packed copy, and a kernel spreads that out later.
            source = source.clone()
        stream.work.append(lambda: real(destination, source))
        if None in gpus and not (non_blocking or strided):
            stream.synchronize()
        return destination

    return copy


def _to(real):
    def to(tensor, *arguments, **options):
        device = options.get("device", arguments[0] if arguments else None)
        if type(tensor) is not torch.Tensor or not isinstance(device, int | str | torch.device):
            return real(tensor, *arguments, **options)
        if (gpu := _gpu_named(device)) is not None:
            return _placed(tensor.clone(), gpu)
        # A tensor that another process has sent is a GPU's, though it has lost its mark.
        if str(device) == "cpu" and (_gpu_of(tensor) is not None or tensor.is_shared()):
            return torch.empty_like(tensor).copy_(tensor, options.get("non_blocking", False))
        return real(tensor, *arguments, **options)

    return to


def _compute(real):
    """Training runs at once, but leaves work on its stream, which a clock must wait for."""

    @functools.wraps(real)
    def compute(*arguments, **options):
        if driver.started_in == os.getpid():
            driver.current_stream().work.append(int)
        return real(*arguments, **options)

    return compute


def _spawn_with_stand_in(real):
    def command_line(**options):
        *start, program, last = real(**options)
        return [*start, f"from tests.support import standin; standin.install(); {program}", last]

    return command_line


def _patches():
    cudart = SimpleNamespace(cudaHostRegister=driver.register, cudaHostUnregister=driver.unregister)
    cuda = {
        "is_available": driver.is_available,
        "device_count": driver.count,
        "init": driver.start,
        "set_device": driver.set_device,
        "current_device": driver.use,
        "get_device_properties": driver.properties,
        "current_stream": driver.current_stream,
        "synchronize": driver.synchronize,
        "stream": lambda stream: stream,
        "Stream": _CopyStream,
        "Event": _Event,
        "cudart": lambda: cudart,
        "max_memory_allocated": lambda _: driver.allocated_bytes,
        "is_current_stream_capturing": bool,
    }
    yield patch.multiple(torch.cuda, **cuda)
    yield patch("torch.distributed.checkpoint.staging.torch", _TorchWithAccelerator())
    yield patch("torch.backends.cuda.is_built", lambda: True)
    yield patch("torch.distributed.is_nccl_available", bool)
    yield patch("ckptbench.rank.state.cuda._DEVICE_TYPE", "cpu")
    for owner, names, wrap in (
        (torch, ("empty", "zeros", "tensor"), _factory),
        (torch, ("_foreach_add_", "_foreach_sub_"), _kernel),
        (torch.Tensor, ("fill_", "bitwise_xor_"), _kernel),
        (torch.Tensor, ("copy_",), _copy),
        (torch.UntypedStorage, ("copy_",), _copy),
        (torch.Tensor, ("to",), _to),
        (torch.Tensor, ("backward",), _compute),
        (torch.optim.AdamW, ("zero_grad",), _compute),
        (multiprocessing.spawn, ("get_command_line",), _spawn_with_stand_in),
    ):
        yield from (patch.object(owner, name, wrap(getattr(owner, name))) for name in names)


class _TorchWithAccelerator:
    """torch as DCP's stager sees it. All other code must go on seeing no accelerator."""

    Stream = Stream
    accelerator = SimpleNamespace(
        is_available=lambda: driver.is_available(), synchronize=lambda: driver.synchronize()
    )

    def __getattr__(self, name):
        return getattr(torch, name)


def install():
    patches = list(_patches())
    for each in patches:
        each.start()
    return patches


@contextmanager
def installed(local_rank):
    """Be a rank with a fresh driver, in this process."""
    driver.__init__()
    patches = install()
    try:
        with patch.dict(os.environ, LOCAL_RANK=str(local_rank)):
            yield driver
    finally:
        threading.setprofile(None)
        for each in reversed(patches):
            each.stop()


if __name__ == "__main__":
    from ckptbench.app import main as command
    from tests.support import standin

    standin.install()  # The agent is a fork of this process, and so has it too.
    command()
