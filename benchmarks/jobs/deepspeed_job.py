"""DeepSpeed's ZeRO on a CPU, under torchrun. It resumes if it can."""

import argparse
import importlib
import os
import time

import common
import torch

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed


def config_for(options: argparse.Namespace) -> dict[str, object]:
    zero = {"stage": options.stage, "reduce_bucket_size": 5e6, "allgather_bucket_size": 5e6}
    config: dict[str, object] = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
    if options.writer:
        os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")  # As DeepSpeed's own launcher does.
        is_decoupled = options.writer == "process"
        writer = {"type": "python", "data_parallel": "machine", "decoupled": is_decoupled}
        config["checkpoint"] = {"writer": writer}
    return config


def main() -> None:
    parser = common.parser()
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--writer", choices=("inline", "process"), help="one of DeepSpeed's own")
    options = parser.parse_args()
    collectives = importlib.import_module("deepspeed.comm.torch")
    collectives.build_shm_op = lambda: None  # That would need a compiler.
    deepspeed.init_distributed("gloo")
    model = common.layers(options)
    groups = [{"params": [p for p in model.parameters() if p.dim() == dims]} for dims in (1, 2)]
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config_for(options)
    )
    with common.timed(options, "load"):
        engine.load_checkpoint(options.folder)
    while engine.global_steps < options.steps:
        time.sleep(options.step_s)
        engine.backward(engine(torch.ones(4, options.width)).square().mean())
        engine.step()
        if engine.global_steps % options.every == 0:
            with common.timed(options, "save", engine.global_steps):
                engine.save_checkpoint(options.folder)
    if options.writer:
        engine.destroy()


if __name__ == "__main__":  # The writer process imports this file.
    main()
