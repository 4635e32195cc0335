"""Advice for a job that calls DeepSpeed's `save_checkpoint` itself."""

from ckptbench.advice import snippets
from ckptbench.advice.declaration import UNSAFE_SAVE, Advice, Fix, Needs, Problem
from ckptbench.probe.traits import DEEPSPEED_ON_EACH_NODE, DEEPSPEED_WRITER

_SAVE_DURABLY = """
from pathlib import Path

def save_durably(engine, folder, **options):
    if type(engine.checkpoint_engine).__name__ != "TorchCheckpointEngine":
        raise ValueError("a `writer` in DeepSpeed's config may still write after the sync")
    tag = f"global_step{engine.global_steps}"
    engine.save_checkpoint(folder, tag, save_latest=False, **options)
    sync_together(Path(folder, tag))
    if engine.global_rank == 0:
        replace_text(Path(folder, "latest"), tag)
    wait_for_all_ranks()

save_durably(engine, ...)  # in place of engine.save_checkpoint(...)
"""

NO_WRITER = Fix(
    (*UNSAFE_SAVE, Problem.SAME_FILE),
    'take "writer" out of "checkpoint" in DeepSpeed\'s config',
    needs=Needs((DEEPSPEED_WRITER,)),
)

ADVICE = Advice(
    fixes=(
        NO_WRITER,
        Fix(
            UNSAFE_SAVE,
            "save with `save_durably`, which gives each checkpoint a tag of its own, and writes "
            "`latest` only once the files are synced",
            (*snippets.SYNC_TOGETHER, snippets.REPLACE_TEXT, _SAVE_DURABLY),
        ),
        Fix(
            (Problem.NO_RESUME, Problem.PICKS_OLDER),
            "call `load_checkpoint` on the same folder, with no tag, before the first step",
        ),
        Fix(
            (Problem.NO_OPTIMIZER,),
            "load the optimizer's state too",
            ("engine.load_checkpoint(..., load_optimizer_states=True, load_module_only=False)",),
        ),
        Fix(
            (Problem.SAME_FILE,),
            'turn "use_node_local_storage" off, since the hosts share the folder',
            needs=Needs((DEEPSPEED_ON_EACH_NODE,)),
        ),
    )
)
