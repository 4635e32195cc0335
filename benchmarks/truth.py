"""What ckptbench reports, where the right answer is known beforehand."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.harness import ONE_RANK, ONE_SAVE, RATES, Figures, Row, Setup, need, rates, run_case
from ckptbench.planning.targets import Target
from tests.support import servers
from tests.support.link import behind_link

_LINK_MB_S, _DELAY_MS, _SLOW_MB_S = 10, 100, 10


def known_answers(setup: Setup) -> Iterator[Row]:
    """A link of a known rate, a known delay, one slow rank, and the kernel's count of reads."""
    need("minio")
    with servers.s3("/dev/shm") as near:  # The link would idle while the server syncs to a disk.
        yield from _rate(setup, near)
        yield _delay(setup, near)
    slowed = ("--ranks", 4, "--strategy", "sync", "--inject", f"slow:rank=2,rate={_SLOW_MB_S}")
    case = run_case(
        "--target",
        setup.folder,
        "--workload",
        "mb",
        "--size-per-rank",
        "20MB",
        *slowed,
        "--iterations",
        1,
    )
    seconds = case["summary"]["save_s"]["median"]
    yield Row(
        "one slow rank of 4, `save_s`", "its bytes over its rate", seconds, 20 / _SLOW_MB_S, 1, 1.1
    )
    for engine in ("native", "torch"):
        case = run_case("--target", setup.folder, "--engine", engine, *ONE_SAVE)
        sizes = case["loads"][0]["ranks"][0]["device_read_bytes"] / 1e6, case["payload_bytes"] / 1e6
        yield Row(f"a cold `{engine}` load, MB from the device", "its payload", *sizes, 1, 1.05)


def _rate(setup: Setup, near: Target) -> Iterator[Row]:
    with behind_link(near, rate=_LINK_MB_S * 1e6) as target:
        work = (*servers.flags(target), "--workload", "gb", "--iterations", 1, "--warmup", 0)
        contenders = {
            f"{ranks} × `{strategy}`": partial(
                rates,
                *work,
                "--size-per-rank",
                f"{36 // ranks}MB",
                "--ranks",
                ranks,
                "--strategy",
                strategy,
            )
            for ranks, strategy in product((1, 4), ("sync", "async"))
        }
        medians = setup.in_turns(contenders, 1)
    for name, figure in product(contenders, RATES):
        yield Row(f"{name}, {figure}", "the link", medians.of(name, figure), _LINK_MB_S, 0.97, 1.03)


def _delay(setup: Setup, near: Target) -> Row:
    def latency(delay_ms: float) -> Figures:
        work = ("--workload", "gb", "--size-per-rank", "4KiB", "--step-time", 0, *ONE_RANK)
        with behind_link(near, delay_s=delay_ms / 1000) as target:
            case = run_case(*servers.flags(target), *work, "--strategy", "sync", "--iterations", 9)
        return {each["op"]: 1000 * each["p50_s"] for each in case["summary"]["latencies"]}

    medians = setup.in_turns({"near": partial(latency, 0), "far": partial(latency, _DELAY_MS)}, 1)
    rise = medians.of("far", "get") - medians.of("near", "get")
    return Row("rise of `get` p50, ms", "the added delay", rise, _DELAY_MS, 0.95, 1.05)
