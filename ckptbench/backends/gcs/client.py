"""Google's client, on a session that suits long transfers."""

import os
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import google.auth
import google.auth.exceptions as auth_errors
import requests
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import AuthorizedSession, Request
from google.cloud import storage

from ckptbench.backends.http.bodies import ViewReader
from ckptbench.backends.http.spreading import spread_connections
from ckptbench.backends.meter import Meter
from ckptbench.errors import UsageError
from ckptbench.options.values import FLAG
from ckptbench.planning.targets import Target
from ckptbench.redaction import redact
from ckptbench.units import KIB

_BLOCK_BYTES = 256 * KIB
_FRESH_S = 10


class Session(AuthorizedSession):  # type: ignore[misc]
    def __init__(self, target: Target, connections: int, meter: Meter) -> None:
        for_tokens = requests.Session()
        self._ca_bundle = target.options.get("ca_bundle")
        for_tokens.verify = self._ca_bundle or True
        super().__init__(_credentials(target), auth_request=Request(for_tokens))
        self._on_progress = meter.advance
        self.configure_mtls_channel()
        for adapter in self.adapters.values():
            adapter.init_poolmanager(2, connections, blocksize=_BLOCK_BYTES)
            spread_connections(adapter.poolmanager, meter)

    def send(self, request: requests.PreparedRequest, **settings: Any) -> Any:
        """Send a large body in pieces. In one, it must leave within the timeout for connecting."""
        if isinstance(view := request.body, memoryview):
            small = len(view) <= _BLOCK_BYTES
            request.body = bytes(view) if small else ViewReader(view, self._on_progress)
        if self._ca_bundle:  # REQUESTS_CA_BUNDLE would win over the session's own setting.
            settings["verify"] = self._ca_bundle
        return super().send(request, **settings)


def client_on(session: Session, target: Target) -> Any:
    # The client would otherwise look the bucket up in the background, during a measurement.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    options = {"api_endpoint": target.endpoint_url} if target.endpoint_url else None
    return storage.Client(None, session.credentials, session, client_options=options)


def _credentials(target: Target) -> Any:
    """Find credentials. Only Google's own hosts get them, unless `anonymous=false` is set."""
    endpoint = target.endpoint_url or os.environ.get("STORAGE_EMULATOR_HOST")
    emulator = endpoint and not str(urlsplit(endpoint).hostname).endswith(".googleapis.com")
    if FLAG.parse(target.options.get("anonymous", str(bool(emulator)))):
        return AnonymousCredentials()
    try:
        return _refreshing_once(google.auth.default(scopes=storage.Client.SCOPE)[0])
    except auth_errors.GoogleAuthError as error:
        raise UsageError(redact(f"no usable Google credentials: {error}")) from error


def _refreshing_once(credentials: Any) -> Any:
    """Have one thread renew the token for all. google-auth lets each that finds it stale do so."""
    refresh, lock, fresh_until_s = credentials.refresh, threading.Lock(), 0.0

    def refresh_once(request: object) -> None:
        nonlocal fresh_until_s
        with lock:
            if not credentials.valid or time.monotonic() > fresh_until_s:
                refresh(request)
                fresh_until_s = time.monotonic() + _FRESH_S

    credentials.refresh = refresh_once
    return credentials
