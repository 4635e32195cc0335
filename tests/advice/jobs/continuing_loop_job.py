"""A loop of the job's own, which saves with Accelerate, DeepSpeed or, under FSDP2, with DCP.

With `keeps-schedule` and `keeps-place` it does what the fixes say in words.
"""

import importlib
import os

import continuing
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from training import Job, launch


def before_step(step):
    pass


def loader_for(job):
    kind, samples = StatefulDataLoader if "keeps-place" in job else DataLoader, continuing.samples()
    return kind(samples, batch_size=4, sampler=DistributedSampler(samples))


def train(job, step, loader, take_step, save):
    def batches():
        while True:
            yield from loader

    for batch in batches():
        step += 1
        before_step(step)
        take_step(batch)
        if step % continuing.EVERY == 0:
            save(step)
        continuing.die_if_asked(step)
        if step == job.steps:
            return


def with_accelerate(job, model, optimizer):
    accelerator, schedule = Accelerator(cpu=True), continuing.warm_up(optimizer)
    loader = DataLoader(continuing.samples(), batch_size=4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if "keeps-schedule" in job:
        accelerator.register_for_checkpointing(schedule)
    if step := max(job.saved(), default=0):
        accelerator.load_state(f"{job.folder}/step-{step}")

    def take_step(batch):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    train(job, step, loader, take_step, lambda n: accelerator.save_state(f"{job.folder}/step-{n}"))


def with_deepspeed(job, model, optimizer):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    zero = {"stage": 2, "reduce_bucket_size": 5e4, "allgather_bucket_size": 5e4}
    schedule, loader = continuing.warm_up(optimizer), loader_for(job)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=schedule if "keeps-schedule" in job else None,
        config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero},
    )
    _, own = engine.load_checkpoint(job.folder)
    if own and "keeps-place" in job:
        loader.load_state_dict(own["places"][job.rank])

    def take_step(batch):
        engine.backward(engine(batch).square().mean())
        engine.step()
        if "keeps-schedule" not in job:
            schedule.step()

    def save(_):
        places = [None, None]
        dist.all_gather_object(places, loader.state_dict() if "keeps-place" in job else None)
        engine.save_checkpoint(job.folder, client_state={"places": places})

    train(job, engine.global_steps, loader, take_step, save)


def with_fsdp(job, model, _):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule, loader = continuing.warm_up(optimizer), loader_for(job)
    own = {"schedule": schedule} if "keeps-schedule" in job else {}
    own |= {f"loader-{job.rank}": loader} if "keeps-place" in job else {}

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments}

    if step := max(job.saved(), default=0):
        dcp.load(loaded := state(), checkpoint_id=f"{job.folder}/step-{step}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["weights"], optim_state_dict=loaded["moments"]
        )
        for name, holder in own.items():
            holder.load_state_dict(torch.load(f"{job.folder}/step-{step}/{name}-{job.rank}.pt"))

    def take_step(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    def save(step):
        dcp.save(state(), checkpoint_id=f"{job.folder}/step-{step}")
        for name, holder in own.items():
            torch.save(holder.state_dict(), f"{job.folder}/step-{step}/{name}-{job.rank}.pt")

    train(job, step, loader, take_step, save)


def main():
    job, model = Job(), continuing.network()
    torch.manual_seed(job.rank)
    globals()[f"with_{job.habits[0]}"](job, model, torch.optim.AdamW(model.parameters()))
    continuing.tell(model)


if __name__ == "__main__":
    launch(main, joins=False)
