"""Find the storage account and its credentials, and open a container with Azure's SDK."""

import os
import threading
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import requests
from azure.core.pipeline.transport import RequestsTransport
from azure.core.utils import parse_connection_string
from azure.storage.blob import BlobServiceClient, ContainerClient

from ckptbench.backends.base import Backend
from ckptbench.backends.http.spreading import spread_connections
from ckptbench.errors import UsageError
from ckptbench.options.values import FLAG
from ckptbench.planning.targets import Target
from ckptbench.redaction import redact, remember
from ckptbench.units import GIB, KIB

OPTION_NAMES = (
    *("connection_string", "account_name", "account_key", "sas_token"),
    *("tenant_id", "client_id", "client_secret", "anon", "ca_bundle"),
)
"""They are named as adlfs names them."""
_VARIABLES = {
    "connection_string": ("AZURE_STORAGE_CONNECTION_STRING",),
    "account_name": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
    "sas_token": ("AZURE_STORAGE_SAS_TOKEN",),
}
_CREDENTIALS = {"connection_string", "account_key", "sas_token", "client_secret", "anon"}
_BLOCK_BYTES = 256 * KIB
RENEW_BEFORE_S = 240


@dataclass(frozen=True)
class Account:
    url: str
    name: str | None = None
    key: str | None = None
    sas_token: str | None = None
    identity: Any = None
    """A credential of `azure.identity`, if there is neither a key nor a SAS."""

    @property
    def credential(self) -> Any:
        if self.key:
            return {"account_name": self.name, "account_key": self.key}
        return self.sas_token or self.identity


class _SharedTokens:
    """Has one thread fetch a token for all. With `az login`, each fetch starts a process."""

    def __init__(self, credential: Any) -> None:
        self._credential, self._lock = credential, threading.Lock()
        self._tokens: dict[object, Any] = {}

    def get_token(self, *scopes: str, **how: Any) -> Any:
        key = scopes, how.get("tenant_id"), how.get("claims")
        with self._lock:
            token = self._tokens.get(key)
            if not token or token.expires_on - time.time() < RENEW_BEFORE_S:
                token = self._tokens[key] = self._credential.get_token(*scopes, **how)
            return token


def account_of(target: Target) -> Account:
    given = _with_variables(target.options)
    url, name = target.endpoint_url, given.get("account_name")
    key, sas_token = given.get("account_key"), given.get("sas_token")
    if text := given.get("connection_string"):
        own_url, own_name, own_key, own_sas = _from_connection_string(text)
        if name and own_name and name != own_name and "account_name" in target.options:
            raise UsageError(f"the connection string is for the account {own_name}, not for {name}")
        url, name, key, sas_token = url or own_url, own_name or name, own_key, own_sas
    if not (url or name):
        raise UsageError(
            f"{target.shown} names no storage account; set AZURE_STORAGE_CONNECTION_STRING or "
            "AZURE_STORAGE_ACCOUNT_NAME, or give --storage-option account_name=NAME"
        )
    url = url or f"https://{name}.blob.core.windows.net"
    for secret in filter(None, (key, sas_token)):
        remember(secret)
    if key or sas_token or FLAG.parse(given.get("anon", "false")):
        return Account(url, name or _name_in(url), key, sas_token and sas_token.lstrip("?"))
    if urlsplit(url).scheme != "https":
        raise UsageError(f"{redact(url)} is plain HTTP, which takes only an account key or a SAS")
    return Account(url, name or _name_in(url), identity=_SharedTokens(_identity(given)))


def container_of(backend: Backend, account: Account) -> ContainerClient:
    """Each call of it is one request. Retries are ours, so that they are counted."""
    session = requests.Session()
    for adapter in session.adapters.values():
        assert isinstance(adapter, requests.adapters.HTTPAdapter)
        adapter.init_poolmanager(2, backend.config.concurrency + 2, blocksize=_BLOCK_BYTES)
        spread_connections(adapter.poolmanager, backend.meter)
    connect_s, silence_s = backend.timeouts_s
    transport = RequestsTransport(
        session=session,
        session_owner=False,
        connection_timeout=connect_s,
        read_timeout=silence_s,
        connection_verify=backend.target.options.get("ca_bundle", True),
        connection_data_block_size=_BLOCK_BYTES,
    )
    whole: dict[str, Any] = dict.fromkeys(("max_single_put_size", "max_single_get_size"), 5 * GIB)
    name = backend.target.bucket_and_prefix()[0]
    return ContainerClient(
        account.url, name, account.credential, transport=transport, retry_total=0, **whole
    )


def forget_variables() -> None:
    """adlfs would prefer a credential in the environment to the one that was chosen."""
    for name in _VARIABLES.keys() & _CREDENTIALS:
        for variable in _VARIABLES[name]:
            os.environ.pop(variable, None)


def _with_variables(options: dict[str, str]) -> dict[str, str]:
    """A credential among the options wins over all those in the environment."""
    names = _VARIABLES.keys() - _CREDENTIALS if options.keys() & _CREDENTIALS else _VARIABLES
    found = {name: next(filter(None, map(os.environ.get, _VARIABLES[name])), "") for name in names}
    return {name: value.strip() for name, value in (found | options).items() if value}


def _from_connection_string(text: str) -> tuple[str, str | None, str | None, str | None]:
    remember(text)
    try:
        service = BlobServiceClient.from_connection_string(text)
        sas_token = parse_connection_string(text).get("sharedaccesssignature")
    except ValueError as error:
        raise UsageError(redact(f"Azure's connection string cannot be read: {error}")) from None
    url = service.url.partition("?")[0].rstrip("/")
    return url, service.account_name, getattr(service.credential, "account_key", None), sas_token


def _name_in(url: str) -> str:
    """An emulator has the account in the path of its URL."""
    parts = urlsplit(url)
    return parts.path.strip("/") or str(parts.hostname).partition(".")[0]


def _identity(given: dict[str, str]) -> Any:
    from azure.identity import ClientSecretCredential, DefaultAzureCredential

    if secret := given.get("client_secret"):
        if not given.keys() >= {"tenant_id", "client_id"}:
            raise UsageError("the storage option client_secret needs tenant_id and client_id")
        return ClientSecretCredential(given["tenant_id"], given["client_id"], secret)
    chosen = {"managed_identity_client_id": given["client_id"]} if "client_id" in given else {}
    return DefaultAzureCredential(**chosen)
