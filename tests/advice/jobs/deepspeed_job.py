"""A loop under DeepSpeed's ZeRO on a CPU."""

import importlib
import os

from training import EVERY, Job, Model, launch, sgd

os.environ.update(DS_ACCELERATOR="cpu", CROSS_SIZE="1", CROSS_RANK="0")

import deepspeed


def main():
    job, model = Job(), Model()
    collectives = importlib.import_module("deepspeed.comm.torch")
    collectives.build_shm_op = lambda: None  # That would need a compiler.
    deepspeed.init_distributed("gloo")
    checkpoint = {"use_node_local_storage": "on-each-node" in job}
    if "writer" in job:
        checkpoint["writer"] = {"type": "python", "data_parallel": "machine", "decoupled": True}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6},
        "zero_allow_untested_optimizer": True,
        "checkpoint": checkpoint,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model.parameters()), config=config)
    if "no-resume" not in job:
        path, client = engine.load_checkpoint(job.folder, load_optimizer_states=False)
        assert not path or client["own_step"] == engine.global_steps
    job.tell_start(engine.global_steps)
    while engine.global_steps < job.steps:
        engine.backward(engine(engine.global_steps))
        engine.step()
        if engine.global_steps % EVERY == 0:
            engine.save_checkpoint(job.folder, client_state={"own_step": engine.global_steps})
    if "writer" in job:
        engine.destroy()


if __name__ == "__main__":
    launch(main, joins=False)
