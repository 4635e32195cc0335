"""What `plan` shows: each case's files, bytes, memory and space."""

from msgspec import Struct

from ckptbench.planning.cases import Capacity, plan_cases
from ckptbench.planning.config import Config
from ckptbench.planning.needs import Needs, needs_of
from ckptbench.planning.request import Request


class CasePreview(Struct, kw_only=True):
    id: str
    config: Config
    target: str
    payload_bytes: int
    files: int
    needs: Needs


class Preview(Struct, kw_only=True):
    cases: list[CasePreview]
    notices: list[str]


def preview(request: Request, capacity: Capacity) -> Preview:
    plan = plan_cases(request, capacity)
    cases = [
        CasePreview(
            id=case.id,
            config=case.config,
            target=case.target.shown,
            payload_bytes=case.work.payload_bytes(),
            files=case.work.file_count(),
            needs=needs_of(case.config, case.work),
        )
        for case in plan.cases
    ]
    return Preview(cases=cases, notices=plan.notices)
