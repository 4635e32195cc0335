"""A rank's shards as DTensors, placed as FSDP and tensor parallelism place them."""

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ckptbench.rank.engines.base import Role
from ckptbench.rank.engines.statedicts import StateDict
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.tensors import tensors_of
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.parallel import RankMesh


def distributed_state(arena: Arena, role: Role, *, with_groups: bool = False) -> StateDict:
    """View all of a rank's tensors. One that is whole stays plain, as under DDP.

    Only `with_groups` can code compute on the DTensors, and then all ranks must call this at once.
    """
    local = tensors_of(role.layout.files, arena)
    tensors = {
        role.as_stored(shard).name: local[shard.name] for shard, _ in role.layout.placed_shards()
    }
    if not isinstance(role.work, ModelWork) or role.work.is_subset:
        return tensors
    _keep_device_guard_alive()
    meshes = {
        mesh: _device_mesh(mesh, role, arena.device.type, with_groups)
        for mesh in role.work.all_meshes()
        if mesh.tp_parts * mesh.dp_parts > 1 and (with_groups or mesh.position_of(role.rank))
    }
    for mesh, whole in role.work.meshes(role.rank):
        if mesh in meshes:
            tp = Shard(whole.tp_dim or 0) if mesh.tp_parts > 1 else Replicate()
            tensors[whole.name] = DTensor.from_local(
                tensors[whole.name],
                meshes[mesh],
                [Replicate(), tp, Shard(0) if mesh.dp_parts > 1 else Replicate()],
                run_check=False,
                shape=torch.Size(whole.shape),
                stride=torch.empty(whole.shape, device="meta").stride(),
            )
    # A state dict has the model's order, whichever ranks share each tensor.
    in_order = (each.name for each in role.work.tensors if each.name in tensors)
    return {name: tensors[name] for name in (*in_order, *tensors)}


def _device_mesh(mesh: RankMesh, role: Role, device_type: str, with_groups: bool) -> DeviceMesh:
    players = torch.tensor(role.players)[torch.tensor(mesh.ranks())]
    names = ("copy", "tp", "dp")
    return DeviceMesh(device_type, players, mesh_dim_names=names, _init_backend=with_groups)


def _keep_device_guard_alive() -> None:
    """Be the first thread to enter the mode in which DTensors work out their shapes.

    A CUDA build of torch 2.11 that sees no GPU then installs a stand-in for the device, which
    belongs to the entering thread. If that is a stager's thread, which ends, the next one crashes.
    """
    with FakeTensorMode():
        pass
