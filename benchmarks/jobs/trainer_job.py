"""Hugging Face's Trainer on a small Llama. It resumes if it can."""

import hashlib
import os
import time

import common
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

parser = common.parser()
parser.add_argument("--keep", type=int, help="save_total_limit")
parser.add_argument("--sync", action="store_true", help="sync each checkpoint in on_save")
parser.add_argument("--evaluation-s", type=float, default=0.0)
parser.add_argument("--export", action="store_true", help="end with save_model")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--digest", action="store_true", help="end with a digest in final.txt")
options = parser.parse_args()


class Timed(transformers.Trainer):
    def _save_checkpoint(self, *arguments, **named):
        with common.timed(options, "save", self.state.global_step):
            super()._save_checkpoint(*arguments, **named)

    def _load_from_checkpoint(self, *arguments, **named):
        with common.timed(options, "load"):
            super()._load_from_checkpoint(*arguments, **named)

    def _load_optimizer_and_scheduler(self, checkpoint):
        with common.timed(options, "load"):
            super()._load_optimizer_and_scheduler(checkpoint)

    def evaluation_loop(self, *arguments, **named):
        time.sleep(options.evaluation_s)
        return super().evaluation_loop(*arguments, **named)


class Pace(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        time.sleep(options.step_s)


class Sync(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        folder = f"{args.output_dir}/checkpoint-{state.global_step}"
        with common.timed(options, "save", state.global_step):
            for name in (*os.listdir(folder), ".", ".."):
                descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)


torch.manual_seed(0)
shape = transformers.LlamaConfig(
    vocab_size=1000,
    hidden_size=options.width // 2,
    intermediate_size=options.width,
    num_hidden_layers=options.layers,
    num_attention_heads=4,
    attention_dropout=options.dropout,
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4096, 4))]
settings = transformers.TrainingArguments(
    options.folder,
    max_steps=options.steps,
    save_steps=options.every,
    save_total_limit=options.keep,
    eval_strategy="steps" if options.evaluation_s else "no",
    eval_steps=options.every,
    per_device_train_batch_size=1,
    use_cpu=options.device == "cpu",
    ddp_backend="gloo" if "RANK" in os.environ and options.device == "cpu" else None,
    report_to=[],
    disable_tqdm=True,
)
trainer = Timed(
    transformers.LlamaForCausalLM(shape),
    settings,
    train_dataset=rows,
    eval_dataset=rows[:2],
    callbacks=[Pace(), Sync()] if options.sync else [Pace()],
)
newest = get_last_checkpoint(options.folder) if os.path.isdir(options.folder) else None
trainer.train(resume_from_checkpoint=newest)
if options.export:
    trainer.save_model(f"{options.folder}/final")
if options.digest and trainer.is_world_process_zero():
    weights = b"".join(each.detach().numpy().tobytes() for each in trainer.model.parameters())
    with open(f"{options.folder}/final.txt", "w") as file:
        file.write(hashlib.sha256(weights).hexdigest())
