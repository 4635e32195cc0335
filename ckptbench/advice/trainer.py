"""Advice for a job that saves with Hugging Face's Trainer."""

from ckptbench.advice import deepspeed, snippets
from ckptbench.advice.declaration import UNSAFE_SAVE, Advice, Code, Fix, Needs, Problem
from ckptbench.probe.traits import (
    TRAINER_KEEPS_BEST,
    TRAINER_KEEPS_TOO_FEW,
    TRAINER_ON_EACH_NODE,
    TRAINER_ONLY_MODEL,
)

_COMMIT = '''
import time
from pathlib import Path
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

class Commit(TrainerCallback):
    """Sync each checkpoint, and then write its step to the file `committed`."""

    def on_train_begin(self, args, state, control, **_):
        if args.save_total_limit:  # Trainer deletes before on_save, and spares its best model.
            least = 3 if args.metric_for_best_model else 2
            args.save_total_limit = max(args.save_total_limit, least)
        folder = Path(args.output_dir)
        if state.is_world_process_zero and (folder / "committed").exists():
            for path in folder.glob("checkpoint-*"):  # A torn one would count against the limit.
                step = path.name.partition("-")[2]
                if step.isdigit() and int(step) > int((folder / "committed").read_text()):
                    path.rename(folder / f"set-aside-{step}-{time.time_ns()}")
        elif state.is_world_process_zero:
            folder.mkdir(parents=True, exist_ok=True)
            replace_text(folder / "committed", str(state.global_step))

    def on_save(self, args, state, control, **_):
        self.commit(Path(args.output_dir), state.global_step, state)

    def on_train_end(self, args, state, control, **_):  # A save on SIGTERM calls no on_save.
        wait_for_all_ranks()
        if getattr(args, "enable_jit_checkpoint", False) and get_last_checkpoint(args.output_dir):
            step = int(get_last_checkpoint(args.output_dir).rpartition("-")[2])
            self.commit(Path(args.output_dir), step, state)

    def commit(self, folder, step, state):
        sync_together(folder / f"checkpoint-{step}")
        if state.is_world_process_zero:
            replace_text(folder / "committed", str(step))

def committed_checkpoint(folder):
    if not Path(folder, "committed").exists():  # The job has not run with Commit yet.
        return get_last_checkpoint(folder) if Path(folder).exists() else None
    step = int(Path(folder, "committed").read_text())
    return f"{folder}/checkpoint-{step}" if step else None

Trainer(..., callbacks=[Commit()])  # and your other callbacks
trainer.train(..., resume_from_checkpoint=committed_checkpoint(trainer.args.output_dir))
'''
_WITH_COMMIT: Code = (*snippets.SYNC_TOGETHER, snippets.REPLACE_TEXT, _COMMIT)

ADVICE = Advice(
    fixes=(
        deepspeed.NO_WRITER,
        Fix(
            (*UNSAFE_SAVE, Problem.NO_RESUME, Problem.PICKS_OLDER),
            "add the callback `Commit`, which syncs each checkpoint, and resume from "
            "`committed_checkpoint`",
            _WITH_COMMIT,
        ),
        Fix(
            (Problem.DELETES_EARLY,),
            "set `save_total_limit=2`, since Trainer deletes before the callback runs",
            ("TrainingArguments(..., save_total_limit=2)",),
            Needs((TRAINER_KEEPS_TOO_FEW,), (TRAINER_KEEPS_BEST,)),
        ),
        Fix(
            (Problem.DELETES_EARLY,),
            "set `save_total_limit=3`, since Trainer deletes before the callback runs, and one of "
            "those that it keeps is the best model",
            ("TrainingArguments(..., save_total_limit=3)",),
            Needs((TRAINER_KEEPS_TOO_FEW, TRAINER_KEEPS_BEST)),
        ),
        Fix(
            (Problem.NO_OPTIMIZER,),
            "save the optimizer's state too",
            ("TrainingArguments(..., save_only_model=False)",),
            Needs((TRAINER_ONLY_MODEL,)),
        ),
        Fix(
            (Problem.SAME_FILE,),
            "save on one host alone, since the hosts share the folder",
            ("TrainingArguments(..., save_on_each_node=False)",),
            Needs((TRAINER_ON_EACH_NODE,)),
        ),
    )
)
