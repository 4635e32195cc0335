"""torchtitan 0.3's checkpoint manager in an FSDP2 loop, under torchrun."""

import time

import common
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer.dcp import CheckpointManager


class Optimizers:
    def __init__(self, model, optimizer):
        self.both = model, optimizer

    def state_dict(self):
        return state_dict.get_optimizer_state_dict(*self.both)

    def load_state_dict(self, state):
        state_dict.set_optimizer_state_dict(*self.both, state)


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def main():
    parser = common.parser()
    parser.add_argument("--frozen", action="store_true", help="train only the last layer")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    model, progress = common.layers(options), Progress()
    model[:-1].requires_grad_(not options.frozen)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    manager = CheckpointManager(
        CheckpointManager.Config(enable=True, interval=options.every, async_mode="disabled"),
        dataloader=Progress(),
        model_parts=[model],
        optimizers=Optimizers(model, optimizer),
        lr_schedulers=Progress(),
        states={"train_state": progress},
        sd_adapter=None,
        base_folder=options.folder,
    )
    manager.load()
    while progress.step < options.steps:
        progress.step += 1
        time.sleep(options.step_s)
        torch.manual_seed(progress.step)
        model(torch.randn(4, options.width)).square().mean().backward()
        optimizer.step()
        common.note_age(options, progress.step)
        optimizer.zero_grad()
        if progress.step % options.every == 0:
            with common.timed(options, "save", progress.step):
                manager.save(progress.step)
    manager.maybe_wait_for_saving()
    manager.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
