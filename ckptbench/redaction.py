"""Keep secrets out of results, logs and errors."""

import functools
import os
import re

MASK = "***"
SECRET_NAME = re.compile(r"secret|passw|token|credential|signature|key|sas|auth|connection", re.I)

SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s@]*|[^/\s:]*:[^\s@]*)@(?:[^/\s@]*@)*")
_QUERY = re.compile(r"(://[^\s?'\"]*\?)[^\s'\"]+")
_ESCAPED = r"(?:\\{1,4}(?:x\w\w|u\w{4}|U\w{8}|[^\\])|%(?:25)?\w\w|&#?\w+;){1,4}?|[+ ]"
# HTTP libraries quote a header that they refuse, which may hold a secret that we never saw.
_BAD_HEADER = re.compile(r"(header value:? )b?['\"].*", re.I)
# Shorter values would match ordinary words, and no service issues them.
_MIN_SECRET_LENGTH = 6
_secrets: set[str] = set()


def remember(secret: str) -> None:
    """Mask this value wherever this process prints or stores text."""
    _secrets.add(secret)


def redact(text: str) -> str:
    known = _secrets | {os.environ.get(name, "") for name in SECRET_VARIABLES}
    for secret in sorted(map(str.strip, known), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = _any_spelling(secret).sub(MASK, text)
    return redact_url(_BAD_HEADER.sub(rf"\1{MASK}", text))


@functools.cache
def _any_spelling(secret: str) -> re.Pattern[str]:
    """Match a secret as it is, and as `repr`, JSON, a URL or XML escape it."""
    return re.compile(
        "".join(
            char if char.isascii() and char.isalnum() else f"(?:{re.escape(char)}|{_ESCAPED})"
            for char in secret
        )
    )


def redact_url(text: str) -> str:
    """Mask only the credentials and queries of URLs, and leave their paths usable."""
    return _QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(f"{MASK}@", text))
