"""Tiny jobs on every training stack. Each saves two checkpoints, or resumes from one of them.

Run as a module, it serves requests from its standard input, each in forks of itself. That saves the
seconds which the imports take. A job knows nothing of ckptbench.
"""

import argparse
import hashlib
import importlib
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = (2, 4)
JOBS = {}


def job(newest, *modules, ranks=1, env=None):
    """`newest` is a glob for the checkpoint. The function gets it only if it is to resume."""

    def declare(function):
        JOBS[function.__name__] = argparse.Namespace(
            run=function, newest=newest, modules=modules, ranks=ranks, env=env or {}
        )
        return function

    return declare


def digest(value):
    if hasattr(value, "to_local"):
        value = value.to_local()
    if isinstance(value, torch.Tensor):
        value = value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, dict):
        value = sorted((str(key), digest(each)) for key, each in value.items())
    elif isinstance(value, list | tuple):
        value = [*map(digest, value)]
    return hashlib.sha256(repr(value).encode()).hexdigest()


def network():
    return torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.Dropout(), torch.nn.Linear(96, 96))


def loop(model, optimizer, save):
    for step in range(1, STEPS[-1] + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 96)).square().mean().backward()
        optimizer.step()
        if step in STEPS:
            save(step)


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = GPT2Config(vocab_size=100, n_positions=16, n_embd=64, n_layer=1, n_head=2)
    return GPT2LMHeadModel(shape)


def with_trainer(folder, checkpoint, model, **options):
    from transformers import Trainer, TrainingArguments

    seeded = torch.Generator().manual_seed(0)
    rows = [{"input_ids": r, "labels": r} for r in torch.randint(100, (64, 8), generator=seeded)]
    settings = TrainingArguments(
        folder,
        max_steps=STEPS[-1] + 2,
        save_steps=100 if checkpoint else STEPS[0],
        save_strategy="no" if checkpoint else "steps",
        per_device_train_batch_size=2,
        use_cpu=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(model, settings, train_dataset=rows)
    if not checkpoint:
        from transformers import TrainerCallback

        class Stop(TrainerCallback):
            def on_save(self, args, state, control, **_):
                control.should_training_stop = state.global_step == STEPS[-1]

        trainer.add_callback(Stop())
    trainer.train(resume_from_checkpoint=checkpoint)
    return model.state_dict()


@job("checkpoint-4", "transformers.trainer")
def trainer(folder, checkpoint):
    return with_trainer(folder, checkpoint, gpt())


@job("checkpoint-4", "transformers.trainer", ranks=3)
def trainer_on_three_ranks(folder, checkpoint):
    return with_trainer(folder, checkpoint, gpt())


@job("checkpoint-4", "transformers.trainer", "peft")
def trainer_with_peft(folder, checkpoint):
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng():
        torch.manual_seed(0)
        base = gpt()
    adapted = get_peft_model(base, LoraConfig(r=64, task_type="CAUSAL_LM", fan_in_fan_out=True))
    return with_trainer(folder, checkpoint, adapted)


def cpu_deepspeed():
    import deepspeed

    collectives = importlib.import_module("deepspeed.comm.torch")
    collectives.build_shm_op = lambda: None  # That would need a compiler.
    deepspeed.init_distributed("gloo")
    return deepspeed


def with_deepspeed(folder, checkpoint, stage, **more):
    deepspeed, model = cpu_deepspeed(), network()
    zero = {"stage": stage, "reduce_bucket_size": 5e4, "allgather_bucket_size": 5e4}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, **more}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if checkpoint:
        # The path that `verify --latest` prints serves as a tag.
        assert engine.load_checkpoint(folder, checkpoint)[0]
    for step in range(1, STEPS[-1] + 1):
        torch.manual_seed(step)
        engine.backward(engine(torch.randn(4, 96, dtype=model[0].bias.dtype)).square().mean())
        engine.step()
        if step in STEPS and not checkpoint:
            engine.save_checkpoint(folder)
    return [getattr(each, "ds_tensor", each) for each in model.parameters()]


@job("global_step4", "deepspeed", ranks=2)
def deepspeed_zero_2(folder, checkpoint):
    return with_deepspeed(folder, checkpoint, 2)


