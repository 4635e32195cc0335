"""Pass a store's address and keys on to a user's own engine, in the variables that AWS defines."""

import os
import tempfile
from pathlib import Path

import botocore.config
import botocore.httpsession
import botocore.session

from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_VARIABLES

_VARIABLES = {
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "profile": ("AWS_PROFILE",),
}
_ISSUERS_OF_CREDENTIALS = ("sts", "sso", "sso-oidc")


def share_access(target: Target) -> None:
    options = target.options
    if "profile" in options:
        os.environ["AWS_PROFILE"] = options["profile"]
    if target.endpoint_url:
        share_endpoint(target.endpoint_url)
    if "access_key_id" in options or "profile" in options:
        for name in SECRET_VARIABLES:
            os.environ.pop(name, None)
    for option, names in _VARIABLES.items():
        if options.get(option):
            os.environ.update(dict.fromkeys(names, options[option]))
    if "ca_bundle" in options:
        os.environ["AWS_CA_BUNDLE"] = _with_usual_authorities(options["ca_bundle"])


def share_endpoint(url: str) -> None:
    """Name the store's address, without sending a role's token there.

    AWS's connector reads only `AWS_ENDPOINT_URL`, and without it would take the store's keys to
    AWS. That variable holds for every service, so those that issue credentials are pinned first.
    """
    session = botocore.session.get_session()
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    region = session.get_config_variable("region") or "us-east-1"
    sso_region = _sso_region(session) or region
    for service in _ISSUERS_OF_CREDENTIALS:
        client = session.create_client(
            service, region if service == "sts" else sso_region, config=unsigned
        )
        variable = f"AWS_ENDPOINT_URL_{service.upper().replace('-', '_')}"
        os.environ[variable] = client.meta.endpoint_url
    os.environ.update(AWS_ENDPOINT_URL=url, AWS_ENDPOINT_URL_S3=url)


def _sso_region(session: botocore.session.Session) -> str | None:
    profile = session.get_scoped_config()
    sso_session = session.full_config.get("sso_sessions", {}).get(profile.get("sso_session"), {})
    region: str | None = (profile | sso_session).get("sso_region")
    return region


def _with_usual_authorities(ca_bundle: str) -> str:
    """Copy a private bundle, and add the authorities that the issuers of credentials need."""
    usual = os.environ.get("AWS_CA_BUNDLE") or botocore.httpsession.get_cert_path(True)
    with tempfile.NamedTemporaryFile(suffix=".pem", delete=False) as joined:
        joined.write(b"\n".join(Path(each).read_bytes() for each in (ca_bundle, usual)))
    return joined.name
