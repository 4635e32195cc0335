"""Read users' text files as editors really save them, and write ours without tearing them."""

import errno
import io
import json
import os
import re
import secrets
import tomllib
from pathlib import Path
from typing import Any

from ckptbench.errors import UsageError
from ckptbench.units import MIB, format_size

MAX_SETTINGS_BYTES = 16 * MIB

_LONG_NUMBER = re.compile(r"(?<![\d.])\d{20}")


def decode(data: bytes, name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise UsageError(f"{name} cannot be read as text ({error}); save it as UTF-8") from None


def read_text(path: Path, limit_bytes: int = MAX_SETTINGS_BYTES) -> str:
    chunks: list[bytes] = []
    try:
        with path.open("rb") as file:
            while chunk := file.read(MIB):
                chunks.append(chunk)
                if max(len(chunks) * MIB, os.fstat(file.fileno()).st_size) > limit_bytes:
                    raise UsageError(f"{path} is past the limit of {format_size(limit_bytes)}")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return decode(b"".join(chunks), str(path))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply") from None


def parse_json(text: str, name: str) -> Any:
    if not text.strip():
        raise UsageError(f"{name} is empty")
    try:
        return json.loads(text, parse_int=_sane_integer if _LONG_NUMBER.search(text) else None)
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "is cut off" if cut_off else "is not valid JSON, or is cut off"
        raise UsageError(f"{name} {cause}: {error}") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{name} is nested too deeply, or holds an absurd number") from None


def parse_stored_json(data: bytes, name: str) -> Any:
    """Read a file that ckptbench wrote, where what is no text is damage and no editor's doing."""
    if data and not data.strip(b"\0"):
        raise UsageError(f"{name} is damaged: it holds only zero bytes")
    try:
        text = decode(data, name)
    except UsageError:
        raise UsageError(f"{name} is damaged: it is no longer text") from None
    return parse_json(text, name)


def _sane_integer(digits: str) -> int:
    if abs(number := int(digits)) >= 2**64:
        raise ValueError
    return number


def safe_name(text: str) -> str:
    """Make text that came from a file fit to be a part of a file's name."""
    return re.sub(r"^\.|[^\w.-]", "_", text, flags=re.ASCII)[:200]


def check_writable(path: Path) -> None:
    """Refuse now what `write_text` would fail on after a long run. Creates nothing."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    parent = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not parent.is_dir():
        raise UsageError(f"cannot write {path}: {parent} is not a folder")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write {path}: {parent} is not writable")


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that a failure leaves the old one whole."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        temporary = real.with_name(f".ckptbench-{secrets.token_hex(6)}.tmp")
        try:
            temporary.write_bytes(data)
            try:
                temporary.replace(real)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
                    raise
                real.unlink(missing_ok=True)  # A mounted bucket can neither rename nor overwrite.
                real.write_bytes(data)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()
