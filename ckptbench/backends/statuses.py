"""What an object store's answer means, by its status and its error code alone.

The rest of an error's text may hold the name of a bucket or a file, which is the user's choice.
"""

import re

from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    ThrottledError,
    TransientError,
)

_BUSY_CODES = ("SlowDown", "ServiceUnavailable", "ThrottlingException", "KMS.ThrottlingException")
_TRANSIENT_CODES = (
    "RequestTimeout",
    "InternalError",
    "OperationAborted",
    "IncompleteBody",
    "ConditionalRequestConflict",
)
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken")


def error_for(status: int, code: str, reason: str) -> StorageError:
    """Make the error for an answer. `code` is that of an S3 error's body, or empty."""
    error: StorageError
    if code in _BAD_CREDENTIALS or status == 401:
        error = RejectedError(f"the store refused the credentials ({reason})")
    elif status == 416:
        error = MissingError("the file ends too early")
    elif status == 404:
        error = MissingError(reason)
    elif code in _BUSY_CODES or status in (429, 503):
        error = ThrottledError(reason)
    elif code in _TRANSIENT_CODES or status in (408, 500, 502, 504):
        error = TransientError(reason)
    else:
        error = RejectedError(reason)
    error.status = status
    return error


def code_in(body: str) -> str:
    """Find the code in the XML of an S3 error."""
    match = re.search(r"<Code>([\w.]+)</Code>", body)
    return match[1] if match else ""
