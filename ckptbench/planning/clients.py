"""Check a case against what its storage client can do."""

from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.specs.method import Method
from ckptbench.specs.stores import (
    Client,
    StoreKind,
    client_for,
    clients_of,
    has_choice_of_client,
)


def usual_client(method: Method, kind: StoreKind, bucket: str = "") -> Client:
    """Pick the fastest client for the ceiling, a framework's own way, or else the kind's SDK."""
    if method.engine_spec.is_ceiling:
        return fastest_client(kind, bucket)
    if method.engine_spec.uses_fsspec and not method.strategy_spec.stages:
        return next((c for c in clients_of(kind) if c.is_for_frameworks), client_for(kind))
    return client_for(kind)


def fastest_client(kind: StoreKind, bucket: str) -> Client:
    for client in clients_of(kind):
        endings = tuple(ending for ending, _ in client.refuses_buckets)
        if client.is_for_the_ceiling and not bucket.endswith(endings):
            return client
    return client_for(kind)


def readers_client(config: Config, location: Target) -> str:
    """Take a framework's own way, unless that could not open what was kept without it."""
    usual = usual_client(config, location.kind, location.bucket_and_prefix()[0])
    can_serve = usual.is_installed and not location.options.keys() & set(usual.refuses)
    if can_serve or config.engine_spec.is_opaque:
        return usual.name
    return client_for(location.kind).name


def checked_client(config: Config, target: Target) -> Client:
    """Pick the client of a case. Where a kind of store has only one, `--client` does not apply."""
    usual = usual_client(config, target.kind, target.bucket_and_prefix()[0])
    client = client_for(target.kind, config.client or usual.name)
    if client.is_for_frameworks:
        _check_frameworks_own(config, target, client, usual)
    if has_choice_of_client(target.kind) and config.client not in (None, client.name):
        names = ", ".join(each.name for each in clients_of(target.kind))
        raise UsageError(f"--client {config.client} cannot reach {target.backend}; {names} can")
    if client.extra and not client.is_installed:
        raise UsageError(
            f"--client {client.name} needs: pip install 'ckptbench[{client.extra[1]}]'"
        )
    for option in target.options:
        if option in client.refuses:
            raise UsageError(f"--client {client.name} cannot honour the storage option {option}")
    for ending, what in client.refuses_buckets:
        if target.bucket_and_prefix()[0].endswith(ending):
            raise UsageError(f"--client {client.name} cannot reach {what}; boto3 can")
    can_have = [usual] if config.engine_spec.is_opaque else [usual, client_for(target.kind)]
    if config.engine_spec.owns_io and not (client in can_have or config.strategy_spec.stages):
        raise UsageError(
            f"--client {client.name} cannot reach the {config.engine} engine's own I/O"
        )
    return client


def _check_frameworks_own(config: Config, target: Target, client: Client, usual: Client) -> None:
    if client is not usual:
        raise UsageError(
            f"--client {client.name} is a framework's own way to a bucket; for the "
            f"{config.engine} engine under {config.strategy}, give --backend fsspec"
        )
    other = ""
    if not config.engine_spec.is_opaque:
        other = f"; or measure it with a tuned client, by --client {client_for(target.kind).name}"
    subject = f"the {config.engine} engine reaches {target.backend} through fsspec, which"
    if client.extra and not client.is_installed:
        raise UsageError(f"{subject} needs: pip install 'ckptbench[{client.extra[1]}]'{other}")
    for option in target.options:
        if option in client.refuses:
            raise UsageError(f"{subject} cannot honour the storage option {option}{other}")
