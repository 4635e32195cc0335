"""What is particular to Azure. A proxy adds the answers that Azurite never gives."""

import json
import os
import re
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import torch
from azure.storage.blob import generate_container_sas
from msgspec import structs

from ckptbench.backends.azure import account
from ckptbench.errors import RejectedError, UsageError
from ckptbench.planning.request import parse_request, run_options
from ckptbench.planning.targets import Target, locate
from ckptbench.redaction import redact
from ckptbench.units import MIB
from tests.backends.test_contract import read, write
from tests.support import servers
from tests.support.needs import thorough
from tests.support.proxy import Answer, first, proxied

CLIENTS = ("azure", "lean")
SMALL = ("--workload", "gb", "--size-per-rank", "3MiB", "--strategy", "sync")
SMALL += ("--iterations", 1, "--warmup", 0)


def opened(target, client=None):
    return servers.store_at(target, backend="azure", client=client, part_size_bytes=MIB)


def connection_string(target):
    name, key = target.options["account_name"], target.options["account_key"]
    return f"AccountName={name};AccountKey={key};BlobEndpoint={target.endpoint_url};"


def refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>on purpose</Message></Error>"
    return Answer(status, body.encode(), {"x-ms-error-code": code})


def test_a_run_finds_its_account_in_the_environment_and_leaks_no_key(cli, azure):
    env = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(azure)}
    place = azure.place.replace("az://", "abfs://")
    done = cli("run", "--target", place, *SMALL, "--json", env=env)
    [case] = done.json["cases"]
    assert (case["config"]["backend"], case["config"]["client"]) == ("azure", "lean")
    assert case["loads"][0]["verified"] and servers.contents(azure) == {}
    assert azure.options["account_key"] not in done.stdout + done.stderr


@pytest.mark.parametrize("engine", ["torch", thorough("dcp"), thorough("lightning")])
def test_frameworks_reach_it_through_adlfs(cli, azure, engine):
    [case] = cli("run", *servers.flags(azure), *SMALL, "--engine", engine, "--json").json["cases"]
    assert case["config"]["client"] == "fsspec" and case["loads"][0]["verified"]


@pytest.mark.thorough
def test_the_sandbox_kept_data_and_a_history(cli, azure):
    assert cli("run", "--backend", "azure", *SMALL, "--json").json["cases"][0]["config"]["sandbox"]
    reach = servers.reach(azure)
    [kept] = cli("run", *servers.flags(azure), *SMALL, "--keep-data", "--json").json["cases"]
    [back] = cli("restore", kept["location"], *reach, "--json").json["cases"]
    assert back["loads"][0]["verified"]
    cli("run", *servers.flags(azure), *SMALL, "-o", "new.json")
    cli("gate", "new.json", "--baseline", f"{azure.place}/history", "--init", "--record", *reach)
    assert len(servers.contents(azure.child("history"))) == 1


def test_verify_reads_a_container(cli, azure, tmp_path):
    torch.save({"weight": torch.ones(1000)}, tmp_path / "model.pt")
    data = (tmp_path / "model.pt").read_bytes()
    with opened(azure) as store:
        write(store, {"step-1/model.pt": data, "step-2/model.pt": data[:-40]})
    done = cli("verify", "--latest", azure.place, *servers.reach(azure))
    assert done.stdout.strip() == f"{azure.place}/step-1"


@pytest.mark.parametrize("client", CLIENTS)
def test_a_sas_serves_and_a_wrong_key_is_named_without_being_shown(azure, client):
    name, key = azure.options["account_name"], azure.options["account_key"]
    expiry = datetime.now(UTC) + timedelta(hours=1)
    sas = generate_container_sas(name, "tests", key, permission="racwdl", expiry=expiry)
    with opened(structs.replace(azure, options={"sas_token": f"?{sas}"}), client) as store:
        write(store, {"a b/é+%": (data := os.urandom(3 * MIB))})
        assert read(store, "a b/é+%", len(data)) == data
    wrong = servers.with_options(azure, account_key=key[::-1].strip("=") + "=")
    with opened(wrong, client) as store, pytest.raises(RejectedError, match="HTTP 403") as raised:
        write(store, {"file": b"1"})
    assert "sig=" not in str(raised.value)


def test_an_error_that_quotes_a_request_shows_no_signature():
    said = redact("Max retries exceeded with url: /data/file?sv=2026&sp=r&sig=abc%2Bdef (Caused")
    assert said.endswith("&sig=*** (Caused")


