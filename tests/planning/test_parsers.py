"""Whatever is typed or stored either parses, or gets an error of ours."""

import json
from contextlib import suppress

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptbench.analysis.gate.rules import Rules
from ckptbench.analysis.resultfile import decode_results
from ckptbench.errors import CkptbenchError, UsageError
from ckptbench.measure.manifest import Manifest, _checksum, decode_manifest
from ckptbench.planning.config import Config
from ckptbench.planning.needs import needs_of
from ckptbench.planning.option import options_of
from ckptbench.planning.request import drill_options, parse_request
from ckptbench.planning.targets import resolve_targets
from ckptbench.planning.workloads.catalog import load_workload
from ckptbench.report.exports import RESULT_FORMATS
from tests.support.results import on_hosts, timed

OPTIONS = drill_options() | options_of(Rules)
PIECES = [
    "1",
    "0",
    "-",
    ".",
    "e9",
    "GB",
    "ms",
    "%",
    ",",
    "=",
    ":",
    "/",
    "s3://",
    "slow:",
    "rank",
    "rate",
    "save_s",
    "<=",
    " ",
    "é",
    "\0",
    "~",
]
TYPED = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
VALUES = st.sampled_from([None, True, -1, 0, 10**30, 1.5, "", "../x", [], {}, [[]]])


def spoilt(document, data):
    """With one value, at any depth, replaced."""
    holder = document = json.loads(json.dumps(document))
    while True:
        key = data.draw(
            st.sampled_from(list(holder if isinstance(holder, dict) else range(len(holder))))
        )
        if not isinstance(holder[key], dict | list) or not holder[key]:
            holder[key] = data.draw(VALUES)
            return document
        holder = holder[key]


@settings(max_examples=1500)
@given(st.sampled_from([name for name in OPTIONS if name != "config"]), TYPED)
def test_an_option_is_taken_or_refused_by_name(name, text):
    try:
        request = parse_request({name: text}, OPTIONS)
    except UsageError as error:
        assert str(error).startswith("--")
    else:
        with suppress(UsageError):
            assert all(target.place for target in resolve_targets(request))


@settings(max_examples=500)
@given(st.sampled_from(["mixed", "llama-tiny", "mlperf-8b"]), st.data())
def test_a_manifest_is_refused_or_plans_only_files_inside_its_folder(name, data):
    config = Config(ranks=8)
    manifest = Manifest(
        step=1, config=config, work=load_workload(name).resolve(config), files={"a": 1}
    )
    document = msgspec.json.decode(msgspec.json.encode(manifest))
    document["work"] = spoilt(document["work"], data)
    with suppress(CkptbenchError):
        read = decode_manifest(json.dumps(document | {"sha256": _checksum(document)}).encode(), "m")
        assert needs_of(read.config, read.work).space_bytes >= 0
        assert all(".." not in file.name.split("/") for file in read.work.files_of(0))


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_result_is_refused_or_exports(data):
    document = msgspec.to_builtins(on_hosts(timed(), 2), str_keys=True)
    document["cases"] = spoilt(document["cases"], data)
    with suppress(UsageError):
        results = decode_results(json.dumps(document), "r")
        assert all(
            isinstance(each.render(results), str) for each in RESULT_FORMATS if each.name != "html"
        )
