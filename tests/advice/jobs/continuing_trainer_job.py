"""Trainer on a small GPT-2, or with `trl` TRL's SFTTrainer with LoRA."""

import continuing
import torch
from training import Job, launch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Die(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        continuing.die_if_asked(state.global_step)


def with_trl(job, model, rows, options):
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(number): number for number in range(500)}, "0"))
    return SFTTrainer(
        model,
        SFTConfig(job.folder, bf16=False, **options),
        train_dataset=Dataset.from_dict({"input_ids": rows.tolist()}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1"),
        peft_config=LoraConfig(r=32, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
    )


def main():
    job = Job()
    torch.manual_seed(0)
    rows = torch.randint(2, 500, (80, 8))
    model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_embd=64, n_layer=1, n_head=2))
    options = {
        "max_steps": job.steps,
        "save_steps": continuing.EVERY,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
        "ddp_backend": None if "one-rank" in job else "gloo",
        "report_to": [],
        "disable_tqdm": True,
    }
    if "trl" in job:
        trainer = with_trl(job, model, rows, options)
    else:
        settings = TrainingArguments(job.folder, ignore_data_skip="no-skip" in job, **options)
        trainer = Trainer(
            model, settings, train_dataset=[{"input_ids": r, "labels": r} for r in rows]
        )
    trainer.add_callback(Die())
    trainer.train(resume_from_checkpoint=get_last_checkpoint(job.folder))
    continuing.tell(trainer.model)


if __name__ == "__main__":
    launch(main, joins=False)
