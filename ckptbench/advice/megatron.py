"""Advice for a job that calls Megatron-Core's `dist_checkpointing`."""

from ckptbench.advice import dcp, plain, snippets
from ckptbench.advice.declaration import IN_BACKGROUND, Advice, Fix, Needs, Offer, Problem

_IN_BACKGROUND = """
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

save_queue = AsyncCallsQueue()

def finish_save():
    save_queue.maybe_finalize_async_calls(blocking=True)

def save_in_background(*arguments, afterwards, **options):
    finish_save()
    request = dist_checkpointing.save(*arguments, async_sharded_save=True, **options)
    request.add_finalize_fn(afterwards)
    save_queue.schedule_async_request(request)
"""
_USE = (
    "save_in_background(..., afterwards=afterwards)  "
    "# in place of dist_checkpointing.save(...) and afterwards()\n"
    "save_queue.maybe_finalize_async_calls()  # after each step"
)
_SCHEDULE_DURABLY = """
from pathlib import Path

def schedule_durably(queue, path, request):
    request.add_finalize_fn(lambda: sync_together(Path(path)))
    queue.schedule_async_request(request)

schedule_durably(queue, path, ...)  # in place of queue.schedule_async_request(...)
"""
_FROM_WHOLE = snippets.resume_from_newest("step-*/metadata.json")

ADVICE = Advice(
    fixes=(
        plain.SAVE_TOGETHER,
        Fix(
            (Problem.UNSYNCED,),
            "start each save with `schedule_durably`, which also syncs its small files",
            (*snippets.SYNC_TOGETHER, _SCHEDULE_DURABLY),
            Needs((IN_BACKGROUND,)),
        ),
        Fix(
            (Problem.DELETES_EARLY, Problem.LOSES_TRACK),
            "delete the older checkpoint only after `maybe_finalize_async_calls` has finished the "
            "newer",
            needs=Needs((IN_BACKGROUND,)),
        ),
        Fix(
            dcp.RESUME_FROM_WHOLE,
            "resume from the newest folder that has a metadata.json file",
            _FROM_WHOLE,
        ),
    ),
    offers=(
        Offer(
            "a background save",
            {"strategy": "async"},
            lambda *_: (_IN_BACKGROUND, f"{_USE}\n{snippets.AFTER_THE_LAST_STEP}"),
            lambda config: config.strategy_spec.blocks,
            f"{snippets.AFTERWARDS} {snippets.SNAPSHOT_PRICE}",
            # From 0.17 its background saves are those of nvidia-resiliency-ext, with another API.
            Needs(since={"megatron.core": "0.16"}, before={"megatron.core": "0.17"}),
        ),
    ),
)
