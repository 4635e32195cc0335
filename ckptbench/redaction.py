"""Keep secrets out of results, logs and errors."""

import functools
import os
import re

MASK = "***"
SECRET_NAME = re.compile(r"secret|passw|token|credential|signature|key|sas|auth|connection", re.I)
# These name a key that a store encrypts with, or count something. They open nothing.
_HARMLESS_NAME = re.compile(r"\w*kms_?key_?(id|name)|max_pool_connections", re.I)

SECRET_VARIABLES = (
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID", "AZURE_CLIENT_SECRET"),
    *("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_SAS_TOKEN"),
    *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
)
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s@]*|[^/\s:]*:[^\s@]*)@(?:[^/\s@]*@)*")
_QUERY = re.compile(r"(://[^\s?'\"]*\?)[^\s'\"]+")
_ESCAPED = r"(?:\\{1,4}(?:x\w\w|u\w{4}|U\w{8}|[^\\])|%(?:25)?\w\w|&#?\w+;){1,4}?|[+ ]"
# HTTP libraries quote a header that they refuse, which may hold a secret that we never saw.
_BAD_HEADER = re.compile(r"(header value:? )b?['\"].*", re.I)
_SAS_SIGNATURE = re.compile(r"(?<=[?&]sig=)[^&\s'\"]+")
# Shorter values would match ordinary words, and no service issues them.
_MIN_SECRET_LENGTH = 6
_secrets: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Tell whether a storage option may hold a credential, also inside a value that is JSON."""
    names = name.rpartition(":")[2]
    if value.lstrip().startswith("{"):
        names += " " + " ".join(re.findall(r'"([^"]*)"\s*:', value))
    return bool(SECRET_NAME.search(_HARMLESS_NAME.sub("", names)))


def secrets_in_urls(text: str) -> list[str]:
    """List what `redact_url` masks, each with the `@` after it or the `?` before it."""
    queries = [match[0].removeprefix(match[1][:-1]) for match in _QUERY.finditer(text)]
    return [*_USER_INFO.findall(text), *queries]


def remember(secret: str) -> None:
    """Mask this value wherever this process prints or stores text."""
    _secrets.add(secret)


def redact(text: str) -> str:
    known = _secrets | {os.environ.get(name, "") for name in SECRET_VARIABLES}
    for secret in sorted(map(str.strip, known), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = _any_spelling(secret).sub(MASK, text)
    return redact_url(_BAD_HEADER.sub(rf"\1{MASK}", _SAS_SIGNATURE.sub(MASK, text)))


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