@job("global_step4", "deepspeed", ranks=2)
def deepspeed_zero_3(folder, checkpoint):
    return with_deepspeed(folder, checkpoint, 3, bf16={"enabled": True})


@job("global_step4", "deepspeed", ranks=2)
def deepspeed_without_zero(folder, checkpoint):
    return with_deepspeed(folder, checkpoint, 0)


@job("checkpoint-4", "transformers.trainer", "deepspeed", ranks=2)
def trainer_with_deepspeed(folder, checkpoint):
    cpu_deepspeed()
    zero = {"stage": 2, "reduce_bucket_size": 5e4, "allgather_bucket_size": 5e4}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    return with_trainer(folder, checkpoint, gpt(), deepspeed=config)


@job("checkpoint-4", "transformers.trainer", ranks=2)
def trainer_with_fsdp(folder, checkpoint):
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    with with_fsdp_on_a_cpu():
        return with_trainer(folder, checkpoint, gpt(), fsdp=True, fsdp_config=config)


def with_fsdp_on_a_cpu():
    """Accelerate turns FSDP on only where there is a GPU, although FSDP2 runs here too."""
    from unittest import mock

    from accelerate import state

    real = state.AcceleratorState.__init__

    def as_if(self, *arguments, **named):
        real(self, *arguments, **named)
        if plugin := named.get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = state.DistributedType.FSDP, plugin

    return mock.patch.object(state.AcceleratorState, "__init__", as_if)


@job("checkpoints/checkpoint_1", "accelerate", ranks=2)
def accelerate(folder, checkpoint):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True)
    accelerator, model = Accelerator(cpu=True, project_config=project), network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if checkpoint:
        accelerator.load_state(checkpoint)
    else:
        loop(model, optimizer, lambda _: (schedule.step(), accelerator.save_state()))
    return [each.state_dict() for each in (model, optimizer, schedule)], torch.get_rng_state()


@job("epoch=0-step=4.ckpt", "lightning")
def lightning(folder, checkpoint):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            self.log("score", float("nan"))
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=STEPS[0], save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_steps=STEPS[-1], callbacks=[saver], accelerator="cpu", **quiet)
    trainer.fit(
        module := Module(), torch.utils.data.DataLoader(torch.randn(9, 96)), ckpt_path=checkpoint
    )
    return module.state_dict(), trainer.optimizers[0].state_dict()


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters())


@job("step-4", "torch.distributed.checkpoint", "torch.distributed.fsdp", ranks=2)
def dcp(folder, checkpoint):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = sharded()

    def state(step):
        return dict(
            zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step
        )

    if checkpoint:
        dcp.load(loaded := state(0), checkpoint_id=checkpoint)
        return loaded
    return loop(model, optimizer, lambda n: dcp.save(state(n), checkpoint_id=f"{folder}/step-{n}"))


@job("checkpoint/step-4", "torchtitan.components.checkpointer.dcp", ranks=2)
def torchtitan(folder, checkpoint):
    from torch.distributed.checkpoint import state_dict
    from torchtitan.components.checkpointer.dcp import CheckpointManager

    model, optimizer = sharded()

    class Optimizers:
        def state_dict(self):
            return state_dict.get_optimizer_state_dict(model, optimizer)

        def load_state_dict(self, state):
            state_dict.set_optimizer_state_dict(model, optimizer, state)

    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    manager = CheckpointManager(
        CheckpointManager.Config(enable=True, interval=STEPS[0], keep_latest_k=0),
        dataloader=schedule,
        model_parts=[model],
        optimizers=Optimizers(),
        lr_schedulers=schedule,
        states={},
        sd_adapter=None,
        base_folder=folder,
    )
    if checkpoint:
        assert manager.load(int(checkpoint.rpartition("-")[2]))
    else:
        loop(model, optimizer, manager.save)
    manager.close()
    return model.state_dict(), Optimizers().state_dict()


@job("iter_0000004", "megatron.core.dist_checkpointing", ranks=2)
def megatron(folder, checkpoint):
    from megatron.core import dist_checkpointing

    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    dist.init_process_group("gloo")
    model, offsets = network(), (0, dist.get_rank(), dist.get_world_size())

    def state(step):
        shard = dist_checkpointing.ShardedTensor.from_rank_offsets
        return {name: shard(name, t, offsets) for name, t in model.state_dict().items()} | {
            "at": step
        }

    def save(step):
        os.makedirs(place := f"{folder}/iter_{step:07}", exist_ok=True)
        dist_checkpointing.save(state(step), place)
        Path(folder, "latest_checkpointed_iteration.txt").write_text(str(step))

    if checkpoint:
        return dist_checkpointing.load(state(0), checkpoint)
    return loop(model, torch.optim.SGD(model.parameters()), save)


