"""A job's own code, which saves with `torch.save`, safetensors or `save_pretrained`."""

from __future__ import annotations

import re
from typing import Any, Callable, Iterator

from .. import places, readers
from ..call import COPYING, WAITING, WRITING, Call, Frame, Role
from ..places import argument
from . import s3fs, snippets
from .advice import (
    IN_BACKGROUND,
    IN_BUCKET,
    RANDOM_STATE,
    SEVERAL_WRITERS,
    TUNING,
    UNSAFE_SAVE,
    Advice,
    Fix,
    Needs,
    Offer,
    Problem,
)
from .declaration import Stack
from .layouts import WEIGHTS, Folder, Layout


def _file_calls(module: str, save: str, load: str, file: str) -> Iterator[Call]:
    written, read = argument(1, file), argument(0, file)
    yield Call(
        module,
        save,
        Role.SAVE,
        WRITING,
        written,
        needs_place=True,
        after=readers.saved_file,
        is_essential=True,
    )
    yield Call(module, load, Role.LOAD, place=read, needs_place=True, after=readers.loaded_file)


def _upload(module: str, method: str, after: Callable[[Frame, Any], None]) -> Call:
    source = argument(1, "filename")
    return Call(module, method, Role.BESIDE, WRITING, source, after=after, copies=True)


_SAVE_DURABLY = """
with durable(path) as temporary:
    ...  # Save to `temporary` in place of `path`.
"""
_SAVE_TOGETHER = """
with durable_together(path) as temporary:
    ...  # Save to `temporary` in place of `path`.
"""
_LINK = """
import os

with durable(second_path) as temporary:  # in place of the second write
    os.link(path, temporary)
"""
_IN_BACKGROUND = '''
from concurrent.futures import ThreadPoolExecutor

save_thread = ThreadPoolExecutor(1)

def save_in_background(write, state, afterwards):
    """`write(state)` writes this rank's files. It must use only `state`, and no collective."""
    finish_save()
    pending_saves.append((save_thread.submit(write, snapshot(state)), afterwards))
'''
_USE = "save_in_background(write, state, afterwards)  # in place of write(state) and afterwards()"

SAVE_TOGETHER = Fix(
    UNSAFE_SAVE,
    "have all ranks save inside `durable_together`, into a new folder that they share, and delete "
    "older checkpoints only after that block",
    (*snippets.DURABLE_TOGETHER, _SAVE_TOGETHER),
    Needs(lacks=(IN_BUCKET, IN_BACKGROUND)),
)
RESUME = Fix(
    (Problem.NO_RESUME, Problem.SORTS_AS_TEXT),
    "make the same command load its newest checkpoint whenever there is one, "
    "comparing steps as numbers",
    snippets.resume_from_newest("step-*"),
)
RESUME_FROM_LATEST = Fix(
    (Problem.PICKS_TORN,),
    "let the launch script pick the checkpoint, as in `resume=$(ckptbench verify --latest FOLDER) "
    '&& COMMAND ${resume:+--resume "$resume"}`, with your job\'s own option in place of `--resume`',
)
LIST_TO_DELETE = Fix(
    (Problem.FORGETS_OLDER,),
    "find the checkpoints to delete by listing the folder, and not in a list that the job keeps",
)
SAVE_OPTIMIZER = Fix(
    (Problem.NO_OPTIMIZER,),
    "save `optimizer.state_dict()` too, and give it to `optimizer.load_state_dict`",
)
PUBLISH_WHEN_DONE = Fix(
    UNSAFE_SAVE,
    "save to `partial(path)`, have every rank call `commit(path)` once that save has finished, and "
    "delete older checkpoints only after that",
    snippets.COMMIT,
    Needs(has=(IN_BACKGROUND,), lacks=(IN_BUCKET,)),
)
LOAD_ALL = Fix(
    (Problem.WRONG_STATE,),
    "load all of the state on every rank, unchanged, and let a failed load end the job",
)
SEED_EACH_STEP = Fix(
    RANDOM_STATE,
    "call `seed_step` at the start of each step, before its batch is made",
    (snippets.SEED_STEP, "seed_step(step)  # at the start of each step"),
)
STATEFUL_LOADER = Fix(
    (Problem.LOSES_DATA_PLACE,),
    "go on from the checkpoint's place in the data: use torchdata's `StatefulDataLoader`, and "
    "save and load each rank's `loader.state_dict()`",
)
SAME_RUN = (
    Fix(
        (Problem.LOSES_SCHEDULE,),
        "save `scheduler.state_dict()`, make the scheduler before you load the optimizer's "
        "state, and then give it to `scheduler.load_state_dict`",
    ),
    STATEFUL_LOADER,
    SEED_EACH_STEP,
    Fix(
        (Problem.LOSES_BUFFERS,),
        "save and load the whole of `model.state_dict()`, and not only its trained parameters",
    ),
    Fix((Problem.LOSES_MODULES,), "save and load that module's `state_dict()` too"),
    Fix((Problem.LOSES_SCALE,), "save and load `scaler.state_dict()` too"),
    Fix(
        (Problem.SAVES_LIVE_TENSORS,),
        "hand the writing thread `copy.deepcopy(state)`, since a `state_dict()` shares the "
        "tensors that training changes",
    ),
)
"""For a job whose own code decides what a checkpoint holds."""

