"""A role's or an SSO's token goes to its issuer, and never to a custom S3 endpoint."""

import hashlib
import json
import os
import shutil
from contextlib import contextmanager
from unittest import mock

import boto3
import pytest

from ckptbench.backends.s3 import credentialpipe
from tests.support.command import ONCE, TINY
from tests.support.engines import engine_file
from tests.support.needs import thorough
from tests.support.proxy import Answer, proxied
from tests.support.servers import store_at

pytestmark = pytest.mark.skipif(not shutil.which("minio"), reason="needs MinIO's temporary keys")
TOKEN, ROLE = "the-token-of-this-pod", "arn:aws:iam::123456789012:role/training"
STS_ANSWER = """\
<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>{AccessKeyId}</AccessKeyId><SecretAccessKey>{SecretAccessKey}</SecretAccessKey>
<SessionToken>{SessionToken}</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""
OWN_ENGINE = """
import io, boto3, torch

def place(folder):
    bucket, _, key = folder.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": f"{key}/state.pt"}

def save(state, folder):
    torch.save(state, body := io.BytesIO())
    boto3.client("s3").put_object(**place(folder), Body=body.getvalue())

def load(state, folder):
    body = boto3.client("s3").get_object(**place(folder))["Body"].read()
    for name, tensor in torch.load(io.BytesIO(body)).items():
        state[name].copy_(tensor)
"""


@contextmanager
def issuer(s3, folder, kind):
    """Yield the variables of a user whose profile gets MinIO's temporary keys from a server."""
    root = {f"aws_{name}": s3.options[name] for name in ("access_key_id", "secret_access_key")}
    sts = boto3.client("sts", endpoint_url=s3.endpoint_url, **root)
    keys = sts.assume_role(RoleArn=ROLE, RoleSessionName="test")["Credentials"]

    def issue(request):
        assert TOKEN in f"{request.headers}{request.body}"
        if kind == "role":
            return Answer(200, STS_ANSWER.format(**keys).encode())
        named = {name[0].lower() + name[1:]: str(value) for name, value in keys.items()}
        return Answer(200, json.dumps({"roleCredentials": named | {"expiration": 4e12}}).encode())

    (folder / "token").write_text(TOKEN)
    (cache := folder / ".aws/sso/cache").mkdir(parents=True)
    cached = {"accessToken": TOKEN, "expiresAt": "2099-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(b'start').hexdigest()}.json").write_text(json.dumps(cached))
    profiles = {
        "role": f"role_arn = {ROLE}\nweb_identity_token_file = {folder}/token",
        "sso": "sso_start_url = start\nsso_region = us-east-1\n"
        "sso_account_id = 1\nsso_role_name = r",
    }
    with proxied(s3, issue) as server:
        url = server.target.endpoint_url
        services = "".join(f"{name} =\n  endpoint_url = {url}\n" for name in ("sts", "sso"))
        config = f"[default]\n{profiles[kind]}\nservices = own\n[services own]\n{services}"
        (folder / "config").write_text(config)
        no_keys = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
        yield no_keys | {"HOME": str(folder), "AWS_CONFIG_FILE": str(folder / "config")}


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        ("role", ("--client", "boto3,obstore,s3torchconnector")),
        ("sso", ("--client", "boto3,obstore,s3torchconnector")),
        ("role", ("--engine", "mine.py")),
        thorough("sso", ("--engine", "mine.py")),
        ("role", ("--backend", "fsspec")),
    ],
    ids=str,
)
def test_the_run_works_and_the_store_never_sees_the_token(cli, s3, kind, way):
    leaks = []

    def watch(request):
        if TOKEN in f"{request.headers}{request.body[:9999]}":
            leaks.append(request.url)

    engine_file(cli, OWN_ENGINE)
    with issuer(s3, cli.folder, kind) as env, proxied(s3, watch) as store:
        place = ("--target", s3.place, "--endpoint-url", store.target.endpoint_url)
        work = (*TINY, *ONCE, "--ranks", 1, "--strategy", "sync")
        cli("run", *place, *work, *way, env=env, cold=True)
    assert leaks == []


def test_the_connector_does_not_ask_for_credentials_for_each_request(s3, monkeypatch):

    asked, line = [], credentialpipe._line
    monkeypatch.setattr(credentialpipe, "_line", lambda session: asked.append(1) or line(session))
    with mock.patch.dict(os.environ), store_at(s3, client="s3torchconnector") as store:
        for number in range(30):
            store.backend.put(str(number), memoryview(b"data"))
    assert 1 <= len(asked) < 10
