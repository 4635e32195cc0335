"""A loop that saves with Megatron-Core, for which two calls of CUDA are stood in."""

import os

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from training import EVERY, SHAPE, Job, Model, barrier, launch, sgd, train


def main():
    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    job = Job()
    folder, model, start, queue = job.folder, Model(job.rank), 0, AsyncCallsQueue()
    optimizer = sgd(model.parameters())
    momentum = optimizer.state[model.weight]["momentum_buffer"] = torch.zeros(SHAPE)
    tensors = {"weight": model.weight.detach(), "momentum": momentum}

    def state_at(step):
        shard = dist_checkpointing.ShardedTensor.from_rank_offsets
        return {"step": step} | {n: shard(n, t, (0, job.rank, 2)) for n, t in tensors.items()}

    def load(path):
        nonlocal start
        state = dist_checkpointing.load(state_at(0), path)
        start = state["step"]
        for name, tensor in tensors.items():
            tensor.copy_(state[name])

    def resume():
        if whole := job.saved("step-*/metadata.json" if "careful" in job else "step-*"):
            load(f"{folder}/step-{whole[-1]}")

    def save(step):
        path = f"{folder}/step-{step}"

        def store(state, path):
            os.makedirs(path, exist_ok=True)
            dist_checkpointing.save(state, str(path))
            afterwards()

        def afterwards():
            job.sync_if_careful(path)
            barrier()
            if "careful" in job:
                job.delete_before(step)

        if "background" not in job:
            store(state_at(step), path)
            return
        queue.maybe_finalize_async_calls(blocking=True)
        job.delete_before(step if "deletes-first" in job else step - EVERY)
        os.makedirs(path, exist_ok=True)
        request = dist_checkpointing.save(state_at(step), path, async_sharded_save=True)
        queue.schedule_async_request(request)

    def after_step(step):
        queue.maybe_finalize_async_calls(blocking=step % EVERY == 2)

    resume()
    train(job, model, optimizer, start, save, after_step)
    queue.maybe_finalize_async_calls(blocking=True)


if __name__ == "__main__":
    launch(main)
