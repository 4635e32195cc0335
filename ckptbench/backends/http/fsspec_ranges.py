"""s3fs and gcsfs never look at an answer's `Content-Range`. Make them check it."""

from typing import Any

from ckptbench.backends.http.ranges import check_library_range
from ckptbench.errors import StorageError


def add_range_check(file_system: Any) -> None:
    """Wrap the one coroutine through which the library sends its requests. Others have neither."""
    protocols = file_system.protocol
    if "_call_s3" in vars(file_system) or "_call" in vars(file_system):  # fsspec caches instances.
        return
    if "s3" in protocols and hasattr(file_system, "_call_s3"):
        _check_s3fs(file_system)
    elif "gs" in protocols and hasattr(file_system, "_call"):
        _check_gcsfs(file_system)


def _check_s3fs(file_system: Any) -> None:
    call = file_system._call_s3

    async def checked(*arguments: Any, **named: Any) -> Any:
        answer = await call(*arguments, **named)
        if "Range" in named:
            try:
                check_library_range(answer.get("ContentRange"), named["Range"])
            except StorageError:
                answer["Body"].close()
                raise
        return answer

    file_system._call_s3 = checked


def _check_gcsfs(file_system: Any) -> None:
    call = file_system._call

    async def checked(*arguments: Any, **named: Any) -> Any:
        answer = await call(*arguments, **named)
        if asked := (named.get("headers") or {}).get("Range"):
            headers, _ = answer
            check_library_range(headers.get("Content-Range"), asked)
        return answer

    file_system._call = checked