def test_lean_sends_an_identitys_token_and_renews_it(azure, monkeypatch):
    tokens = (SimpleNamespace(token=f"t{n}", expires_on=time.time() + 3600) for n in range(9))
    identity, seen = SimpleNamespace(get_token=lambda *_: next(tokens)), []

    def accept(request):
        seen.append(request.headers["Authorization"])
        return Answer(201)

    with proxied(azure, accept) as proxy, opened(proxy.target, "lean") as store:
        store.backend.default.account = account.Account(
            proxy.target.endpoint_url, identity=identity
        )
        write(store, {"a": b"1", "b": b"2"})
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3400)
        write(store, {"c": b"3"})
    assert seen == ["Bearer t0", "Bearer t0", "Bearer t1"]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("answer", "is_throttling"),
    [(refusal(503, "ServerBusy"), True), (refusal(500, "OperationTimedOut"), False)],
)
def test_each_retry_is_counted(azure, client, answer, is_throttling):
    rule = first(2, lambda request: "comp=block&" in request.url, answer)
    with proxied(azure, rule) as proxy, opened(proxy.target, client) as store:
        write(store, {"file": (data := os.urandom(3 * MIB))})
        tally = store.meter.take()
        assert read(store, "file", len(data)) == data
    assert sum(each.retries for each in tally.requests) == 2
    assert bool(tally.throttled_s) == is_throttling


@pytest.mark.parametrize("client", CLIENTS)
def test_a_missing_container_is_named(azure, client):
    absent = structs.replace(azure, place="az://absent/prefix")
    with opened(absent, client) as store, pytest.raises(RejectedError, match="'absent' does not"):
        store.backend.listing("")


def test_uncommitted_blocks_are_found_and_dropped_and_an_empty_file_stays(azure):
    with opened(azure) as store:
        write(store, {"step/empty": b""})
        store.backend.begin("step/torn", None).put(0, 0, memoryview(bytes(MIB)))
        assert list(store.backend.open_uploads("step")) == ["step/torn"]
        assert store.backend.abort_uploads("step") == 1
        everything = store.backend.container.list_blobs(
            store.backend.prefix, include=["uncommittedblobs"]
        )
        assert [blob.name.rpartition("/")[2] for blob in everything] == ["empty"]


def test_the_folders_of_a_hierarchical_namespace_are_no_files_and_are_pruned(azure):
    def with_a_namespace(request):
        is_asked = "restype=account" in request.url
        return Answer(200, headers={"x-ms-is-hns-enabled": "true"}) if is_asked else None

    with proxied(azure, with_a_namespace) as proxy, opened(proxy.target, "lean") as store:
        sdk = store.backend.default
        for folder in ("step", "step/rank"):
            sdk.blob(folder).upload_blob(b"", metadata={"hdi_isfolder": "true"})
        assert store.backend.listing("") == {} and not store.backend.exists("step")
        store.backend.prune("step")
        assert list(sdk.entries("")) == []


def listing_of(*blobs):
    return Answer(
        200,
        f"<EnumerationResults><Blobs>{''.join(blobs)}</Blobs></EnumerationResults>".encode(),
        {"Content-Type": "application/xml"},
    )


def blob(name, more="", properties=""):
    size = "<Content-Length>7</Content-Length><BlobType>BlockBlob</BlobType>"
    return f"<Blob><Name>{name}</Name>{more}<Properties>{size}{properties}</Properties></Blob>"


@pytest.mark.parametrize("has_soft_delete", [False, True])
def test_soft_delete_is_seen(azure, has_soft_delete):
    days = "<RemainingRetentionDays>6</RemainingRetentionDays>"
    deleted = listing_of(blob("probe", "<Deleted>true</Deleted>", days))
    rule = first(has_soft_delete, lambda request: "include=deleted" in request.url, deleted)
    with proxied(azure, rule) as proxy, opened(proxy.target) as store:
        write(store, {"probe": b"1"})
        why = store.backend.versions.try_delete("probe")
    assert why == ("it has soft delete, for about 6 more days" if has_soft_delete else None)


def test_only_previous_versions_are_purged(azure):
    prefix = azure.bucket_and_prefix()[1]
    current = "<VersionId>v2</VersionId><IsCurrentVersion>true</IsCurrentVersion>"
    versions = blob(f"{prefix}run/a", "<VersionId>v1</VersionId>"), blob(f"{prefix}run/a", current)

    def versioned(request):
        return Answer(202) if request.method == "DELETE" else listing_of(*versions)

    with proxied(azure, versioned) as proxy, opened(proxy.target) as store:
        assert [(each.key, each.size_bytes) for each in store.old_versions("run")] == [("run/a", 7)]
        store.purge("run")
    assert re.findall(r"DELETE \S+/run/a\?versionid=(\w+)", " ".join(proxy.seen)) == ["v1"]


def test_an_account_in_the_url_and_the_errors_of_a_missing_one():
    request = parse_request({}, run_options())
    target = locate("abfss://data@team.dfs.core.windows.net/run/7", request)
    assert (target.place, target.options) == ("az://data/run/7", {"account_name": "team"})
    with_a_key = servers.with_options(target, account_key="a2V5")
    assert account.account_of(with_a_key).url == "https://team.blob.core.windows.net"
    nameless = Target(name="", backend="azure", place="az://data")
    with pytest.raises(UsageError, match="names no storage account"):
        account.account_of(nameless)
    with pytest.raises(UsageError, match="cannot be read") as raised:
        account.account_of(servers.with_options(nameless, connection_string="hunter2-hunter2"))
    assert "hunter2" not in json.dumps(str(raised.value))