ADVICE = Advice(
    fixes=(
        Fix(
            UNSAFE_SAVE,
            "save inside `durable`, which writes to a new name, syncs and then renames, and delete "
            "older checkpoints only after that block",
            (*snippets.DURABLE, _SAVE_DURABLY),
            Needs(lacks=(IN_BUCKET, SEVERAL_WRITERS)),
        ),
        SAVE_TOGETHER._replace(needs=SAVE_TOGETHER.needs._replace(has=(SEVERAL_WRITERS,))),
        Fix(
            (Problem.DELETES_EARLY, Problem.LOSES_TRACK),
            "delete the older checkpoint only after all files of the newer are uploaded and closed",
            needs=Needs(has=(IN_BUCKET,)),
        ),
        RESUME,
        LIST_TO_DELETE,
        SAVE_OPTIMIZER,
        LOAD_ALL,
        *SAME_RUN,
        Fix(
            (Problem.WRITES_TWICE,),
            "if the two files hold just the same, write one inside `durable` and make the other a "
            "hard link",
            (*snippets.DURABLE, _SAVE_DURABLY, _LINK),
            Needs(lacks=(IN_BUCKET, SEVERAL_WRITERS)),
        ),
        Fix(
            (Problem.SAME_FILE,),
            "save on rank 0 alone if all ranks hold the same state, and otherwise give each rank "
            "a file of its own",
        ),
    ),
    offers=(
        Offer(
            "a background save",
            {"strategy": "async"},
            lambda *_: (
                snippets.SNAPSHOT,
                snippets.FINISH_SAVE,
                _IN_BACKGROUND,
                f"{_USE}\n{snippets.AFTER_THE_LAST_STEP}",
            ),
            lambda config: config.strategy_spec.blocks,
            f"{snippets.AT_THE_NEXT_SAVE} {snippets.SNAPSHOT_PRICE}",
        ),
        *s3fs.OFFERS,
    ),
)

OF_OWN_CODE = Advice(fixes=ADVICE.fixes)
"""For a job that saves by any other route."""

OF_A_LIBRARY = Advice(
    fixes=(SAVE_TOGETHER, PUBLISH_WHEN_DONE, RESUME, LIST_TO_DELETE, LOAD_ALL, *SAME_RUN)
)
"""For a library that writes a folder, and leaves all else to the job."""

OWN_FILES = Stack("own-files", "plain file writes", (), (), OF_OWN_CODE, is_plain=True)
"""The files that a job writes through `open`, as `pickle.dump` and `numpy.save` do."""