@job("step-4", "torchsnapshot")
def torchsnapshot(folder, checkpoint):
    from torchsnapshot import Snapshot

    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    loop(model, optimizer, lambda n: checkpoint or Snapshot.take(f"{folder}/step-{n}", state))
    if checkpoint:
        Snapshot(checkpoint).restore(state)
    return model.state_dict(), optimizer.state_dict()


@job("model", "transformers.trainer")
def sharded_model(folder, checkpoint):
    if checkpoint:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(checkpoint).state_dict()
    return gpt().save_pretrained(f"{folder}/model", max_shard_size="100KB")


@job("step-4.pt")
def torch_save(folder, checkpoint, **options):
    if checkpoint:
        return torch.load(checkpoint)
    optimizer = torch.optim.AdamW((model := network()).parameters())

    def save(step):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{folder}/step-{step}.pt", **options)

    return loop(model, optimizer, save)


@job("step-4.pt")
def torch_save_without_crcs(folder, checkpoint):
    torch.serialization.set_crc32_options(False)
    return torch_save(folder, checkpoint)


@job("step-4.pt")
def torch_save_in_its_old_format(folder, checkpoint):
    return torch_save(folder, checkpoint, _use_new_zipfile_serialization=False)


@job("step-4.safetensors", "safetensors.torch")
def safetensors(folder, checkpoint):
    from safetensors.torch import load_file, save_file

    if checkpoint:
        return load_file(checkpoint)
    optimizer = torch.optim.AdamW((model := network()).parameters())
    return loop(
        model, optimizer, lambda n: save_file(model.state_dict(), f"{folder}/step-{n}.safetensors")
    )


def _in_a_ray_worker(config):
    from ray import train

    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            return Path(config["answer"]).write_text(digest(torch.load(f"{folder}/state.pt")))
    optimizer = torch.optim.AdamW((model := network()).parameters())

    def save(step):
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"model": model.state_dict(), "step": step}, f"{folder}/state.pt")
            train.report({"step": step}, checkpoint=train.Checkpoint.from_directory(folder))

    return loop(model, optimizer, save)


QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ADDRESS": "local",
}


@job("run/checkpoint_2*", env=QUIET_RAY)
def ray_train(folder, checkpoint):
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_TMPDIR=home)
        import ray
        from ray.train.torch import TorchTrainer

        answer = Path(home, "answer")
        answer.touch()
        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
        try:
            TorchTrainer(
                _in_a_ray_worker,
                train_loop_config={"answer": str(answer)},
                run_config=ray.train.RunConfig(storage_path=folder, name="run"),
            ).fit()
        finally:
            ray.shutdown()
        return answer.read_text()


def _as_a_rank(declared, folder, checkpoint, rank, port, answers):
    os.environ.update(declared.env)
    if declared.ranks > 1:
        size = str(declared.ranks)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size)
        os.environ.update(LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    seed = 1 if checkpoint else 0  # So a resume must take its values from the checkpoint.
    random.seed(seed)
    torch.manual_seed(seed)
    try:
        Path(answers, str(rank)).write_text(digest(declared.run(folder, checkpoint)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    for helper in multiprocessing.active_children():  # Megatron's would outlive this process.
        helper.terminate()
    os._exit(0)


def answer(name, folder, checkpoint):
    """Gives a digest of each rank's state, or `None` if the job failed."""
    declared, running = JOBS[name], set()
    for module in declared.modules:
        importlib.import_module(module)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as answers:
        for rank in range(declared.ranks):
            running.add(os.fork() or _as_a_rank(declared, folder, checkpoint, rank, port, answers))
        while running:
            pid, status = os.wait()
            running.discard(pid)
            for other in running if status else ():
                os.kill(other, signal.SIGKILL)
                os.waitpid(other, 0)
            if status:
                return None
        return [path.read_text() for path in sorted(Path(answers).iterdir())]


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1")
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), file=replies, flush=True)
