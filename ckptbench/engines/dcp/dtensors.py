"""A rank's shards as DTensors, placed as FSDP and tensor parallelism place them."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ckptbench.engines.base import Role
from ckptbench.planning.workloads.model import ModelWork
from ckptbench.planning.workloads.parallel import Grid


def distributed(tensors: dict[str, torch.Tensor], role: Role) -> dict[str, torch.Tensor]:
    """A tensor that is whole stays plain, as under DDP. DCP writes one of its replicas."""
    if not isinstance(role.work, ModelWork) or role.work.is_subset:
        return tensors
    meshes: dict[Grid, DeviceMesh] = {}
    tensors = dict(tensors)
    for grid, whole in role.work.grids(role.rank):
        if grid.tp_parts * grid.dp_parts > 1:
            local = tensors[whole.name]
            if grid not in meshes:
                meshes[grid] = _mesh(grid, role, local.device.type)
            tp = Shard(whole.tp_dim or 0) if grid.tp_parts > 1 else Replicate()
            tensors[whole.name] = DTensor.from_local(
                local,
                meshes[grid],
                [Replicate(), tp, Shard(0) if grid.dp_parts > 1 else Replicate()],
                run_check=False,
                shape=torch.Size(whole.shape),
                stride=torch.empty(whole.shape, device="meta").stride(),
            )
    return tensors


def _mesh(grid: Grid, role: Role, device_type: str) -> DeviceMesh:
    """It needs no process groups, as nothing is computed on it."""
    players = torch.tensor(role.players)[torch.tensor(grid.ranks())]
    return DeviceMesh(
        device_type, players, mesh_dim_names=("copy", "tp", "dp"), _init_backend=False
    )
