"""Keep secrets out of results, logs and errors."""

import os
import re

MASK = "***"
SECRET_NAME = re.compile(r"secret|passw|token|credential|signature|key|sas|auth|connection", re.I)

_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s@]*|[^/\s:]*:[^\s@]*)@(?:[^/\s@]*@)*")
_QUERY = re.compile(r"(://[^\s?'\"]*\?)[^\s'\"]+")
# Shorter values would match ordinary words, and no service issues them.
_MIN_SECRET_LENGTH = 6
_secrets: set[str] = set()


def remember(secret: str) -> None:
    """Mask this value wherever this process prints or stores text."""
    _secrets.add(secret)


def redact(text: str) -> str:
    known = _secrets | {os.environ.get(name, "") for name in _SECRET_VARIABLES}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return redact_url(text)


def redact_url(text: str) -> str:
    """Mask only the credentials and queries of URLs, and leave their paths usable."""
    return _QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(f"{MASK}@", text))
