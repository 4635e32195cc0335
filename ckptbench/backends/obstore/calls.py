"""What obstore does alike on S3 and GCS: its options, its reads and its errors."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import obstore
from obstore.exceptions import BaseError, PermissionDeniedError

from ckptbench.backends.base import Backend, too_short
from ckptbench.backends.http.ranges import wrong_range
from ckptbench.backends.http.statuses import code_in, error_for
from ckptbench.backends.meter import Meter
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    TransientError,
    UnreachableError,
)
from ckptbench.units import KIB

NO_RETRIES: Any = {"max_retries": 0}  # Those of single requests are ours, so they are counted.
# obstore asks for credentials again five minutes before they expire.
ASK_AGAIN = timedelta(minutes=6)
_STREAM_FROM_BYTES = 256 * KIB
_STATUS = re.compile(
    r"Error performing \w+ http\S+ in [^-]+- Server returned non-2xx status code: (\d+)"
)
# obstore ends most texts with Rust's dump of the error, in which these have lines of their own.
_NO_ANSWER = re.compile(r"^\s*(kind: (Connect|Timeout)|source: TimedOut),$", re.M)
_ENDS_EARLY = re.compile(r"^\s*(source: )?(StartTooLarge|InvalidRangeRequest) \{$", re.M)
_OTHER_RANGE = re.compile(
    r"UnexpectedRange \{\s*expected: (\d+)\.\.(\d+),\s*actual: (\d+)\.\.(\d+),$", re.M
)
_BAD_CERTIFICATE = re.compile(r"^\s*(error: )?InvalidCertificate\($", re.M)


def client_options(backend: Backend, ca_bundle: str | None) -> Any:
    """Its `timeout` covers a whole body, and its `read_timeout` all of an upload."""
    options: dict[str, object] = {
        "allow_http": True,
        "connect_timeout": timedelta(seconds=backend.timeouts_s[0]),
        "timeout": timedelta(seconds=0.9 * backend.config.hang_timeout_s),
    }
    return options | ({"root_certificate": Path(ca_bundle).read_bytes()} if ca_bundle else {})


def receive(store: Any, path: str, offset: int, into: memoryview, meter: Meter) -> None:
    end, done = offset + len(into), 0
    if len(into) < _STREAM_FROM_BYTES:
        data = obstore.get_range(store, path, start=offset, end=end)
        if (done := len(data)) == len(into):
            into[:] = data
    else:
        answer, array = obstore.get(store, path, options={"range": (offset, end)}), np.asarray(into)
        for chunk in answer.stream(min_chunk_size=1):
            array[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)  # Outside the GIL.
            done += len(chunk)
            meter.advance(len(chunk))
    if done < len(into):
        raise too_short(end)


def classify(error: Exception) -> StorageError | None:
    """Translate obstore's error. Its text names the user's paths, so no word of it may decide."""
    if isinstance(error, FileNotFoundError) and not error.errno:
        return MissingError("not found")
    if not isinstance(error, BaseError) and type(error) is not OSError:
        return None
    message, _, dump = str(error).partition("\n\nDebug source:\n")
    text = " ".join(message.split())[:400]
    status = _STATUS.search(message)
    if isinstance(error, PermissionDeniedError) or (status and status[1] == "403"):
        return RejectedError(f"the store refused the credentials ({text})")
    if status:
        return error_for(int(status[1]), code_in(message[status.end() :]), text)
    if ranges := _OTHER_RANGE.search(dump):
        offset, end, first, answered_end = map(int, ranges.groups())
        return wrong_range(f"bytes {first}-{answered_end - 1}", offset, end)
    if _ENDS_EARLY.search(dump):
        return MissingError("the file ends too early")
    if _BAD_CERTIFICATE.search(dump):
        return RejectedError(f"{text}; name a private CA in --storage-option ca_bundle=FILE")
    return UnreachableError(text) if _NO_ANSWER.search(dump) else TransientError(text)
