"""Ray Train, which uploads a folder that the job's own code has written."""

from __future__ import annotations

from typing import Any, Iterator

from .declaration import Stack
from .layouts import Registry
from .plain import OF_OWN_CODE


def _registered(snapshot: Any) -> Iterator[str]:
    for result in (*snapshot["checkpoint_results"], snapshot["latest_checkpoint_result"]):
        if result:
            yield result["checkpoint_dir_name"]


RAY = Stack(
    "ray-train",
    "Ray Train",
    ("ray",),
    (),
    OF_OWN_CODE,
    registry=Registry(
        "checkpoint_manager_snapshot.json",
        _registered,
        r"checkpoint_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{6}",
    ),
)
