import html
import os
import re
import subprocess
from datetime import UTC, datetime

import ckptbench
from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.schema import Slice
from ckptbench.commands.advise.advice import advise
from ckptbench.commands.advise.decision import to_decision_page
from ckptbench.commands.report.html import to_html
from ckptbench.report.html import overtime
from tests.support.command import ROOT
from tests.support.needs import program
from tests.support.results import failed, like_the_test, timed

HOSTILE = "</script><script>document.title='owned'</script><b>=1+1</b>"
OFFLINE = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr"
)


def chromium(tmp_path, text, action):
    page = tmp_path / "report.html"
    page.write_text(text)
    argv = [program("chromium"), *OFFLINE.split(), action, "--host-resolver-rules=MAP * ~NOTFOUND"]
    argv += ["--no-sandbox"] * (os.getuid() == 0)
    argv += [f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    done = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=120)
    assert "CONSOLE" not in done.stderr, done.stderr
    return done.stdout


def drawn(tmp_path, results):
    """The page after its scripts have run, less those scripts."""
    dom = chromium(tmp_path, to_html(results), "--dump-dom")
    return re.sub(r"<(script|style).*?</\1>", "", dom, flags=re.S)


def test_a_browser_draws_every_chart_of_real_results_offline(tmp_path):
    results = ckptbench.load_results(ROOT / "results/reference/local-sweep.json")
    dom = drawn(tmp_path, [*results, timed(1.0), timed(1.2)])
    sections = {re.search("<h2>(.*?)<", part)[1]: part for part in dom.split("<section>")[1:]}
    assert [title for title, part in sections.items() if 'class="trace ' in part] == [
        "Stall, save and load",
        "Over time",
        "Timeline of ranks",
        "Request latency",
        "Throughput over a sweep",
        "Trend",
    ]
    assert "cpu-stall" not in sections.get("Warnings", "")
    assert "torch 2." in sections["Environment"]


def test_the_first_screen_describes_the_system():
    results = ckptbench.load_results(ROOT / "results/reference/local-sweep.json")
    header = re.search("<header>.*</header>", to_html(results), re.S)[0]
    assert "Checkpoints of" in header and "Storage: ext4" in header
    assert re.search(r"Tested on 1 host with \d+ cores", header)


def test_buffered_bursts_never_chart_as_more_than_the_link():
    """A link of 40 MB/s, whose socket buffers take 13 MB at once in every fourth slice."""
    [case] = timed(concurrency=2, part_size_bytes=8 * 10**6, ranks=1).cases
    case.started_at = datetime.now(UTC)
    case.series = [
        Slice(start_s=n / 2, duration_s=0.5, written_bytes=(33, 20, 20, 7)[n % 4] * 10**6)
        for n in range(400)
    ]
    bars = overtime.of_one("a", case).data[0]["y"]
    assert len(bars) > 5 and 38 < min(bars) <= max(bars) <= 40


def test_one_chart_holds_the_saves_of_several_runs():
    [result] = ckptbench.load_results(ROOT / "results/reference/local-sweep.json")
    saves, loads = overtime.of_several({case.id: case for case in result.cases[:3]})
    assert [curve["name"] for curve in saves.data] == [case.id for case in result.cases[:3]]
    assert loads.title == "loads of all runs"


def test_users_text_stays_text_in_the_page_and_its_charts(tmp_path):
    result = timed(id=HOSTILE, target=HOSTILE)
    result.labels[HOSTILE] = HOSTILE
    dom = drawn(tmp_path, [result, failed(timed(id="bad"), HOSTILE)])
    assert "<title>Checkpoint storage report</title>" in dom
    assert f">{html.escape(HOSTILE, quote=False)}</text>" in dom
    assert f'class="bad">bad: failed: {html.escape(HOSTILE, quote=False)}' in dom


def test_a_decision_on_many_stores_prints_on_one_page(tmp_path):
    results = [
        timed(
            n + 1.0,
            id=f"{n}{s}",
            target=f"vendor-{n}{HOSTILE * (n == 1)}",
            strategy=s,
            device="cpu",
            scale=0.5,
        )
        for n in range(9)
        for s in ("sync", "async")
    ]
    for result in results:
        result.cases[0].storage.filesystem = "lustre"
    page = to_decision_page(advise(case_runs(results), like_the_test(1024, gpu_price=2.5)))
    assert HOSTILE not in page and "if it sustains" in page and "of the model&#39;s size" in page
    chromium(tmp_path, page, f"--print-to-pdf={tmp_path}/page.pdf")
    assert len(re.findall(rb"/Type\s*/Page\b", (tmp_path / "page.pdf").read_bytes())) == 1
