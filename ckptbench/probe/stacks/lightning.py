"""Lightning, with its Trainer and with Fabric."""

from __future__ import annotations

from typing import Any, Iterator

from .. import readers
from ..call import COPYING, DELETING, WRITING, Call, Frame, Role
from ..places import argument
from ..traits import SHARDED, field, kind_of, note, note_s3fs
from . import deepspeed, plain, s3fs, snippets
from .advice import (
    IN_BUCKET,
    RANDOM_STATE,
    UNSAFE_SAVE,
    Advice,
    Code,
    Fix,
    Needs,
    Offer,
    Problem,
    Settings,
    Setup,
)
from .declaration import Observed, Stack

LIGHTNING_TRAINER, LIGHTNING_WEIGHTS_ONLY = "lightning.trainer", "lightning.weights_only"
LIGHTNING_LAST, LIGHTNING_LINK = "lightning.save_last", "lightning.save_last_link"
LIGHTNING_ASYNC_IO, LIGHTNING_OWN_IO = "lightning.async_io", "lightning.own_io"
LIGHTNING_OLD_NAME = "lightning.old_name"
"""It imports `pytorch_lightning`, whose Trainer takes no class from `lightning`."""
LIGHTNING_OWN_SAVE = "lightning.own_save"
"""Its strategy has a `save_checkpoint` of its own, which may pass any CheckpointIO by."""


def _note_traits(frame: Frame) -> None:
    trainer = frame.given.args[0]
    strategy = field(field(trainer, "_accelerator_connector"), "strategy")
    savers = [kind.__name__ for kind in type(strategy).__mro__ if "save_checkpoint" in vars(kind)]
    plugin = field(strategy, "_checkpoint_io")
    is_async = kind_of(plugin) == "AsyncCheckpointIO"
    if is_async:
        plugin = field(plugin, "_checkpoint_io")
    lasts = [field(callback, "save_last") for callback in field(trainer, "callbacks")]
    traits = {
        LIGHTNING_TRAINER: True,
        LIGHTNING_OLD_NAME: frame.call.module.startswith("pytorch_lightning"),
        LIGHTNING_OWN_SAVE: savers != ["Strategy"],
        LIGHTNING_ASYNC_IO: is_async,
        LIGHTNING_OWN_IO: plugin is not None and kind_of(plugin) != "TorchCheckpointIO",
        LIGHTNING_LAST: True in lasts,
        LIGHTNING_LINK: "link" in lasts,
        LIGHTNING_WEIGHTS_ONLY: frame.given.get(2, "weights_only"),
    }
    note(frame, traits)
    note_s3fs(frame)


def lightning_saved(frame: Frame, _result: Any) -> None:
    frame.notes.job_step = int(frame.given.args[0].global_step)
    _note_traits(frame)


def left_to_background(frame: Frame, _result: Any) -> None:
    frame.notes.is_pending = True


def _lightning_calls(pytorch: str, fabric: str) -> Iterator[Call]:
    """Lightning is published under two names."""
    yield Call(
        f"{pytorch}.trainer.trainer",
        "Trainer.save_checkpoint",
        Role.SAVE,
        place=argument(1, "filepath"),
        after=lightning_saved,
        is_essential=True,
    )
    module, connector = f"{pytorch}.trainer.connectors.checkpoint_connector", "_CheckpointConnector"
    dump = f"{connector}.dump_checkpoint"
    yield Call(module, dump, Role.PART, COPYING, after=readers.note_signature)
    restore = f"{connector}._restore_modules_and_callbacks"
    yield Call(module, restore, Role.LOAD, place=argument(1, "checkpoint_path"))
    yield Call(module, f"{connector}.restore_training_state", Role.APPLY)
    module, save = f"{pytorch}.plugins.io.async_plugin", "AsyncCheckpointIO.save_checkpoint"
    yield Call(module, save, Role.PART, COPYING, after=left_to_background)
    module, remove = f"{pytorch}.callbacks.model_checkpoint", "ModelCheckpoint._remove_checkpoint"
    yield Call(module, remove, Role.BESIDE, DELETING)
    yield Call(f"{pytorch}.loops.evaluation_loop", "_EvaluationLoop.run", Role.EVALUATE)
    module, save = f"{fabric}.plugins.io.torch_io", "TorchCheckpointIO.save_checkpoint"
    yield Call(module, save, Role.SAVE, WRITING, argument(2, "path"))
    yield Call(f"{fabric}.fabric", "Fabric.save", Role.SAVE, place=argument(1, "path"))
    yield Call(f"{fabric}.fabric", "Fabric.load", Role.LOAD, place=argument(1, "path"))


