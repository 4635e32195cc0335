"""AWS's Signature Version 4, for the few requests that the lean client makes."""

import functools
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Any

_ALGORITHM = "AWS4-HMAC-SHA256"
_UNSIGNED = "UNSIGNED-PAYLOAD"


def signed(
    method: str, path: str, host: str, headers: Mapping[str, str], region: str, keys: Any
) -> dict[str, str]:
    """Add the signature to some `x-amz-` headers. The path is escaped, and its query sorted."""
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    own = {**headers, "x-amz-content-sha256": _UNSIGNED, "x-amz-date": moment}
    if keys.token:
        own["x-amz-security-token"] = keys.token
    names = sorted(own)
    lines = "".join([f"{name}:{own[name]}\n" for name in names])
    listed = ";".join(["host", *names])
    resource, _, query = path.partition("?")
    request = f"{method}\n{resource}\n{query}\nhost:{host}\n{lines}\n{listed}\n{_UNSIGNED}"
    scope = f"{moment[:8]}/{region}/s3/aws4_request"
    text = f"{_ALGORITHM}\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    mac = _keyed(keys.secret_key, scope).copy()  # `hmac.digest` would give the GIL away.
    mac.update(text.encode())
    own["Authorization"] = (
        f"{_ALGORITHM} Credential={keys.access_key}/{scope}, SignedHeaders={listed}, "
        f"Signature={mac.hexdigest()}"
    )
    return own


@functools.lru_cache(maxsize=16)
def _keyed(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
