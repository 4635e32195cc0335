"""Megatron-Core 0.16's checkpoints on a CPU, under torchrun."""

import os
import time
from functools import partial

import common
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import filesystem_async, state_dict_saver
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest


def as_torch_dcp(state, folder):
    writer = filesystem_async.FileSystemWriterAsync(folder, thread_count=1)
    planned, *_ = state_dict_saver.save_state_dict_async_plan(state, writer, None, 0)
    write, preload, arguments = writer.get_save_function_and_args()
    finalize = partial(state_dict_saver.save_state_dict_async_finalize, *planned)
    return AsyncRequest(write, arguments, [finalize], preload_fn=preload)


def main():
    parser = common.parser()
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--torch-dcp", action="store_true", help="as that format with --async-save")
    parser.add_argument("--resume", type=int, default=0, help="the step to load")
    options = parser.parse_args()
    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    dist.init_process_group("gloo")
    model, queue = common.layers(options), AsyncCallsQueue()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state = {
        name: dist_checkpointing.ShardedTensor.from_rank_offsets(
            name, tensor, (0, dist.get_rank(), dist.get_world_size())
        )
        for name, tensor in model.state_dict().items()
    }
    if options.resume:
        with common.timed(options, "load"):
            dist_checkpointing.load(dict(state), f"{options.folder}/step-{options.resume}")
    for step in range(options.resume + 1, options.steps + 1):
        time.sleep(options.step_s)
        model(torch.ones(4, options.width)).square().mean().backward()
        dist.barrier()
        optimizer.step()
        if step % options.every == 0:
            os.makedirs(folder := f"{options.folder}/step-{step}", exist_ok=True)
            with common.timed(options, "save", step):
                queue.maybe_finalize_async_calls(blocking=True)
                if options.torch_dcp:
                    request = as_torch_dcp(model.state_dict(), folder)
                else:
                    request = dist_checkpointing.save(
                        dict(state), folder, async_sharded_save=options.background
                    )
                if request:
                    queue.schedule_async_request(request)
    queue.maybe_finalize_async_calls(blocking=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