def _load_by(method: str, backend: str) -> Offer:
    return Offer(
        f"safetensors' {backend} backend",
        {"safetensors_load": method},
        lambda *_: (f'load_file(..., backend="{backend}")',),
        lambda config: config.safetensors_load != method,
        needs=Needs((TUNING,)),
        improves=("load_s",),
    )


TORCH = Stack(
    "torch",
    "torch.save",
    ("torch", "fsspec", "s3fs", "gcsfs"),
    (
        *_file_calls("torch.serialization", "save", "load", "f"),
        Call("torch.nn.modules.module", "Module.load_state_dict", Role.APPLY),
        Call("torch.nn.modules.module", "Module.eval", Role.EVAL_MODE),
        Call("torch.optim.optimizer", "Optimizer.load_state_dict", Role.APPLY),
        Call("torch.optim.optimizer", "Optimizer.zero_grad", Role.ZERO_GRAD),
        Call("torch.distributed.distributed_c10d", "barrier", Role.PART, WAITING),
        Call(
            "fsspec.asyn",
            "sync",
            Role.BESIDE,
            WRITING,
            places.of_upload,
            after=readers.uploaded_file,
            copies=True,
        ),
        _upload("boto3.s3.transfer", "S3Transfer.upload_file", readers.uploaded_by_boto3),
        _upload("google.cloud.storage.blob", "Blob.upload_from_filename", readers.uploaded_to_gcs),
        Call(
            "fsspec.spec",
            "AbstractBufferedFile.close",
            Role.BESIDE,
            WRITING,
            places.of_written_stream,
            needs_place=True,
            after=readers.closed_stream,
        ),
    ),
    ADVICE,
    is_plain=True,
)


FILE_COPY = Call(
    "shutil",
    "copyfile",
    Role.BESIDE,
    WRITING,
    argument(0, "src"),
    after=readers.copied_file,
    copies=True,
    stack=TORCH.name,
)


SAFETENSORS = Stack(
    "safetensors",
    "safetensors",
    ("safetensors",),
    tuple(_file_calls("safetensors.torch", "save_file", "load_file", "filename")),
    ADVICE._replace(offers=(*ADVICE.offers, _load_by("mmap", "mmap"), _load_by("read", "pread"))),
    renames_unseen=True,
    is_plain=True,
)


_SHARD = re.compile(r"([^/]*model)-\d{5}-of-(\d{5})\.(safetensors|bin)")
_PRETRAINED_SIGNS = r"(adapter|generation)_config\.json|adapter_model\.\w+|[^/]*\.index\.json"


def _is_pretrained(folder: Folder) -> bool:
    if folder.has(f"{_PRETRAINED_SIGNS}|{_SHARD.pattern}"):
        return True
    return "config.json" in folder.files and folder.has(r"(pytorch_)?model\.(safetensors|bin)")


def _pretrained_needs(folder: Folder) -> Iterator[str]:
    shards = filter(None, map(_SHARD.fullmatch, folder.files))
    for stem, count, ending in {match.groups() for match in shards}:
        yield f"{stem}.{ending}.index.json"
        yield from (f"{stem}-{n + 1:05}-of-{count}.{ending}" for n in range(int(count)))
    has_adapter = folder.has(r"adapter_model\.\w+")
    if has_adapter or "adapter_config.json" in folder.files:
        yield "adapter_config.json"
        if not (has_adapter or folder.has(WEIGHTS)):
            yield "adapter_model.safetensors"
    elif "generation_config.json" in folder.files:
        yield "config.json"


PRETRAINED = Stack(
    "pretrained",
    "save_pretrained",
    ("transformers",),
    (
        Call(
            "transformers.modeling_utils",
            "PreTrainedModel.save_pretrained",
            Role.EXPORT,
            COPYING,
            argument(1, "save_directory"),
        ),
    ),
    OF_OWN_CODE,
    layout=Layout(_is_pretrained, _pretrained_needs, counted=_SHARD.pattern),
    is_plain=True,
)
