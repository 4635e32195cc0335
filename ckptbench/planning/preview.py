"""What `plan` shows: each case's files, bytes, memory and space."""

from msgspec import Struct

from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.config import Config
from ckptbench.planning.methods import data_files
from ckptbench.planning.needs import Needs, needs_of, over_rounds
from ckptbench.planning.request import Request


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
            rounds=rounds,
        )
        for case in plan.cases
    ]
    return Preview(cases=cases, notices=plan.notices)
