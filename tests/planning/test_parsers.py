"""Whatever is typed or stored either parses, or gets an error of ours."""

import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptbench.analysis.resultfile import decode_results
from ckptbench.checkpoints.manifest import Manifest, _checksum, decode_manifest
from ckptbench.commands.gate.rules import Rules
from ckptbench.commands.report.formats import formats_of
from ckptbench.errors import CkptbenchError, UsageError
from ckptbench.options.option import options_of
from ckptbench.planning.config import Config
from ckptbench.planning.needs import needs_of
from ckptbench.planning.request import drill_options, parse_request
from ckptbench.planning.targets import resolve_targets
from ckptbench.workloads.catalog import load_workload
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


def test_an_option_is_taken_or_refused_by_name():
    taken, refused = set(), set()

    @settings(max_examples=1000)
    @given(st.sampled_from([name for name in OPTIONS if name != "config"]), TYPED)
    def check(name, text):
        try:
            request = parse_request({name: text}, OPTIONS)
        except UsageError as error:
            assert str(error).startswith("--")
            refused.add(name)
        else:
            taken.add(name)
            with suppress(UsageError):
                assert all(target.place for target in resolve_targets(request))

    check()
    assert len(taken) > len(OPTIONS) / 4 and len(refused) > len(OPTIONS) / 2


@given(st.integers(1, 10**5), st.sampled_from(["", " "]), st.sampled_from([str.upper, str.lower]))
def test_a_sound_value_is_read_however_it_is_spelt(number, space, case):
    typed = {"size-per-rank": f"{number}{space}MiB", "interval": f"{number}{space}ms"}
    typed |= {"ranks": f"{space}{number},{space}1", "strategy": "Async_Process"}
    settings = parse_request({case(k): case(v) for k, v in typed.items()}, OPTIONS).settings
    assert settings == {
        "size_per_rank_bytes": (number * 2**20,),
        "interval_s": (number / 1000,),
        "ranks": tuple(dict.fromkeys((number, 1))),
        "strategy": ("async-process",),
    }


@pytest.mark.parametrize("name", ["mixed", "llama-tiny", "mlperf-8b"])
def test_a_manifest_is_refused_or_plans_only_files_inside_its_folder(name):
    config, outcomes = Config(ranks=8), set()
    work = load_workload(name).resolve(config)
    sound = msgspec.to_builtins(Manifest(step=1, config=config, work=work, files={"a": 1}))

    def decoded(document):
        return decode_manifest(json.dumps(document | {"sha256": _checksum(document)}).encode(), "m")

    @settings(max_examples=120)
    @given(st.data())
    def check(data):
        try:
            read = decoded(sound | {"work": spoilt(sound["work"], data)})
        except CkptbenchError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert needs_of(read.config, read.work).space_bytes >= 0
            assert all(".." not in file.name.split("/") for file in read.work.files_of(0))

    check()
    assert decoded(sound).work == work and outcomes == {"read", "refused"}


def test_a_damaged_result_is_refused_or_exports():
    sound, outcomes = msgspec.to_builtins(on_hosts(timed(), 2), str_keys=True), set()

    @settings(max_examples=300)
    @given(st.data())
    def check(data):
        try:
            results = decode_results(
                json.dumps(sound | {"cases": spoilt(sound["cases"], data)}), "r"
            )
        except UsageError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            texts = {f.name: f.render(results) for f in formats_of("run") if f.name != "html"}
            assert len(decode_results(texts["json"], "r")[0].cases) == 1

    check()
    assert outcomes == {"read", "refused"}
