"""On a bucket that keeps deleted data, ours goes for good, or the user is told beforehand."""

import json
import re
import shutil
import uuid
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
import pytest
from msgspec import structs

from ckptbench.units import parse_size
from tests.support.command import ONCE, TINY
from tests.support.proxy import Answer, proxied, s3_error
from tests.support.servers import contents, flags, reach, through_fsspec, with_options

pytestmark = pytest.mark.skipif(not shutil.which("minio"), reason="needs MinIO's policies")
SYNC = (*TINY, "--strategy", "sync")
THEIRS = {"runs/notes.txt": 3, "runs/ckptbench-theirs/step-000001/manifest.json": 3}


def client_of(target, service="s3"):
    keys = {f"aws_{name}": target.options[name] for name in ("access_key_id", "secret_access_key")}
    return boto3.client(service, endpoint_url=target.endpoint_url, **keys)


@pytest.fixture
def versioned(s3_server):
    """It has files of another owner, each with two versions and a delete marker."""
    client, bucket = client_of(s3_server), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for key in THEIRS:
        for body in (b"old", b"new"):
            client.put_object(Bucket=bucket, Key=key, Body=body)
        client.delete_object(Bucket=bucket, Key=key)
    return structs.replace(s3_server, place=f"s3://{bucket}/runs")


def held(target):
    """Count each key's versions and markers, past our own listings."""
    page = client_of(target).list_object_versions(Bucket=target.bucket_and_prefix()[0])
    keys = [each["Key"] for kind in ("Versions", "DeleteMarkers") for each in page.get(kind, ())]
    return {key: keys.count(key) for key in keys}


