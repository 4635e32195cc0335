"""A drill's schedule: its defaults, and what it cannot do."""

from collections.abc import Collection
from dataclasses import replace

from ckptbench.errors import UsageError
from ckptbench.planning.cases import sweep
from ckptbench.planning.config import Config
from ckptbench.planning.request import Request
from ckptbench.specs.drill import GRACE_S, MOMENTS_OF_OUR_LOOP, POWER_CUT

_HANG_TIMEOUT_S = 15.0
_STEPS, _SAVE_EVERY, _RESTARTS = 20, 5, 3


def as_drill(request: Request) -> Request:
    given, targets = dict(request.settings), request.invocation.target
    if max(len(sweep(given)[0]), len(targets), len(given.get("backend", ()))) > 1:
        raise UsageError("a drill is one case, so it takes no list and one target")
    if given.get("fault") == POWER_CUT or given.get("when", "step") not in MOMENTS_OF_OUR_LOOP:
        raise UsageError("that fault is for your own job; give its command after --")
    if "grace_s" in given and given.setdefault("fault", "preempt") != "preempt":
        raise UsageError("--grace is the notice of --fault preempt, and no other fault gives one")
    if given.get("fault") == "preempt" and (
        given.get("when", "step") != "step" or "crash_rank" in given
    ):
        raise UsageError(
            "--fault preempt reaches all ranks in a step: it takes no --when or --crash-rank"
        )
    if given.get("fault") == "hang":
        given.setdefault("hang_timeout_s", _HANG_TIMEOUT_S)
    return replace(request, settings=given)


def asks_for_fault(given: Collection[str]) -> bool:
    return any(field in given for field in ("fault", "when", "crash_rank"))


def scheduled(config: Config, *, with_fault: bool = False) -> Config:
    """Fill in a drill's schedule. With none given, or `with_fault`, it crashes late in its run."""
    steps = config.steps or _STEPS
    every = config.save_every or min(_SAVE_EVERY, steps)
    preempts = config.fault == "preempt"
    when = "step" if preempts else (config.when or "step")
    crash_at = config.crash_at
    if not crash_at and (with_fault or config.steps is None):
        late_step = max(steps * 7 // 8, 1)
        late_save = max(steps * 3 // 4 // every, 1) * every
        crash_at = (late_step if when == "step" else late_save,)
    max_restarts = config.max_restarts
    if max_restarts is None:
        max_restarts = max(len(crash_at), _RESTARTS)
    saves_on_notice = len(crash_at) if preempts else 0
    config = replace(
        config,
        steps=steps,
        save_every=every,
        crash_at=tuple(sorted(crash_at)),
        crash_rank=config.ranks - 1 if config.crash_rank is None else config.crash_rank,
        fault=config.fault or "kill",
        grace_s=(config.grace_s or GRACE_S) if preempts else None,
        when=when,
        max_restarts=max_restarts,
        iterations=steps // every + saves_on_notice,
        warmup=0,
        interval_s=None,
    )
    _check(config, steps, every)
    return config


def _check(config: Config, steps: int, every: int) -> None:
    if every > steps:
        raise UsageError(f"--save-every {every} never saves in --steps {steps}")
    if (config.crash_rank or 0) >= config.ranks:
        raise UsageError(f"--crash-rank {config.crash_rank}: the ranks are 0 to {config.ranks - 1}")
    if config.node_local:
        raise UsageError("a drill needs shared storage, since a restart may land on other hosts")
    for step in config.crash_at:
        if step > steps:
            raise UsageError(f"--crash-at {step} is past --steps {steps}")
        if config.when != "step" and step % every:
            raise UsageError(
                f"--when {config.when}: step {step} saves nothing, with --save-every {every}"
            )
