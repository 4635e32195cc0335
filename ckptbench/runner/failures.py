"""Begin a result, and write down how it and its cases ended."""

import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from ckptbench.analysis.resultfile import stamp
from ckptbench.analysis.schema import Case, Result
from ckptbench.errors import exit_code_of, message_of
from ckptbench.launch.fleet import RankFailure
from ckptbench.planning.request import Request
from ckptbench.redaction import redact
from ckptbench.runner.observer import Observer


def new_result(command: str, request: Request) -> Result:
    now = datetime.now(UTC)
    return Result(
        command=command,
        run_id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}",
        started_at=stamp(now),
        labels={key: redact(value) for key, value in request.invocation.label},
        cases=[],
    )


def record_failure(outcome: Case | Result, error: BaseException) -> None:
    outcome.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    outcome.exit_code = exit_code_of(error)
    outcome.error = redact(message_of(error))
    outcome.traceback = redact("".join(traceback.format_exception(error)))


@contextmanager
def failing(case: Case, observer: Observer) -> Iterator[None]:
    """Write a failure down in its case, and swallow it. An interruption is raised again."""
    try:
        yield
    except Exception as error:
        record_failure(case, error)
        if isinstance(error, RankFailure) and error.output:
            observer.notice(f"the command that failed printed:\n{error.output}")
    except KeyboardInterrupt as error:
        record_failure(case, error)
        raise
    finally:
        observer.case_ended(case)


@contextmanager
def noting_failures(result: Result) -> Iterator[None]:
    """Write any failure down in the result, which also takes on the end of its worst case."""
    start_s = time.monotonic()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        record_failure(result, error)
    result.duration_s += time.monotonic() - start_s
    worst = max(result.cases, key=lambda case: case.exit_code, default=None)
    if worst and worst.exit_code > result.exit_code:
        result.status, result.exit_code = worst.status, worst.exit_code
        result.error, result.traceback = worst.error, worst.traceback
