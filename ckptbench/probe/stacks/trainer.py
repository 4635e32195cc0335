"""Hugging Face's Trainer."""

from __future__ import annotations

import re
from typing import Any, Iterator

from .. import readers
from ..call import DELETING, Call, Frame, Role
from ..places import argument
from ..traits import SHARDED, field, note
from . import deepspeed, plain, snippets
from .advice import (
    UNSAFE_SAVE,
    Advice,
    Code,
    Fix,
    Needs,
    Problem,
)
from .declaration import Stack
from .layouts import WEIGHTS, Folder, Layout

TRAINER_KEEPS_BEST, TRAINER_KEEPS_TOO_FEW = "trainer.keeps_best", "trainer.keeps_too_few"
TRAINER_ONLY_MODEL, TRAINER_ON_EACH_NODE = "trainer.only_model", "trainer.on_each_node"
TRAINER_KEEPS_NO_PLACE = "trainer.ignores_data_skip"


def _note_traits(frame: Frame) -> None:
    args = field(frame.given.args[0], "args")
    keeps_best, limit = field(args, "metric_for_best_model"), field(args, "save_total_limit")
    traits = {
        TRAINER_KEEPS_BEST: keeps_best,
        TRAINER_KEEPS_TOO_FEW: limit and 0 < limit < (3 if keeps_best else 2),
        TRAINER_ONLY_MODEL: field(args, "save_only_model"),
        TRAINER_ON_EACH_NODE: field(args, "save_on_each_node"),
        TRAINER_KEEPS_NO_PLACE: field(args, "ignore_data_skip"),
    }
    note(frame, traits)


def trainer_saved(frame: Frame, _result: Any) -> None:
    frame.notes.job_step = int(frame.given.args[0].state.global_step)
    _note_traits(frame)


def _trainer_calls(module: str = "transformers.trainer") -> Iterator[Call]:
    yield Call(
        module,
        "Trainer._save_checkpoint",
        Role.SAVE,
        after=trainer_saved,
        is_essential=True,
    )
    yield Call(module, "Trainer.save_model", Role.EXPORT, place=argument(1, "output_dir"))
    yield Call("transformers.trainer_callback", "CallbackHandler.on_save", Role.BESIDE)
    yield Call("transformers.trainer_utils", "rotate_checkpoints", Role.PART, DELETING)
    yield Call(module, "Trainer._rotate_checkpoints", Role.PART, DELETING)
    resumed = argument(1, "resume_from_checkpoint")
    yield Call(
        module, "Trainer._load_from_checkpoint", Role.LOAD, place=resumed, after=readers.loaded
    )
    for name in ("_load_optimizer_and_scheduler", "_load_rng_state"):
        yield Call(module, f"Trainer.{name}", Role.LOAD, place=argument(1, "checkpoint"))
    yield Call(module, "Trainer._evaluate", Role.EVALUATE)
    yield Call(module, "Trainer.evaluate", Role.EVALUATE)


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
_LOSES_ITS_LAST = tuple(each for each in UNSAFE_SAVE if each is not Problem.PICKS_TORN)

ADVICE = Advice(
    fixes=(
        deepspeed.NO_WRITER,
        plain.RESUME_FROM_LATEST,
        Fix(
            (*_LOSES_ITS_LAST, Problem.NO_RESUME, Problem.SORTS_AS_TEXT),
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
            (Problem.LOSES_DATA_PLACE, Problem.LOSES_RANDOM_STATE),
            "let Trainer skip the batches that it has trained on",
            ("TrainingArguments(..., ignore_data_skip=False)",),
            Needs((TRAINER_KEEPS_NO_PLACE,)),
        ),
        Fix(
            (Problem.SAME_FILE,),
            "save on one host alone, since the hosts share the folder",
            ("TrainingArguments(..., save_on_each_node=False)",),
            Needs((TRAINER_ON_EACH_NODE,)),
        ),
    )
)


_STATE, _ARGUMENTS, _RANDOM = "trainer_state.json", "training_args.bin", r"rng_state(_\d+)?\.pth"


def _wrote(folder: Folder) -> bool:
    """A final export has the arguments and the state too, but no random state."""
    signs = (folder.has(_RANDOM), _STATE in folder.files or _ARGUMENTS in folder.files)
    return any(signs) if re.fullmatch(r"checkpoint-\d+", folder.name) else all(signs)


def _needs(folder: Folder) -> Iterator[str]:
    yield _STATE
    engine_files = folder.matching(r"global_step\d+/.*model_states\.pt")
    if not (engine_files or folder.has(WEIGHTS)):
        yield "model.safetensors"
    if not folder.has(rf"{_RANDOM}|optimizer.*|scheduler\.pt"):  # As with `save_only_model`.
        return
    if engine_files:
        saved = folder.value(engine_files[0])
        if isinstance(saved, dict) and saved.get("lr_scheduler") is None:
            yield "scheduler.pt"
    elif "latest" not in folder.files:
        yield "scheduler.pt"
        yield from _fsdp_needs(folder)
        if not folder.has(r"(rank.*-)?optimizer.*"):
            yield "optimizer.bin" if folder.has("pytorch_model_fsdp.*") else "optimizer.pt"
    ranks = folder.count(_ARGUMENTS, "distributed_state", "num_processes")
    ranks = ranks or len(folder.matching(r"optimizer_0/__\d+_0\.distcp"))
    if ranks <= 1 and not folder.has(r"rng_state_\d+\.pth"):
        yield "rng_state.pth"
    elif not folder.value(_ARGUMENTS, "save_on_each_node"):
        yield from folder.numbered("rng_state_{}.pth", max(ranks, 2))


def _fsdp_needs(folder: Folder) -> Iterator[str]:
    """Under FSDP, Trainer resumes from weights that lie beside those for `from_pretrained`."""
    if "optimizer.bin" in folder.files:
        yield "pytorch_model_fsdp.bin"
    if folder.has("optimizer_0/.*"):
        yield "pytorch_model_fsdp_0/.metadata"


TRAINER = Stack(
    "trainer",
    "Trainer",
    ("transformers",),
    tuple(_trainer_calls()),
    ADVICE,
    file_patterns=(r"^trainer_state\.json$", r"^optimizer\.pt$"),
    layout=Layout(_wrote, _needs, counted=_RANDOM),
    weights_ending=".safetensors",
    replay_settings=lambda job: {"gather": True} if SHARDED in job.traits else {},
)
