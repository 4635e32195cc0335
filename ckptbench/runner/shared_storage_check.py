"""Before measuring, have every host prove that it sees the storage that the coordinator sees."""

import secrets

import msgspec

from ckptbench.errors import UsageError
from ckptbench.launch.assignment import HostFinding, Probe, seating_of
from ckptbench.launch.fleet import Fleet
from ckptbench.planning.secrets import rewritten
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import listed

_PROBE_ENTRY = "ckptbench.rank.shared_storage_probe:main"


def prove_shared(
    fleet: Fleet, settings: TransferSettings, folder: Target, key: str, *, may_write: bool
) -> frozenset[int]:
    """Have every host look for the file `key`. Returns the hosts that see another folder."""
    if fleet.is_local:
        return frozenset()
    if folder.sandbox or settings.sandbox:
        raise UsageError("a sandbox serves only this host; give --target")
    exchange = secrets.token_hex(8) if may_write and not settings.node_local else None
    concealed = rewritten(folder, fleet.secrets.conceal)
    probe = Probe(settings, concealed, key, exchange, seating_of(fleet.hosts_of(fleet.size)))
    answers: list[bytes] = []
    fleet.run(
        _PROBE_ENTRY,
        msgspec.json.encode(probe),
        ranks=fleet.size,
        preload=[_PROBE_ENTRY.partition(":")[0]],
        hang_timeout_s=settings.hang_timeout_s,
        on_report=answers.append,
    )
    findings = msgspec.json.decode(answers[0], type=list[HostFinding])
    blind = [finding for finding in findings if finding.problem]
    if settings.node_local and may_write:
        if len(seeing := [finding.name for finding in findings if not finding.problem]) > 1:
            raise UsageError(f"--node-local, but {listed(seeing)} share {folder.parent()[0].shown}")
        return frozenset(finding.host for finding in blind)
    if blind:
        hint = ""
        if may_write and folder.kind.is_file_system:
            hint = "; --node-local measures each host's own folder"
        raise UsageError(
            f"{folder.parent()[0].shown} is not the same storage on {fleet.coordinator_name} and "
            f"on {listed([finding.name for finding in blind])}: {blind[0].problem}{hint}"
        )
    return frozenset()
