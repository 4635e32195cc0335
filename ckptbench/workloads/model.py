"""A model and its optimizer, divided among the ranks. A replicated tensor has one writer."""

import functools
import heapq
import math
from collections.abc import Iterable, Iterator

from msgspec import structs

from ckptbench.errors import UsageError
from ckptbench.workloads.parallel import MeshPosition, Parallelism, RankMesh, stage_of_block
from ckptbench.workloads.shape import Shape
from ckptbench.workloads.shards import FilePlan, Shard, Work
from ckptbench.workloads.tensors import FIRST, LAST, Tensor

TensorsByFile = dict[tuple[int, str], list[Tensor]]
"""The tensors of one mesh, by the copy that writes them and the kind of file."""


class ModelWork(Work, frozen=True, kw_only=True, tag="model"):
    tensors: tuple[Tensor, ...]
    optimizer: str
    plan: Parallelism

    def __post_init__(self) -> None:
        if self.plan.pp > max(self.blocks, 1):
            raise UsageError(f"--pp {self.plan.pp} is more than its {self.blocks} layers")
        if self.plan.ep > max(self.experts, 1):
            raise UsageError(
                f"--ep {self.plan.ep} is more than its {self.experts} separate experts"
            )

    @property
    def blocks(self) -> int:
        return max(tensor.block for tensor in self.tensors) + 1

    @property
    def experts(self) -> int:
        return max(-1 if each.expert is None else each.expert for each in self.tensors) + 1

    @property
    def world_size(self) -> int:
        return self.plan.world

    @property
    def has_trainer_state(self) -> bool:
        return True

    def parameters(self) -> int | None:
        return sum(math.prod(tensor.shape) for tensor in self.tensors if tensor.trained) or None

    def files_of(self, rank: int) -> list[FilePlan]:
        plans = []
        for mesh, files in _divide(self).items():
            if position := mesh.position_of(rank):
                for (copy, kind), tensors in files.items():
                    writer = mesh.rank_at(position._replace(copy=copy))
                    if writer < self.ranks:
                        shards = tuple(mesh.cut(tensor, position) for tensor in tensors)
                        name = f"rank-{writer:05}/{kind}{_suffix(mesh)}"
                        plans.append(FilePlan(name, writer, shards))
        return plans

    def payload_bytes(self) -> int:
        if self.is_subset:
            return _subset_totals(self)[0]
        files = (tensors for files in _divide(self).values() for tensors in files.values())
        return sum(tensor.size_bytes for tensors in files for tensor in tensors)

    def loaded_bytes(self) -> int:
        if self.is_subset:
            files = (file for rank in range(self.ranks) for file in self.files_of(rank))
            return sum(file.payload_bytes for file in files)
        return sum(
            mesh.copies * tensor.size_bytes
            for mesh, files in _divide(self).items()
            for tensors in files.values()
            for tensor in tensors
        )

    def file_count(self) -> int:
        if self.is_subset:
            return _subset_totals(self)[1]
        return sum(
            len(files) * mesh.tp_parts * mesh.dp_parts for mesh, files in _divide(self).items()
        )

    def heaviest_ranks(self) -> list[int]:
        return [rank for rank in {0, (self.plan.pp - 1) * self.plan.tp} if rank < self.ranks]

    def meshes(self, rank: int) -> Iterator[tuple[RankMesh, Tensor]]:
        """Yield the tensors that a rank has a part of, each with the ranks that share it."""
        for mesh, files in _divide(self).items():
            if mesh.position_of(rank):
                yield from ((mesh, tensor) for tensors in files.values() for tensor in tensors)

    def all_meshes(self) -> list[RankMesh]:
        """List the meshes of the whole job, in an order that every rank agrees on."""
        return list(_divide(self))

    def files_with(self, shards: Iterable[Shard]) -> list[FilePlan]:
        """List the files that hold a part of any of these shards."""
        wanted, writers = {shard.name: shard for shard in shards}, set()
        for mesh, files in _divide(self).items():
            for (copy, _), tensors in files.items():
                for tensor in (tensor for tensor in tensors if tensor.name in wanted):
                    parts = mesh.parts_within(tensor, wanted[tensor.name])
                    writers |= {mesh.rank_at(MeshPosition(copy, *part)) for part in parts}
        return [
            file
            for writer in sorted(writers)
            for file in self.written_by(writer)
            if any(each.name in wanted and each.overlap(wanted[each.name]) for each in file.shards)
        ]

    def divided_as(self, shape: Shape) -> "ModelWork":
        plan = Parallelism.of(shape, shape.ranks)
        return ModelWork(
            ranks=shape.ranks, tensors=self.tensors, optimizer=self.optimizer, plan=plan
        )


@functools.lru_cache(maxsize=8)
def _divide(work: ModelWork) -> dict[RankMesh, TensorsByFile]:
    plan, blocks, experts = work.plan, work.blocks, work.experts
    ends = {FIRST: 0, LAST: plan.pp - 1}
    members: dict[RankMesh, list[tuple[str, Tensor]]] = {}
    for tensor in work.tensors:
        block = tensor.block
        stage = ends[block] if block in ends else stage_of_block(block, blocks, plan.pp)
        group = None
        if plan.ep > 1 and tensor.expert is not None:
            group = tensor.expert * plan.ep // experts
        entries = members.setdefault(RankMesh.of(plan, tensor, stage, group), [])
        entries.append(("model", tensor))
        if work.optimizer == "adam":
            entries += [("optimizer", state) for state in _adam_states(tensor)]
    writers = {mesh: 1 if plan.layout == "rank0" else mesh.copies for mesh in members}
    return {mesh: _balanced(entries, writers[mesh]) for mesh, entries in members.items()}


def _adam_states(tensor: Tensor) -> Iterator[Tensor]:
    """Yield Adam's tensors for a weight. One that is fp32 already needs no master copy."""
    if not tensor.trained:
        return
    master = () if tensor.dtype in ("float32", "float64") else ("master",)
    for state in (*master, "exp_avg", "exp_avg_sq"):
        yield structs.replace(tensor, name=f"optimizer.{state}.{tensor.name}", dtype="float32")


def _balanced(entries: list[tuple[str, Tensor]], writers: int) -> TensorsByFile:
    """Deal tensors out, largest first, each to the writer that has the least so far."""
    loads = [(0, copy) for copy in range(writers)]
    writer_of = {}
    for _, tensor in sorted(entries, key=lambda entry: -entry[1].size_bytes):
        load, writer_of[tensor.name] = loads[0]
        heapq.heapreplace(loads, (load + tensor.size_bytes, writer_of[tensor.name]))
    files: TensorsByFile = {}
    for kind, tensor in entries:
        files.setdefault((writer_of[tensor.name], kind), []).append(tensor)
    return files


def _suffix(mesh: RankMesh) -> str:
    """Make the suffix that tells apart the files that one rank writes for several meshes."""
    plan = mesh.plan
    marks = {
        "-experts": mesh.expert_group is not None,
        "-shared": mesh.tp_parts < plan.tp,
        "-whole": plan.layout == "fsdp" and mesh.dp_parts == 1 and plan.dp > plan.replicas,
    }
    if marks["-experts"]:
        marks["-whole"] &= plan.dp // plan.ep > plan.replicas
    return "".join(mark for mark, applies in marks.items() if applies)


@functools.lru_cache(maxsize=8)
def _subset_totals(work: ModelWork) -> tuple[int, int]:
    sizes = [file.payload_bytes for rank in range(work.ranks) for file in work.written_by(rank)]
    return sum(sizes), len(sizes)
