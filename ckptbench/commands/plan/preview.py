"""What `plan` shows: each case's files, bytes, memory and space."""

from collections.abc import Iterator

from msgspec import Struct

from ckptbench.planning.cases import Capacity, CasePlan, Planner
from ckptbench.planning.config import Config
from ckptbench.planning.methods import data_files
from ckptbench.planning.needs import Needs, Traffic, needs_of, over_rounds, traffic_of
from ckptbench.planning.request import Request
from ckptbench.planning.retained_deletes import StayingData
from ckptbench.specs.stores import S3


class CasePreview(Struct, kw_only=True):
    id: str
    config: Config
    target: str
    payload_bytes: int
    files: int | None
    """`None` where the engine decides."""
    parameters: int | None
    subset: bool
    needs: Needs
    traffic: Traffic | None
    """`None` under `--duration`."""
    rounds: int = 1


class Preview(Struct, kw_only=True):
    cases: list[CasePreview]
    notices: list[str]


def preview(request: Request, capacity: Capacity) -> Preview:
    plan, rounds = Planner(request).plan(capacity), request.invocation.rounds
    cases = [
        CasePreview(
            id=case.id,
            config=case.config,
            target=case.target.shown,
            payload_bytes=case.work.payload_bytes(),
            files=data_files(case.config, case.work),
            parameters=case.work.parameters(),
            subset=case.work.is_subset,
            needs=over_rounds(needs_of(case.config, case.work), case.config, rounds),
            traffic=traffic_of(case.config, case.work, rounds),
            rounds=rounds,
        )
        for case in plan.cases
    ]
    return Preview(cases=cases, notices=[*plan.notices, *_on_leftovers(plan.cases, request)])


def _on_leftovers(plans: list[CasePlan], request: Request) -> Iterator[str]:
    """Say how much would stay in each bucket. A plan touches no storage, so it cannot ask."""
    targets = {plan.target.name: plan.target for plan in plans}
    for target in targets.values():
        own = [plan for plan in plans if plan.target == target]
        leftovers = StayingData(own, request.invocation.rounds)
        if target.sandbox or not (target.kind.has_buckets and leftovers):
            continue
        cause = "soft delete, as a new bucket does"
        if target.kind is S3:
            cause = "versioning and you may not delete versions"
        refuses = leftovers.needs_consent and not request.invocation.allow_leftovers
        outcome = ", and then refuses without --allow-leftovers" if refuses else ""
        yield (
            f"if {target.shown} has {cause}, {leftovers} stays there and is billed; `run` checks "
            f"that first{outcome}"
        )
