"""Tell of each option that applies to no case of a request."""

from collections.abc import Collection, Iterator, Sequence

from ckptbench.errors import UsageError
from ckptbench.planning.option import option_name
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target
from ckptbench.planning.workloads.kinds import SHAPING_FIELDS, Workload


def ignored_options(
    request: Request, targets: Sequence[Target], workloads: Collection[Workload], drill: bool
) -> Iterator[str]:
    given, backends = request.settings, {target.backend for target in targets}
    for name in ("direct", "fsync") if "local" not in backends else ():
        if given.get(name) is False:
            yield f"--no-{name} applies only to folders, and is ignored"
    if backends == {"local"} and "endpoint_url" in given:
        raise UsageError("--endpoint-url needs a bucket: add --target s3://BUCKET or gs://BUCKET")
    if backends == {"local"} and request.invocation.storage_option:
        yield "--storage-option does not apply to folders, and is ignored"
    if given.get("keep_data") and any(target.sandbox for target in targets):
        yield "--keep-data keeps nothing in a sandbox, which ends with the run"
    for field in given:
        if field in SHAPING_FIELDS and (others := [w for w in workloads if field not in w.fields]):
            names = ", ".join(workload.name for workload in others)
            yield f"--{option_name(field)} does not apply to {names}, and is ignored there"
        if field.startswith("dcp_") and "dcp" not in given.get("engine", ()):
            yield f"--{option_name(field)} needs --engine dcp, and is ignored"
    for field in ("iterations", "warmup", "interval_s") if drill else ():
        if field in given:
            yield f"--{option_name(field)} is ignored: --steps and --save-every set a drill's saves"
    if "staging_dir" in given and "staged" not in given.get("strategy", ()):
        yield "--staging-dir needs --strategy staged, and is ignored"
