"""Tell of each option that applies to no case of a request."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ckptbench.errors import UsageError
from ckptbench.options.option import option_name
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target
from ckptbench.specs.engines import ENGINE_OF_OPTION, engine_spec
from ckptbench.specs.stores import has_choice_of_client
from ckptbench.specs.strategies import STRATEGIES
from ckptbench.workloads.kinds import Workload
from ckptbench.workloads.shape import SHAPING_FIELDS


def ignored_options(
    request: Request, targets: Sequence[Target], workloads: Collection[Workload], drill: bool
) -> Iterator[str]:
    """Yield a notice for each option that has no effect, or less than the user may expect."""
    given = request.settings
    is_folder = [target.kind.is_file_system for target in targets]
    only_folders = all(is_folder)
    engines = given.get("engine") or [each.habits.engine for each in workloads if each.habits]
    if not any(is_folder):
        for name in ("direct", "fsync"):
            if given.get(name) is False:
                yield f"--no-{name} applies only to folders, and is ignored"
    if only_folders and "endpoint_url" in given:
        raise UsageError(
            "--endpoint-url needs a bucket: add --target s3://BUCKET, gs://BUCKET or az://CONTAINER"
        )
    if only_folders and request.invocation.storage_option:
        yield "--storage-option does not apply to folders, and is ignored"
    if "client" in given and not any(has_choice_of_client(target.kind) for target in targets):
        yield "--client applies only to the s3, gcs and azure backends, and is ignored"
    if given.get("keep_data") and any(target.sandbox for target in targets):
        yield "--keep-data keeps nothing in a sandbox, which ends with the run"
    for field in given:
        shapes = field in SHAPING_FIELDS and not (field == "world_size" and given.get("whole_job"))
        if shapes and (others := [each for each in workloads if field not in each.fields]):
            names = ", ".join(workload.name for workload in others)
            yield f"--{option_name(field)} does not apply to {names}, and is ignored there"
        if (owner := ENGINE_OF_OPTION.get(field)) and owner.name not in engines:
            yield f"--{option_name(field)} needs --engine {owner.name}, and is ignored"
    if not only_folders:
        yield from _overruled_on_object_stores(given)
    for field in ("iterations", "warmup", "interval_s"):
        if drill and field in given:
            yield f"--{option_name(field)} is ignored: --steps and --save-every set a drill's saves"
    if "iterations" in given and "duration_s" in given:
        yield "--iterations is ignored: --duration sets the number of saves"
    if given.get("phases") == "save" and request.invocation.between:
        yield "--between is ignored, as nothing is loaded; give it to `restore`"
    if given.get("phases") == "save" and not given.get("keep_data"):
        yield "the checkpoints are removed unread; --keep-data leaves them for `restore`"
    stages = any(STRATEGIES[name].stages for name in given.get("strategy", ()))
    if "staging_dir" in given and not stages:
        yield "--staging-dir needs --strategy staged, and is ignored"


def _overruled_on_object_stores(given: Mapping[str, Any]) -> Iterator[str]:
    for name in given.get("engine", ()):
        for field, values in engine_spec(name).on_object_stores:
            if not set(given.get(field, [None])) <= set(values):
                usual = f"--{option_name(field)} {values[0]}"
                yield f"where {name} has no file system, it takes {usual}"
