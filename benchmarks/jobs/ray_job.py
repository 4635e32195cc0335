"""Ray Train, whose workers save into a temporary folder that `train.report` uploads."""

import tempfile
import time

import common
import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer


def save(state, options):
    mode = (
        {"checkpoint_upload_mode": train.CheckpointUploadMode.ASYNC} if options.background else {}
    )
    if train.get_context().get_world_rank() and not options.every_rank:
        train.report({}, checkpoint=None, **mode)
        return
    with tempfile.TemporaryDirectory() as folder:
        folder = tempfile.mkdtemp() if options.background else folder  # Ray deletes that one.
        torch.save(state, f"{folder}/state.pt")
        train.report({}, checkpoint=train.Checkpoint.from_directory(folder), **mode)


def loop(config):
    options = config["options"]
    model, first = common.layers(options), 0
    optimizer = torch.optim.AdamW(model.parameters())
    if checkpoint := train.get_checkpoint():
        with common.timed(options, "load"), checkpoint.as_directory() as folder:
            state = torch.load(f"{folder}/state.pt")
            model.load_state_dict(state["model"])
            if not options.no_optimizer:
                optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    for step in range(first + 1, options.steps + 1):
        time.sleep(options.step_s)
        torch.manual_seed(step)
        model(torch.randn(4, options.width)).square().mean().backward()
        optimizer.step()
        common.note_age(options, step)
        optimizer.zero_grad()
        if step % options.every == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            with common.timed(options, "save", step):
                save(state, options)


def main():
    parser = common.parser()
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--address", help="that of a cluster which is already running")
    parser.add_argument("--name", default="run")
    for flag in ("--background", "--every-rank", "--no-optimizer"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    ray.cloudpickle.register_pickle_by_value(common)
    if options.address:
        ray.init(options.address)
    else:
        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
    TorchTrainer(
        loop,
        train_loop_config={"options": options},
        scaling_config=train.ScalingConfig(num_workers=options.workers),
        run_config=train.RunConfig(storage_path=options.folder, name=options.name),
    ).fit()
    ray.shutdown()


if __name__ == "__main__":
    main()