_IS_TWIN = '''
import os

def moment_of(checkpoint):
    return checkpoint["global_step"], repr(checkpoint.get("loops")), sorted(checkpoint)

def is_twin(checkpoint, path, moment):
    """Tell whether this is last.ckpt, with the same tensors as the save before."""
    return os.path.basename(path).startswith("last") and moment_of(checkpoint) == moment
'''
_DURABLE_IO = """
import os
from lightning.pytorch.plugins.io import TorchCheckpointIO
from pathlib import Path

def hard_link(source, path):
    temporary = path.with_name(f".{path.name}.partial")
    discard(temporary)
    try:
        os.link(source, temporary)
    except OSError:  # Not every file system has them.
        return False
    publish(temporary, path)
    return True

class DurableIO(TorchCheckpointIO):
    written_moment = written_path = None

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        # The first last.ckpt is written in full, as only then does the state hold its name.
        may_link = is_twin(checkpoint, path, self.written_moment) and os.path.exists(path)
        if not (may_link and hard_link(self.written_path, Path(path))):
            with durable(path) as temporary:
                super().save_checkpoint(checkpoint, temporary, storage_options)
        self.written_moment, self.written_path = moment_of(checkpoint), path
"""
_BACKGROUND_IO = '''
import os
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from lightning.pytorch.plugins.io import TorchCheckpointIO

save_thread = ThreadPoolExecutor(1)

class BackgroundIO(BASE):
    """Write and delete in order on one thread, which stops at its first error."""

    moment = tensors = task = None
    stale = ()

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        large = {k: v for k, v in checkpoint.items() if k in ("state_dict", "optimizer_states")}
        if not is_twin(checkpoint, path, self.moment):
            self.wait()
            self.moment, self.tensors = moment_of(checkpoint), snapshot(large)
        rest = deepcopy({k: v for k, v in checkpoint.items() if k not in large})
        self.later(super().save_checkpoint, {**rest, **self.tensors}, path, storage_options)
        self.delete_stale()
        if os.path.basename(path).startswith("hpc_ckpt"):  # Slurm requeues the job next.
            self.wait()

    def remove_checkpoint(self, path):  # Lightning asks for this before it saves last.ckpt.
        self.stale = (*self.stale, path)

    def delete_stale(self):
        for path in self.stale:
            self.later(super().remove_checkpoint, path)
        self.stale = ()

    def later(self, action, *arguments):
        def run(earlier):
            if earlier:
                earlier.result()
            action(*arguments)

        self.task = save_thread.submit(run, self.task)

    def wait(self):
        self.delete_stale()
        if self.task:
            self.task.result()
        self.task = None

    teardown = wait
'''
_DURABLE_TRAINER = """
from lightning.pytorch import Trainer

class DurableTrainer(Trainer):
    def save_checkpoint(self, filepath, *args, **kwargs):
        with durable_together(self.strategy.broadcast(filepath)) as temporary:
            super().save_checkpoint(temporary, *args, **kwargs)

DurableTrainer(...)  # in place of Trainer(...)
"""
_STATEFUL_LOADER = """
from torchdata.stateful_dataloader import StatefulDataLoader

StatefulDataLoader(...)  # in place of DataLoader(...)
"""
_SEED_STEPS = """
from lightning.pytorch import Callback

class SeedSteps(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_index):
        seed_step((trainer.global_step, batch_index % trainer.accumulate_grad_batches))

Trainer(..., callbacks=[SeedSteps()])  # and your other callbacks
"""
_SAVE_LAST = "ModelCheckpoint(..., save_last=True)"
_WITH_DURABLE_IO: Code = (
    *snippets.DURABLE,
    _IS_TWIN,
    _DURABLE_IO,
    "Trainer(..., plugins=[DurableIO()])  # and any plugin that is no CheckpointIO",
)
_USE_BACKGROUND_IO = (
    "Trainer(..., plugins=[BackgroundIO()])  # and any plugin that is no CheckpointIO"
)
BACKGROUND_IO: Code = (
    snippets.SNAPSHOT,
    _IS_TWIN,
    _BACKGROUND_IO.replace("BASE", "TorchCheckpointIO"),
)
_IN_BACKGROUND_TO_BUCKET: Code = (*BACKGROUND_IO, _USE_BACKGROUND_IO)
_IN_BACKGROUND_TO_FOLDER: Code = (
    *_WITH_DURABLE_IO[:-1],
    snippets.SNAPSHOT,
    _BACKGROUND_IO.replace("BASE", "DurableIO"),
    _USE_BACKGROUND_IO,
)


