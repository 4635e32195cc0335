"""Each command or config file that we print repeats the set-up that it came from."""

import re
import shlex
import tomllib

from ckptbench import load_results
from ckptbench.runner.sandbox import free_port
from tests.support.command import ONCE, TINY
from tests.support.link import behind_link
from tests.support.proxy import Answer, proxied
from tests.support.results import write
from tests.support.servers import contents, flags, store_at


def keys(target):
    return {
        "AWS_ACCESS_KEY_ID": target.options["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": target.options["secret_access_key"],
    }


def printed(text, start):
    [line] = {*re.findall(rf"{start}.*", text)}
    return shlex.split(line)


def test_the_clean_command_reaches_the_store_that_a_variable_named(cli, s3):

    def refusing_lists(request):
        is_listing = "list-type" in request.url and any("/step-" in each for each in proxy.seen)
        return Answer(403) if is_listing else None

    with proxied(s3, refusing_lists) as proxy:
        env = keys(s3) | {"AWS_ENDPOINT_URL": proxy.target.endpoint_url}
        options = ("--target", s3.place, "--storage-option", "addressing_style=path")
        done = cli("run", *options, *TINY, *ONCE, "--strategy", "sync", env=env, code=3)
        assert contents(s3)
        proxy.rule = lambda _: None
        nowhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
        cli(*printed(done.stderr, "(?<=run: )ckptbench clean")[1:], env=keys(s3) | nowhere)
    assert contents(s3) == {}


def test_the_restore_command_names_a_secret_and_holds_none(cli, s3):
    options = (*TINY, *ONCE, "--strategy", "sync", "--client", "obstore", "--keep-data")
    words = printed(cli("run", *flags(s3), *options).stderr, "ckptbench restore")
    assert "secret_access_key=..." in words
    filled = [f"{w[:-3]}{s3.options[w[:-4]]}" if w.endswith("=...") else w for w in words]
    [case] = cli(*filled[1:], "--json").json["cases"]
    assert case["config"]["client"] == "obstore" and case["loads"][0]["verified"]


def test_the_command_of_an_advice_plans_the_case_that_was_measured(cli, s3):
    (cli.folder / "my files.toml").write_text('[[files]]\ncount = 2\nsize = "64KiB"\n')
    with behind_link(s3) as one, behind_link(s3) as other:
        urls = f"endpoint_urls={one.endpoint_url},{other.endpoint_url}"
        reach = ("--storage-option", "region=us-east-1", "--storage-option", f"b-r2:{urls}")
        reach += ("--storage-option", f"slow:endpoint_url={one.endpoint_url}")
        places = ("--target", f"b-r2={s3.place}/b", "--target", f"slow={s3.place}/slow")
        tuning = ("--client", "obstore", "--concurrency", 3, "--part-size", "6MiB")
        work = ("--workload", "my files.toml", "--strategy", "sync", "--data", "zeros", *ONCE)
        done = cli("run", *places, *reach, *tuning, *work, "-o", "r.json", "--json", env=keys(s3))
    [result] = load_results(cli.folder / "r.json")
    for case, seconds in zip(result.cases, (1, 8), strict=True):
        case.saves[0].save_s = case.loads[0].load_s = seconds
    write(cli.folder / "r.json", result)

    advice = cli(
        "advise", "r.json", "--gpus", 64, "--gpus-per-host", 2, "--checkpoint-size", "1GB", "--json"
    ).json
    words = shlex.split(advice["break_even"]["command"])
    assert urls in words and "region=us-east-1" in words
    [planned] = cli("plan", *words[words.index("run") + 1 :], "--json").json["cases"]
    measured = done.json["cases"][0]["config"]
    sized_anew = dict.fromkeys(("seed", "size_per_rank_bytes", "iterations"))
    assert planned["config"] | sized_anew == measured | sized_anew


def test_a_diagnosis_keeps_the_encryption_key_and_the_address(cli, s3):
    def without_encryption(request):
        """MinIO has no key service here, so the probes' writes only seem to succeed."""
        if request.method == "PUT":
            with store_at(s3) as store:
                key = request.url.partition(s3.bucket_and_prefix()[1])[2]
                store.backend.put(key, memoryview(request.body))
            return Answer(200)
        return None

    with proxied(s3, without_encryption) as proxy:
        options = (*flags(proxy.target), "--storage-option", "sse_kms_key_id=alias/ours", *TINY)
        cli("diagnose", *options, "--time-limit", "1s", "-o", "tuned.toml")
    text = (cli.folder / "tuned.toml").read_text()
    config = tomllib.loads(text)
    for section in config.values():
        assert "sse_kms_key_id=alias/ours" in section["storage-option"]
        assert section["endpoint-url"] == proxy.target.endpoint_url
    [case] = cli("plan", "--config", "tuned.toml", "--json").json["cases"]
    assert (case["target"], case["config"]["strategy"]) == (s3.place, "sync")
    assert not any(secret in text for secret in keys(s3).values())
