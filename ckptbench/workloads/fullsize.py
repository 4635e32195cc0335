"""The size of a real job's checkpoint, of which a case may measure a shrunk copy or a part."""

from dataclasses import replace

from msgspec import Struct, structs

from ckptbench.workloads.kinds import Synthetic, Workload
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.shape import Shape


class FullSize(Struct, frozen=True, kw_only=True):
    payload_bytes: int
    largest_tensor_bytes: int = 0
    """Under `ddp` one rank writes it whole, however many share the work."""


def full_size(workload: Workload, shape: Shape) -> FullSize | None:
    """Size a workload at full scale and with all ranks. A synthetic one has no full size."""
    if isinstance(workload, Synthetic):
        return None
    world = shape.world_size or workload.resolve(shape).world_size
    work = workload.resolve(replace(shape, scale=None, ranks=world, world_size=None))
    if not isinstance(work, ModelWork):
        return FullSize(payload_bytes=work.payload_bytes())
    # Adam's tensors are fp32, whatever the weight's type.
    largest = max(work.tensors, key=lambda tensor: tensor.size_bytes)
    widest = structs.replace(largest, dtype="float32") if work.optimizer == "adam" else largest
    return FullSize(payload_bytes=work.payload_bytes(), largest_tensor_bytes=widest.size_bytes)