_PACKAGE, _OLD_PACKAGE = "lightning.pytorch", "pytorch_lightning"
_OTHER_IO = (LIGHTNING_OWN_IO, LIGHTNING_ASYNC_IO, LIGHTNING_OWN_SAVE)
_AS_DURABLE_IO: dict[str, str | bool] = {"save_last": False, "sync_in_stall": True}
_REPLACE_ASYNC = (
    f"give {_PACKAGE}.Trainer `BackgroundIO` in place of AsyncCheckpointIO, so that it deletes "
    "an older checkpoint only once the newer is"
)


def _under_old_name(code: Code) -> Code:
    return tuple(block.replace(_PACKAGE, _OLD_PACKAGE) for block in code)


def _for_both_names(
    problems: tuple[Problem, ...], sentence: str, code: Code, needs: Needs
) -> Iterator[Fix]:
    has = (LIGHTNING_TRAINER, *needs.has)
    yield Fix(problems, sentence, code, Needs(has, (LIGHTNING_OLD_NAME, *needs.lacks)))
    sentence, code = sentence.replace(_PACKAGE, _OLD_PACKAGE), _under_old_name(code)
    yield Fix(problems, sentence, code, Needs((LIGHTNING_OLD_NAME, *has), needs.lacks))


def _as_imported(code: Code, setup: Setup) -> Code:
    return _under_old_name(code) if LIGHTNING_OLD_NAME in setup.traits else code


def _in_background(config: Settings, setup: Setup) -> Code:
    on_folder = config.store_kind.is_file_system
    code = _as_imported(_IN_BACKGROUND_TO_FOLDER if on_folder else _IN_BACKGROUND_TO_BUCKET, setup)
    # Lightning would move its link before the file is written.
    return (*code, _SAVE_LAST) if LIGHTNING_LINK in setup.traits else code


def _background(settings: dict[str, str | bool], *, on_folder: bool) -> Offer:
    return Offer(
        "a background save",
        {"strategy": "async", "lightning_snapshot": "host", **settings},
        _in_background,
        lambda now: now.strategy_spec.blocks and now.store_kind.is_file_system == on_folder,
        f"{snippets.SNAPSHOT_PRICE} A logger that uploads each checkpoint may find no file yet.",
        Needs((LIGHTNING_TRAINER,), _OTHER_IO),
    )


