"""Set boto3's S3 client up for long transfers, with the user's credentials and storage options.

That client is botocore's. The package boto3 is not required, since s3fs pins botocore to a few
releases, and pip would try hundreds of releases of boto3 to find one that fits.
"""

import base64
import hashlib
import os
import re
from typing import Any

import botocore.config
import botocore.handlers
import botocore.session

from ckptbench.backends.base import Backend
from ckptbench.backends.http.spreading import spread_connections
from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_VARIABLES
from ckptbench.version import __version__

_KEY_OPTIONS = ("access_key_id", "secret_access_key", "session_token")
SESSION_OPTIONS = (*_KEY_OPTIONS, "region", "profile")
_AWS_REGION = re.compile(r"[a-z]{2}(-[a-z]+)+-\d")
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # S3 Express takes no MD5.


def new_session(target: Target) -> Any:
    for name in SECRET_VARIABLES:  # A file with Windows line ends leaves one in each value.
        if name in os.environ:
            os.environ[name] = os.environ[name].strip()
    session, options = botocore.session.get_session(), target.options
    # All ranks of a host ask its metadata service at once, and by default get one try.
    tries = "metadata_service_num_attempts"
    session.set_config_variable(tries, max(session.get_config_variable(tries), 3))
    given = {name: options[name].strip() for name in SESSION_OPTIONS if name in options}
    if "profile" in given:
        session.set_config_variable("profile", given["profile"])
    # A role's credentials come from the session's region, and AWS has none called "auto".
    if _AWS_REGION.fullmatch(given.get("region", "")):
        session.set_config_variable("region", given["region"])
    if any(keys := [given.get(name) for name in _KEY_OPTIONS]):
        session.set_credentials(*keys)
    session.get_credentials()  # Later, it would take the region of the last client.
    return session


def new_client(session: Any, backend: Backend, endpoint_url: str | None) -> Any:
    options = backend.target.options
    # A signed or checksummed payload is hashed on the client, which then limits the rate.
    # Every load is verified byte for byte in any case.
    s3_settings: dict[str, object] = {"payload_signing_enabled": False}
    if "addressing_style" in options:
        s3_settings["addressing_style"] = options["addressing_style"].lower()
    client = session.create_client(
        "s3",
        endpoint_url=endpoint_url,
        region_name=options.get("region", "").strip() or None,
        verify=options.get("ca_bundle"),
        config=botocore.config.Config(
            max_pool_connections=backend.config.concurrency + 2,
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=backend.timeouts_s[0],
            read_timeout=backend.timeouts_s[1],
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            parameter_validation=False,
            tcp_keepalive=True,
            # The default one is put together anew, twice, for every request.
            user_agent=f"ckptbench/{__version__}",
            s3=s3_settings,
        ),
    )
    spread_connections(client._endpoint.http_session._manager, backend.meter)
    # Waiting for "100 Continue" costs every upload a round trip.
    client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)
    client.meta.events.register("before-parse.s3.GetObject", _drop_date)
    if not backend.target.bucket_and_prefix()[0].endswith(_DIRECTORY_BUCKETS):
        client.meta.events.register("before-call.s3.DeleteObjects", _add_content_md5)
    return client


def _add_content_md5(params: dict[str, Any], **_: object) -> None:
    """Add an MD5 to a delete. boto3 sends only a CRC, which many compatible stores refuse."""
    digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
    params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


def _drop_date(response_dict: dict[str, Any], **_: object) -> None:
    """Drop an answer's date. Nothing uses it, and parsing it slows a small read."""
    response_dict["headers"].pop("Last-Modified", None)
