"""Places to measure: from what the user typed to a description that any process can open."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from msgspec import Struct, structs

from ckptbench.errors import UsageError, unknown_name
from ckptbench.names import composed, is_name
from ckptbench.planning.request import Request
from ckptbench.redaction import is_secret, redact_url, remember
from ckptbench.specs.stores import (
    AZURE,
    FSSPEC,
    LOCAL,
    STORE_KINDS,
    StoreKind,
    find_store_kind,
    parse_store_kind,
    store_kind,
)

_URL = re.compile(r"([A-Za-z][\w+.-]*(?:::[\w+.-]+)*)://(.*)", re.S)
_WITH_AN_ACCOUNT = re.compile(
    r"\w+://(?P<container>[\w-]+)@(?P<account>\w+)\.(dfs|blob)\.core\.windows\.net(?P<path>/.*|)"
)


class Target(Struct, frozen=True, kw_only=True):
    """A folder or prefix, and how to reach it. It may hold secrets, so no result stores it."""

    name: str
    backend: str
    place: str
    endpoint_url: str | None = None
    options: dict[str, str] = {}
    sandbox: bool = False

    @property
    def kind(self) -> StoreKind:
        return store_kind(self.backend)

    @property
    def endpoint_urls(self) -> list[str]:
        """The addresses of a store that has several."""
        urls = (url.strip().rstrip("/") for url in self.options.get("endpoint_urls", "").split(","))
        return list(dict.fromkeys(filter(None, urls)))

    def child(self, key: str) -> "Target":
        return structs.replace(self, place=f"{self.place.rstrip('/')}/{key}")

    def parent(self) -> tuple["Target", str]:
        """Split the target into the folder above, and its own name in that."""
        above, _, name = self.place.rpartition("/")
        return structs.replace(self, place=above or "/"), name

    @property
    def shown(self) -> str:
        return redact_url(self.place)

    def remember_secrets(self) -> None:
        for key, value in self.options.items():
            if is_secret(key, value):
                remember(value)
        for url in (self.place, self.endpoint_url or "", *self.endpoint_urls):
            if password := re.search(r"://[^/:]*:(.+)@", url):
                remember(password[1])

    def bucket_and_prefix(self) -> tuple[str, str]:
        """Split the target into the bucket, and a key prefix that is empty or ends in a slash."""
        bucket, _, prefix = self.place.partition("://")[2].partition("/")
        return bucket, f"{prefix}/" if prefix else ""


def resolve_targets(request: Request) -> list[Target]:
    """Make a target for each `--target`, and a default one for each backend that has none."""
    wanted = _wanted_kinds(request)
    targets = []
    for typed in request.invocation.target:
        name, place = _name_and_place(typed)
        targets += [locate(place, request, kind.name, name) for kind in _kinds_for(place, wanted)]
    served = {target.kind for target in targets}
    if not wanted and not targets:
        wanted = [LOCAL]
    for kind in wanted:
        if kind not in served:
            targets.append(_default_target(kind, request))
    stores = {
        (target.kind, target.endpoint_url)
        for target in targets
        if target.endpoint_url and target.kind.has_buckets
    }
    if len({url for _, url in stores}) < len(stores):
        raise UsageError(
            "one address cannot serve two kinds of store; give it to one of them, as in "
            "--storage-option s3:endpoint_url=URL"
        )
    return _with_unique_names(targets)


def locate(place: str, request: Request, backend: str | None = None, name: str = "") -> Target:
    """Make the target for one folder or URL."""
    backend = backend or _kinds_for(place, _wanted_kinds(request))[0].name
    target = Target(name=name, backend=backend, place=place)
    if not target.kind.is_file_system:
        options = _options_of(target, request)
        if target.kind is AZURE and (url := _WITH_AN_ACCOUNT.fullmatch(place)):
            place = f"az://{url['container']}{url['path']}"
            options["account_name"] = url["account"]
        endpoint = options.pop("endpoint_url", request.settings.get("endpoint_url"))
        target = structs.replace(target, options=options)
        several = [_checked(url) for url in target.endpoint_urls]
        if "endpoint_urls" in options and not several:
            raise UsageError("--storage-option endpoint_urls: the list is empty")
        if several and _checked(endpoint) not in (None, *several):
            raise UsageError("endpoint_urls takes the place of --endpoint-url; give one of them")
        target = structs.replace(target, endpoint_url=several[0] if several else _checked(endpoint))
    target.remember_secrets()
    return structs.replace(target, place=_normal_place(place, target.kind))


def _wanted_kinds(request: Request) -> list[StoreKind]:
    return list(dict.fromkeys(map(parse_store_kind, request.settings.get("backend", ()))))


def _kinds_for(place: str, wanted: Sequence[StoreKind]) -> list[StoreKind]:
    """Pick those of the wanted kinds that reach a place, or with none wanted, the place's own."""
    url = _URL.fullmatch(place)
    if not url and re.match(r"(s3|gs|gcs|az|abfss?):", place, re.I):
        raise UsageError(f"'{redact_url(place)}' lacks a slash; write it like s3://bucket/prefix")
    if not url and re.match(r"[\w.@-]+:/", place) and not os.path.isdir(place):
        raise UsageError(
            f"'{place}' names a folder on another host; mount it, and give the mount's folder"
        )
    scheme = url[1].lower() if url else LOCAL.name
    if scheme in ("http", "https", "nfs") and FSSPEC not in wanted:
        raise UsageError(
            f"{redact_url(place)} is no target: give a mounted folder, or s3://bucket with the "
            "store's address in --endpoint-url"
        )
    native = find_store_kind(scheme)
    if not wanted:
        if native:
            return [native]
        return [FSSPEC if _fsspec_knows(scheme) else parse_store_kind(scheme)]
    fitting = [kind for kind in wanted if kind == native or not kind.schemes]
    if not fitting:
        names = ",".join(kind.name for kind in wanted)
        raise UsageError(f"--backend {names} cannot reach {redact_url(place)}")
    return fitting