ADVICE = Advice(
    fixes=(
        deepspeed.NO_WRITER,
        *_for_both_names(
            (*UNSAFE_SAVE, Problem.WRITES_TWICE),
            f"give {_PACKAGE}.Trainer the plugin `DurableIO`, which syncs each checkpoint before "
            "it gets its name, and makes last.ckpt a hard link",
            _WITH_DURABLE_IO,
            Needs(lacks=(IN_BUCKET, *_OTHER_IO)),
        ),
        *_for_both_names(
            (*UNSAFE_SAVE, Problem.WRONG_STATE, Problem.SAVES_LIVE_TENSORS, Problem.WRITES_TWICE),
            f"{_REPLACE_ASYNC} synced, and makes last.ckpt a hard link",
            _IN_BACKGROUND_TO_FOLDER,
            Needs((LIGHTNING_ASYNC_IO,), (IN_BUCKET, LIGHTNING_OWN_IO, LIGHTNING_OWN_SAVE)),
        ),
        *_for_both_names(
            (*UNSAFE_SAVE, Problem.WRONG_STATE, Problem.SAVES_LIVE_TENSORS),
            f"{_REPLACE_ASYNC} uploaded",
            _IN_BACKGROUND_TO_BUCKET,
            Needs((LIGHTNING_ASYNC_IO, IN_BUCKET), (LIGHTNING_OWN_IO, LIGHTNING_OWN_SAVE)),
        ),
        *_for_both_names(
            UNSAFE_SAVE,
            f"use `DurableTrainer` in place of {_PACKAGE}.Trainer, so that whatever the strategy "
            "writes is synced before it gets its name",
            (*snippets.DURABLE_TOGETHER, _DURABLE_TRAINER),
            Needs((LIGHTNING_OWN_SAVE,), (IN_BUCKET, LIGHTNING_OWN_IO, LIGHTNING_ASYNC_IO)),
        ),
        Fix(
            (*UNSAFE_SAVE, Problem.NO_RESUME, Problem.PICKS_OLDER),
            "set `save_last=True`, since Lightning's own link can point at a missing or older file",
            (_SAVE_LAST,),
            Needs((LIGHTNING_LINK,)),
        ),
        Fix(
            (Problem.NO_RESUME, Problem.PICKS_OLDER),
            "have ModelCheckpoint write last.ckpt",
            (_SAVE_LAST,),
            Needs((LIGHTNING_TRAINER,), (LIGHTNING_LAST, LIGHTNING_LINK)),
        ),
        Fix(
            (Problem.NO_RESUME, Problem.PICKS_OLDER),
            "resume from last.ckpt",
            ('trainer.fit(..., ckpt_path="last")',),
            Needs((LIGHTNING_TRAINER,), (IN_BUCKET,)),
        ),
        Fix(
            (Problem.NO_RESUME, Problem.PICKS_OLDER),
            'resume from the URL of last.ckpt, which `ckpt_path="last"` does not find in a bucket',
            (
                snippets.NEWEST,
                'trainer.fit(..., ckpt_path=newest_checkpoint(folder, "last*.ckpt"))',
            ),
            Needs((LIGHTNING_TRAINER, IN_BUCKET)),
        ),
        Fix(
            (Problem.NO_OPTIMIZER,),
            "save the optimizer's state too",
            ("ModelCheckpoint(..., save_weights_only=False)",),
            Needs((LIGHTNING_WEIGHTS_ONLY,)),
        ),
        Fix(
            (Problem.LOSES_DATA_PLACE,),
            "train from torchdata's `StatefulDataLoader`, whose place Lightning saves",
            (_STATEFUL_LOADER,),
            Needs((LIGHTNING_TRAINER,)),
        ),
        *_for_both_names(
            RANDOM_STATE,
            f"give {_PACKAGE}.Trainer the callback `SeedSteps`, since it saves no random state",
            (snippets.SEED_STEP, _SEED_STEPS),
            Needs(),
        ),
        *(fix._replace(needs=Needs(lacks=(LIGHTNING_TRAINER,))) for fix in plain.SAME_RUN),
        # With Fabric, the job's own code decides when to save and what to load.
        plain.SAVE_TOGETHER._replace(
            needs=Needs(lacks=(LIGHTNING_TRAINER, *plain.SAVE_TOGETHER.needs.lacks))
        ),
        plain.RESUME._replace(needs=Needs(lacks=(LIGHTNING_TRAINER,))),
    ),
    offers=(
        Offer(
            "a hard link for last.ckpt",
            _AS_DURABLE_IO,
            lambda _, setup: _as_imported(_WITH_DURABLE_IO, setup),
            lambda config: config.save_last and config.store_kind.is_file_system,
            "Each checkpoint is then synced, and the times include that.",
            Needs((LIGHTNING_TRAINER,), _OTHER_IO),
        ),
        _background(_AS_DURABLE_IO, on_folder=True),
        _background({}, on_folder=False),
        *s3fs.OFFERS,
    ),
    usual_traits=(LIGHTNING_TRAINER,),
)


def _replay_settings(job: Observed) -> dict[str, str | float | bool]:
    settings: dict[str, str | float | bool] = {}
    if LIGHTNING_OWN_IO in job.traits:
        settings["lightning_snapshot"] = "host"
    if job.writes_twice:
        settings["save_last"] = True
    if SHARDED in job.traits:
        settings["gather"] = True
    return settings


LIGHTNING = Stack(
    "lightning",
    "Lightning",
    ("lightning", "pytorch_lightning"),
    (
        *_lightning_calls("lightning.pytorch", "lightning.fabric"),
        *_lightning_calls("pytorch_lightning", "lightning_fabric"),
    ),
    ADVICE,
    file_patterns=(r"(^last(-v\d+)?|(epoch|step)=[^/]*)\.ckpt$",),
    replay_settings=_replay_settings,
)
