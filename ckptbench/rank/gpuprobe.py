"""Find a host's GPUs, or why they cannot be used, without starting CUDA in this process."""

import csv
import os
import signal
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from ckptbench import host
from ckptbench.analysis.schema import Gpu
from ckptbench.errors import first_line
from ckptbench.rank.state.gpuid import uuid_of
from ckptbench.units import MIB

_TIMEOUT_S = 120
_QUERY = "uuid,driver_version,pci.bus_id,pcie.link.gen.max,pcie.link.width.current,memory.free"


def probe_gpus() -> tuple[list[Gpu], str | None]:
    """Return the usable GPUs. With none, also give the cause, unless the host simply has none."""
    if not torch.backends.cuda.is_built():
        return [], "this torch is built without CUDA" if host.has_nvidia_card() else None
    answer = _in_child()
    if isinstance(answer, str):
        return [], answer
    if answer:
        _add_details(answer)
    return answer, None


def _in_child() -> list[Gpu] | str:
    """Ask torch for the GPUs in a child, because no process that has started CUDA may fork."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(_TIMEOUT_S)
            os.write(writing, msgspec.json.encode(_ask_torch()))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if answer:
        found: list[Gpu] | str = msgspec.json.decode(answer, type=list[Gpu] | str)
        return found
    if status == -signal.SIGALRM:
        return f"the driver gave no answer in {_TIMEOUT_S} s"
    return f"starting CUDA crashed ({signal.strsignal(-status) if status < 0 else status})"


def _ask_torch() -> list[Gpu] | str:
    os.environ.pop(host.ASK_WITHOUT_CUDA, None)
    try:
        with warnings.catch_warnings(record=True, action="always") as complaints:
            available = torch.cuda.is_available()
        if not available and complaints:
            return first_line(Warning(complaints[0].message))
        if not available:
            if host.has_nvidia_card():
                torch.cuda.init()  # It raises the reason.
            return []
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [
            Gpu(name=card.name, memory_bytes=card.total_memory, uuid=uuid_of(index))
            for index, card in enumerate(cards)
        ]
    except Exception as error:
        return first_line(error)


def _add_details(gpus: list[Gpu]) -> None:
    """Add what only `nvidia-smi` tells without a context on each GPU, where it is installed."""
    command = ["nvidia-smi", f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        table = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S).stdout
        for uuid, driver, bus, *numbers in csv.reader(table.splitlines(), skipinitialspace=True):
            generation, width, free_mib = (
                int(text) if text.isdigit() else None for text in numbers
            )
            for gpu in (gpu for gpu in gpus if gpu.uuid == uuid.removeprefix("GPU-")):
                gpu.driver, gpu.pcie_generation, gpu.pcie_width = driver, generation, width
                gpu.free_bytes = None if free_mib is None else free_mib * MIB
                gpu.numa_node = host.numa_node_of(Path("/sys/bus/pci/devices", bus[-12:].lower()))
