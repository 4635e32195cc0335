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
    UnavailableError,
)

_BUSY_CODES = (
    *("SlowDown", "ServiceUnavailable", "ThrottlingException", "KMS.ThrottlingException"),
    "ServerBusy",
)
_TRANSIENT_CODES = (
    "RequestTimeout",
    "InternalError",
    "OperationAborted",
    "IncompleteBody",
    "ConditionalRequestConflict",
)
_BAD_CREDENTIALS = (
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken"),
    "AuthenticationFailed",
)
# Not implemented, another version of HTTP, and full. Any other server error may pass.
_LASTING = (501, 505, 507)


def error_for(status: int, code: str, reason: str) -> StorageError:
    """Make the error for an answer. `code` is that of an S3 or Azure error, or empty."""
    error: StorageError
    if code in _BAD_CREDENTIALS or status == 401:
        error = RejectedError(f"the store refused the credentials ({reason})")
    elif status == 416:
        error = MissingError("the file ends too early")
    elif status == 404:
        error = MissingError(reason)
    elif code in _BUSY_CODES or status == 429:
        error = ThrottledError(reason)
    elif status == 503:
        error = UnavailableError(reason)
    elif code in _TRANSIENT_CODES or status == 408 or (status >= 500 and status not in _LASTING):
        error = TransientError(reason)
    else:
        error = RejectedError(reason)
    error.status = status
    return error


def code_in(body: str) -> str:
    """Find the code in the XML of an S3 error."""
    match = re.search(r"<Code>([\w.]+)</Code>", body)
    return match[1] if match else ""
