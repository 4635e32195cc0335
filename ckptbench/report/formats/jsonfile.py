"""Any of our structs as indented JSON."""

import json

import msgspec


def to_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value, str_keys=True), indent=1, allow_nan=False) + "\n"