def _fsspec_knows(scheme: str) -> bool:
    from fsspec import available_protocols

    return set(scheme.split("::")) <= set(available_protocols())


def _normal_place(place: str, kind: StoreKind) -> str:
    url = _URL.fullmatch(place)
    if kind.is_file_system or (kind is FSSPEC and not url):
        path = unquote(url[2].removeprefix("localhost")) if url else place
        if not path or "\0" in path:
            raise UsageError("the target's folder has no valid name")
        return os.path.abspath(os.path.expanduser(path))
    if not kind.has_buckets or not url:
        return place.rstrip("/")
    parts = [part for part in url[2].split("/") if part]
    if not parts or not re.fullmatch(r"[\w.-]+", parts[0], re.ASCII):
        raise UsageError(
            f"{redact_url(place)} names no valid bucket; credentials come from the SDK's usual "
            "places, a store's address goes in --endpoint-url, and an access point by its alias"
        )
    if {".", ".."} & set(parts):
        raise UsageError(f"{redact_url(place)}: a prefix cannot hold '.' or '..'")
    return f"{kind.schemes[0]}://{'/'.join(parts)}"


def _name_and_place(typed: str) -> tuple[str, str]:
    name, equals, place = typed.partition("=")
    return (composed(name.strip()), place.strip()) if equals and is_name(name) else ("", typed)


def _options_of(target: Target, request: Request) -> dict[str, str]:
    """Pick a target's storage options. `NAME:KEY` for its name or backend wins over `KEY`."""
    names = [name for name, _ in map(_name_and_place, request.invocation.target) if name]
    scoped: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in request.invocation.storage_option:
        scope, _, option = composed(key).rpartition(":")
        if scope and scope not in names:
            try:
                scope = parse_store_kind(scope).name
            except UsageError:
                error = unknown_name("target or backend", scope, [*names, *STORE_KINDS])
                raise UsageError(f"--storage-option {key}: {error}") from None
        scoped[scope][option] = value
    by_name = scoped[target.name] if target.name else {}
    return scoped[""] | scoped[target.backend] | by_name


def _checked(url: str | None) -> str | None:
    if url is not None and not re.match(r"https?://[^/]", url, re.I):
        raise UsageError(f"the endpoint '{redact_url(url)}' must start with http:// or https://")
    return url and url.rstrip("/")


def _default_target(kind: StoreKind, request: Request) -> Target:
    if kind.is_file_system:
        return locate(".", request, kind.name)
    scheme = kind.schemes[0] if kind.schemes else "PROTOCOL"
    if not kind.has_buckets or "endpoint_url" in request.settings:
        raise UsageError(
            f"--backend {kind.name} needs a place here: add --target {scheme}://BUCKET/PREFIX"
        )
    return Target(name="", backend=kind.name, place=f"{scheme}://sandbox", sandbox=True)


def _with_unique_names(targets: list[Target]) -> list[Target]:
    named: dict[str, Target] = {}
    for target in targets:
        name = target.name or target.backend
        twin = named.get(name)
        if twin and target.name and twin.place != target.place:
            raise UsageError(f"two targets are named '{name}'")
        if twin and target.name:
            name = f"{name}-{target.backend}"
        stem, number = name, 1
        while name in named:
            number += 1
            name = f"{stem}-{number}"
        named[name] = structs.replace(target, name=name)
    return list(named.values())
