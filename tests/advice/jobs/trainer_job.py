"""Hugging Face's Trainer. With `best`, its first checkpoint stays the best one."""

import signal
import threading

import torch
from training import EVERY, Job, Model, launch, sgd
from transformers import Trainer, TrainerCallback, TrainingArguments


class Checked(Model):
    steps_done = 0

    def forward(self, labels):
        return {"loss": super().forward(self.steps_done) * (1 if self.training else -1)}


class Follow(TrainerCallback):
    was_told = False

    def on_train_begin(self, args, state, control, **_):
        Job().tell_start(state.global_step)

    def on_step_begin(self, args, state, control, model, **_):
        model.steps_done = state.global_step
        if state.global_step == 6 and args.enable_jit_checkpoint and not self.was_told:
            self.was_told = True
            signal.raise_signal(signal.SIGTERM)
            for timer in threading.enumerate():  # Trainer lets a few seconds pass.
                if isinstance(timer, threading.Timer):
                    timer.join()

    on_step_end = on_step_begin


def main():
    job, model = Job(), Checked()
    optimizer = sgd(model.parameters())
    settings = TrainingArguments(
        job.folder,
        max_steps=job.steps,
        save_steps=EVERY,
        save_total_limit=2 if "best" in job else 1,
        save_only_model="no-optimizer" in job,
        save_on_each_node="two-hosts" in job,
        eval_strategy="steps" if "best" in job else "no",
        eval_steps=EVERY,
        load_best_model_at_end="best" in job,
        enable_jit_checkpoint="preempted" in job,
        max_grad_norm=0,
        use_cpu=True,
        ddp_backend=None if "one-rank" in job else "gloo",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"labels": 0}] * 1024
    steady = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    trainer = Trainer(
        model, settings, train_dataset=rows, eval_dataset=rows[:2], optimizers=(optimizer, steady)
    )
    trainer.add_callback(Follow())
    trainer.train()


if __name__ == "__main__":
    launch(main, joins=False)
