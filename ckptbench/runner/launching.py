"""Choose the launcher for a command, or find that this process only follows."""

import hashlib
from collections.abc import Callable
from importlib.util import find_spec

from ckptbench.errors import UsageError
from ckptbench.launch.allocation import find_membership
from ckptbench.launch.joined import JoinedLauncher
from ckptbench.launch.launcher import Launcher
from ckptbench.launch.local import LocalLauncher
from ckptbench.launch.wire import Join
from ckptbench.options.option import option_name
from ckptbench.planning.request import Request
from ckptbench.planning.secrets import Secrets
from ckptbench.redaction import MASK, is_secret, redact_url

_FOR_RAY = ("ray_address", "ranks_per_node", "gpus_per_rank")


def allocation_member(command: list[str], request: Request) -> Join | None:
    """Describe how this process joins the allocation that started it, if one did."""
    invocation = request.invocation
    place = find_membership(launcher_name(request), timeout_s=invocation.launch_timeout_s)
    if place is None:
        return None
    shared = {
        "target": invocation.target,
        "storage_option": [
            (name, MASK if is_secret(name, value) else value)
            for name, value in invocation.storage_option
        ],
        "between": bool(invocation.between),
        "rounds": invocation.rounds,
    }
    given = {**request.settings, **shared}
    options = {f"--{option_name(field)}": value for field, value in given.items()}
    digests = {
        name: hashlib.sha256(redact_url(repr(value)).encode()).hexdigest()[:12]
        for name, value in (options | {"the command": command}).items()
    }
    return Join(place, digests)


def launcher_name(request: Request) -> str:
    invocation = request.invocation
    for_ray = [name for name in _FOR_RAY if getattr(invocation, name) is not None]
    if invocation.launcher == "auto" and invocation.ray_address:
        return "ray"
    if for_ray and invocation.launcher != "ray":
        raise UsageError(f"--{option_name(for_ray[0])} needs --launcher ray")
    return invocation.launcher


def open_launcher(
    request: Request, secrets: Secrets, notice: Callable[[str], None], join: Join | None = None
) -> Launcher:
    if join:
        return JoinedLauncher(join, secrets, request.invocation.launch_timeout_s, notice)
    if launcher_name(request) != "ray":
        return LocalLauncher(secrets)
    if not find_spec("ray"):
        raise UsageError("--launcher ray needs: pip install 'ckptbench[ray]'")
    from ckptbench.launch.raycluster import RayLauncher

    return RayLauncher(request, secrets, notice)


def most_ranks(request: Request) -> int | None:
    ranks: int | None = max(request.settings.get("ranks", ()), default=None)
    return ranks
