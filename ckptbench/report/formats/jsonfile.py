"""Any of our structs as indented JSON."""

import io
import json
from typing import Any

import msgspec
from msgspec import structs

from ckptbench.analysis.schema import Case, Result


def to_json(value: object, indent: int | None = 1) -> str:
    """A long run's result is converted one sample at a time, so that it takes little memory."""
    encoder, text = json.JSONEncoder(indent=indent, allow_nan=False, default=_plain), io.StringIO()
    text.writelines(encoder.iterencode(value) if indent else [encoder.encode(value)])
    text.write("\n")
    return text.getvalue()


def _plain(value: Any) -> Any:
    if isinstance(value, Result | Case):
        return structs.asdict(value)
    return msgspec.to_builtins(value, str_keys=True)
