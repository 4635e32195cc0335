"""How a job's ranks divide a model. Rank r has tp = r mod TP, then pp, then dp."""

import math
from typing import NamedTuple

from msgspec import Struct

from ckptbench.errors import UsageError
from ckptbench.workloads.shape import Shape
from ckptbench.workloads.shards import Shard
from ckptbench.workloads.tensors import Tensor


class Parallelism(Struct, frozen=True, kw_only=True):
    layout: str
    world: int
    tp: int
    pp: int
    ep: int
    replicas: int
    """The copies of an `fsdp` layout. In other layouts every data-parallel rank holds a copy."""

    @classmethod
    def of(cls, shape: Shape, world: int) -> "Parallelism":
        layout = shape.layout or "fsdp"
        factors = degrees(shape)
        if world % math.prod(factors.values()):
            product = " × ".join(
                f"--{name} {degree}" for name, degree in factors.items() if degree > 1
            )
            raise UsageError(f"{world} ranks are no multiple of {product}")
        replicas, dp = factors.pop("replicas"), world // factors["tp"] // factors["pp"]
        if layout != "fsdp" and replicas not in (1, dp):
            raise UsageError(f"--layout {layout} has {dp} replicas here; --replicas is for fsdp")
        return cls(layout=layout, world=world, replicas=replicas, **factors)

    @property
    def dp(self) -> int:
        return self.world // self.tp // self.pp

    def stage_of(self, rank: int) -> int:
        return rank // self.tp % self.pp


def degrees(shape: Shape) -> dict[str, int]:
    return {name: getattr(shape, name) or 1 for name in ("tp", "pp", "ep", "replicas")}


def stage_of_block(block: int, blocks: int, stages: int) -> int:
    """Find a block's pipeline stage. Blocks spread evenly, and the first stages take the rest."""
    each, spare = divmod(blocks, stages)
    longer = spare * (each + 1)
    return block // (each + 1) if block < longer else spare + (block - longer) // each


class MeshPosition(NamedTuple):
    copy: int
    tp: int
    dp: int


class RankMesh(NamedTuple):
    """The ranks that hold one kind of tensor: copies × tensor-parallel parts × sharded parts."""

    plan: Parallelism
    stage: int
    expert_group: int | None
    tp_parts: int
    dp_parts: int

    @classmethod
    def of(
        cls, plan: Parallelism, tensor: Tensor, stage: int, expert_group: int | None
    ) -> "RankMesh":
        members = plan.dp // (1 if expert_group is None else plan.ep)
        sharded = plan.layout == "fsdp" and tensor.shape
        tp_parts = 1 if tensor.tp_dim is None else plan.tp
        return cls(plan, stage, expert_group, tp_parts, members // plan.replicas if sharded else 1)

    @property
    def copies(self) -> int:
        return self.plan.dp // self._stride // self.dp_parts * self._folded

    def position_of(self, rank: int) -> MeshPosition | None:
        plan = self.plan
        member, group = divmod(rank // plan.tp // plan.pp, self._stride)
        if plan.stage_of(rank) != self.stage or group != (self.expert_group or 0):
            return None
        fold, tp = divmod(rank % plan.tp, self.tp_parts)
        return MeshPosition(
            member // self.dp_parts * self._folded + fold, tp, member % self.dp_parts
        )

    def rank_at(self, position: MeshPosition) -> int:
        replica, fold = divmod(position.copy, self._folded)
        dp = (replica * self.dp_parts + position.dp) * self._stride + (self.expert_group or 0)
        return (dp * self.plan.pp + self.stage) * self.plan.tp + fold + position.tp

    def ranks(self) -> list[list[list[int]]]:
        parts = range(self.dp_parts)
        return [
            [
                [self.rank_at(MeshPosition(copy, tp, dp)) for dp in parts]
                for tp in range(self.tp_parts)
            ]
            for copy in range(self.copies)
        ]

    def cut(self, tensor: Tensor, position: MeshPosition) -> Shard:
        """Cut a rank's shard out as `torch.chunk` does: the last parts may be short, or empty."""
        start, size = [0] * len(tensor.shape), list(tensor.shape)
        for dim, parts, index in (
            (tensor.tp_dim or 0, self.tp_parts, position.tp),
            (0, self.dp_parts, position.dp),
        ):
            if parts > 1:
                each = -(-size[dim] // parts)
                skip = min(each * index, size[dim])
                start[dim], size[dim] = start[dim] + skip, min(each, size[dim] - skip)
        return Shard(tensor.name, tensor.dtype, tensor.shape, tuple(start), tuple(size))

    def parts_within(self, tensor: Tensor, box: Shard) -> list[tuple[int, int]]:
        """List the tensor-parallel and sharded indexes of the parts that overlap a box."""
        found = []
        for tp in range(self.tp_parts):
            band = self._replace(dp_parts=1).cut(tensor, MeshPosition(0, tp, 0))
            if shared := band.overlap(box):
                each = -(-band.size[0] // self.dp_parts) if tensor.shape else 1
                skip = shared.start[0] - band.start[0] if tensor.shape else 0
                rows = shared.size[0] if tensor.shape else 1
                found += [(tp, dp) for dp in range(skip // each, (skip + rows - 1) // each + 1)]
        return found

    @property
    def _stride(self) -> int:
        return 1 if self.expert_group is None else self.plan.ep

    @property
    def _folded(self) -> int:
        """How many tensor-parallel ranks hold copies of a tensor, because they do not split it."""
        return self.plan.tp // self.tp_parts
