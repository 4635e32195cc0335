"""FSDP2 with DCP, under torchrun, on a folder or a URL."""

import functools
import time
from pathlib import Path

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main():
    parser = common.parser()
    parser.add_argument("--background", choices=("thread", "process"))
    parser.add_argument("--threads", type=int, help="thread_count")
    parser.add_argument("--plan-cache", action="store_true")
    parser.add_argument("--reuse-stager", action="store_true")
    parser.add_argument("--resume", type=int, default=0, help="the step to load")
    parser.add_argument("--resume-newest", action="store_true", help="load the last folder")
    options = parser.parse_args()
    if options.resume_newest:
        folders = list(Path(options.folder).glob("step-*"))
        options.resume = max((int(each.name.removeprefix("step-")) for each in folders), default=0)
    dist.init_process_group("cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo")
    for_saves = dist.new_group(backend="gloo")
    model = common.layers(options)
    fully_shard(model, mesh=init_device_mesh(options.device, (dist.get_world_size(),)))
    optimizer, saving = torch.optim.AdamW(model.parameters()), None
    if options.resume:
        state = state_of(model, optimizer)
        with common.timed(options, "load"):
            dcp.load(state, checkpoint_id=f"{options.folder}/step-{options.resume}")
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["adam"]
            )
    for step in range(options.resume + 1, options.steps + 1):
        time.sleep(options.step_s)
        model(torch.ones(4, options.width, device=options.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % options.every == 0:
            with common.timed(options, "save", step):
                if saving:
                    saving.result()
                saving = save(state_of(model, optimizer), step, for_saves, options)
    if saving:
        saving.result()
    dist.destroy_process_group()


def state_of(model, optimizer):
    return dict(zip(("model", "adam"), get_state_dict(model, optimizer), strict=True))


@functools.cache
def one_stager(shares):
    return DefaultStager(StagingOptions(False, shares, False, False))


def save(state, step, group, options):
    folder = f"{options.folder}/step-{step}"
    where = {"checkpoint_id": folder}
    if options.threads:
        where = {"storage_writer": dcp.FileSystemWriter(folder, thread_count=options.threads)}
    if options.plan_cache:
        where["planner"] = dcp.DefaultSavePlanner(enable_plan_caching=True)
    if options.reuse_stager:
        where["async_stager"] = one_stager(shares=options.background == "process")
    if not options.background:
        dcp.save(state, **where)
        return None
    kind = AsyncCheckpointerType(options.background)
    return dcp.async_save(state, **where, process_group=group, async_checkpointer_type=kind)


if __name__ == "__main__":
    main()
