"""A loop that saves with DCP: a tensor of each rank's own, a DTensor and a plain number."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._tensor import DeviceMesh, DTensor, Shard
from torch.distributed.checkpoint import FileSystemWriter
from training import DEVICE, EVERY, Job, Model, barrier, launch, sgd, train

region = "us-east-1"


def main():
    job = Job()
    folder, model, start, saving = job.folder, Model(job.rank), 0, None
    optimizer = sgd(model.parameters())
    momentum = optimizer.state[model.weight]["momentum_buffer"] = torch.zeros_like(model.weight)
    mesh = DeviceMesh(DEVICE, [0, 1])
    group = dist.new_group(backend="gloo") if "own-group" in job else None

    def state_at(step):
        key = "weight" if "one-key" in job else f"weight-{job.rank}"
        state = {key: model.weight.detach(), "step": step}
        if "no-optimizer" not in job:
            state["momentum"] = DTensor.from_local(momentum, mesh, [Shard(0)], run_check=False)
        return state

    def load(path):
        nonlocal start
        state = state_at(0)
        dcp.load(state, checkpoint_id=path)
        start = state["step"]
        if "loads-on-rank-0" in job and job.rank:
            model.weight.data.zero_()

    def resume():
        whole = job.saved("step-*/.metadata" if "careful" in job else "step-*")
        if whole:
            load(f"{folder}/step-{whole[-1]}")

    def save(step):
        nonlocal saving
        path = f"{folder}/step-{0 if 'one-folder' in job else step}"

        def store(path):
            if "unsynced" in job:
                dcp.save(state_at(step), storage_writer=FileSystemWriter(path, sync_files=False))
            else:
                dcp.save(state_at(step), checkpoint_id=path, process_group=group)

        def afterwards():
            job.sync_if_careful(path)
            barrier()
            job.delete_before(0 if "one-folder" in job else step)

        if saving:
            saving.result()
            job.delete_before(step - EVERY)
        if "deletes-first" in job:
            afterwards()
        if "background" in job:
            saving = dcp.async_save(state_at(step), checkpoint_id=path, process_group=group)
        else:
            store(path)
            afterwards()

    resume()
    train(job, model, optimizer, start, save)
    if saving:
        saving.result()


if __name__ == "__main__":
    launch(main)
