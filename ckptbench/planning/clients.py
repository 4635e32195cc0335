"""Check a case against what its storage client can do."""

from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.specs.stores import Client, client_for, clients_of, has_choice_of_client


def checked_client(config: Config, target: Target) -> Client:
    """Pick the client of a case. Where a kind of store has only one, `--client` does not apply."""
    client = client_for(target.kind, config.client)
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
            raise UsageError(f"--client {client.name} cannot reach {what}; the default client can")
    is_default = client is client_for(target.kind)
    if config.engine_spec.owns_io and not (is_default or config.strategy_spec.stages):
        raise UsageError(
            f"--client {client.name} cannot reach the {config.engine} engine's own I/O"
        )
    return client