def without_version_deletes(target):
    statements = [
        {"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]},
        {"Effect": "Deny", "Action": ["s3:DeleteObjectVersion"], "Resource": ["arn:aws:s3:::*"]},
    ]
    keys = client_of(target, "sts").assume_role(
        RoleArn="arn:aws:iam::123456789012:role/limited",
        RoleSessionName="test",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
    )["Credentials"]
    return with_options(
        target,
        access_key_id=keys["AccessKeyId"],
        secret_access_key=keys["SecretAccessKey"],
        session_token=keys["SessionToken"],
    )


@pytest.mark.parametrize("client", ["boto3", "obstore", "fsspec"])
def test_a_run_leaves_no_version_and_spares_those_of_others(cli, versioned, client):
    place = flags(through_fsspec(versioned)) if client == "fsspec" else flags(versioned)
    chosen = () if client == "fsspec" else ("--client", client)
    done = cli("run", *place, *chosen, *SYNC, "--iterations", 2, "--keep-last", 1)
    assert held(versioned) == THEIRS and "billed" not in done.stderr


def test_retention_bounds_what_the_bucket_holds_while_the_run_goes_on(cli, versioned):
    running = cli.start("run", *flags(versioned), *SYNC, "--duration", "1h", "--keep-last", 2)
    running.wait_for("save 8:")
    running.popen.kill()
    running.assert_nothing_left()
    steps = {key.partition("step-")[2][:6] for key in held(versioned).keys() - THEIRS.keys()}
    assert 2 <= len(steps - {""}) <= 3
    cli("clean", versioned.place, *reach(versioned), "--yes")
    assert held(versioned) == THEIRS


def test_without_the_right_a_run_says_what_stays_and_clean_finds_it_later(cli, versioned):
    limited = without_version_deletes(versioned)
    options = (*flags(limited), *SYNC, "--ranks", 2, "--iterations", 3)
    done = cli("run", *options, "--concurrency", 4)
    assert done.stderr.index("2 MiB would stay") < done.stderr.index("[1/1]")
    refused = cli("clean", versioned.place, *reach(limited), "--yes", code=3)
    assert "as old versions" in refused.errors[0]

    [run] = cli("clean", versioned.place, *reach(versioned), "--yes", "--json").json["runs"]
    assert run["removed"] and run["size_bytes"] > 2 * 2**20 and held(versioned) == THEIRS


def test_what_would_stay_covers_the_search_for_a_concurrency(cli, versioned):
    done = cli("run", *flags(without_version_deletes(versioned)), *SYNC, "--iterations", 1)
    stated = re.search(r"up to (.+?) would stay", done.stderr)[1]
    page = client_of(versioned).list_object_versions(Bucket=versioned.bucket_and_prefix()[0])
    assert 0 < sum(version["Size"] for version in page["Versions"]) <= parse_size(stated)


def test_clean_goes_on_past_versions_that_it_may_not_delete(cli, versioned):
    limited = without_version_deletes(versioned)
    for kept in ((), ("--keep-data",)):
        cli("run", *flags(limited), *SYNC, *ONCE, *kept)
    cli("clean", versioned.place, *reach(limited), "--all", "--yes", code=3)
    assert contents(versioned) == {}


def test_clean_frees_what_retention_left_of_a_kept_run(cli, versioned):
    options = ("--iterations", 3, "--keep-last", 1, "--keep-data", "--json")
    done = cli("run", *flags(without_version_deletes(versioned)), *SYNC, *options)
    cli("clean", versioned.place, *reach(versioned), "--yes")
    assert len(held(versioned)) == len(THEIRS) + len(contents(versioned))
    cli("restore", done.json["cases"][0]["location"], *reach(versioned))


@pytest.mark.parametrize(
    "large",
    [("--duration", "1s"), ("--stream", "--size-per-rank", "100GiB", "--ranks", 2)],
    ids=["long", "large"],
)
def test_a_run_that_would_leave_much_is_refused(cli, versioned, large):
    options = (*flags(without_version_deletes(versioned)), *SYNC, *large)
    assert "then refuses without --allow-leftovers" in cli("plan", *options).stderr
    assert "--allow-leftovers" in cli("run", *options, code=2).errors[0]
    assert not any("step-" in key for key in held(versioned).keys() - THEIRS.keys())


def test_the_option_accepts_it(cli, versioned):
    options = (*flags(without_version_deletes(versioned)), *SYNC, "--duration", "0.2s")
    [case] = cli("run", *options, "--allow-leftovers", "--json").json["cases"]
    assert "deletes-kept" in {warning["code"] for warning in case["warnings"]}


def test_a_bucket_that_refuses_every_delete_is_told_of_too(cli, s3):
    def rule(request):
        return s3_error(403, "AccessDenied") if "?delete" in request.url else None

    with proxied(s3, rule) as proxy:
        done = cli("run", *flags(proxy.target), *SYNC, "--duration", "1s", code=2)
    assert "it refuses deletes" in done.errors[0]


def as_json(document):
    return Answer(200, json.dumps(document).encode(), {"Content-Type": "application/json"})


@pytest.mark.parametrize("may_ask", [True, False], ids=["bucket's policy", "object user"])
def test_the_soft_delete_of_gcs_is_found(cli, gcs, may_ask):
    def rule(request):
        if urlsplit(request.path).path.endswith("/b/tests"):
            policy = {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}
            return as_json(policy) if may_ask else Answer(403)
        return as_json({"items": [{"name": "x"}]}) if "softDeleted=true" in request.url else None

    with proxied(gcs, rule) as proxy:
        options = (*flags(proxy.target), *SYNC, "--ranks", 2)
        assert "soft delete" in cli("run", *options, "--duration", "1s", code=2).errors[0]
        assert "512 KiB would stay" in cli("run", *options, *ONCE).stderr
        assert "512 KiB stays" in cli("plan", *options, *ONCE).stderr


def test_the_noncurrent_generations_of_gcs_are_deleted(cli, gcs):
    """The emulator has no versioning, so the proxy plays it."""
    noncurrent, deleted = {}, []

    def rule(request):
        url = urlsplit(request.path)
        name, query = unquote(url.path.partition("/o/")[2]), parse_qs(url.query)
        if request.method == "DELETE" and "generation" in query:
            deleted.append(noncurrent.pop(query["generation"][0]))
            return Answer(204)
        if request.method == "DELETE":
            noncurrent[str(uuid.uuid4().int)] = name
        elif "versions" in query:
            old = {"size": "1", "timeDeleted": "2026-01-01T00:00:00Z"}
            items = [{"name": n, "generation": g, **old} for g, n in list(noncurrent.items())]
            return as_json(
                {"items": [i for i in items if i["name"].startswith(query["prefix"][0])]}
            )
        return None

    with proxied(gcs, rule) as proxy:
        cli("run", *flags(proxy.target), *SYNC, *ONCE)
    assert noncurrent == {} and sum("large" in name for name in deleted) == 2
