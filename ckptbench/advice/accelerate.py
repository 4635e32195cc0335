"""Advice for a job that calls Accelerate's `save_state`."""

from ckptbench.advice import deepspeed, plain
from ckptbench.advice.declaration import UNSAFE_SAVE, Advice, Fix, Needs
from ckptbench.probe.traits import ACCELERATE_NAMES

ADVICE = Advice(
    fixes=(
        deepspeed.NO_WRITER,
        Fix(
            UNSAFE_SAVE,
            "give `save_state` and `load_state` their folders yourself, since automatic naming "
            "deletes before it saves and loads unfinished folders",
            ("ProjectConfiguration(..., automatic_checkpoint_naming=False)", *plain.RESUME.code),
            Needs((ACCELERATE_NAMES,)),
        ),
        plain.SAVE_TOGETHER,
        plain.RESUME,
    )
)
