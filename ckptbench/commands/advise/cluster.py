"""The cluster that advice is for, and what checkpoints and failures cost it."""

import math
from typing import Annotated

from msgspec import Struct

from ckptbench.analysis.figures.interval import best_interval_s
from ckptbench.errors import UsageError
from ckptbench.options.option import Option
from ckptbench.options.values import DURATION, NUMBER, SIZE, Kind, positive, text, whole
from ckptbench.units import MB, parse_rate

GPU_HOURS_PER_FAILURE = 50_000
HOURS_A_MONTH = 730


def _store_limit(text: str) -> tuple[str, float]:
    name, _, rate = text.rpartition("=")
    if not (bytes_per_s := parse_rate(rate)):
        raise UsageError(f"'{text}' must be more than zero")
    return name.strip(), bytes_per_s


def _with_unit_below(least: float, kind: Kind, bare: str, usual: str) -> Kind:
    """Refuse a bare number that is too small to mean seconds or bytes."""

    def parse(text: str) -> float:
        value: float = kind.parse(text)
        number = text.strip()
        if value < least and number[-1] in "0123456789.":
            raise UsageError(
                f"{number} alone would be {bare}; give its unit, as in {number}{usual}"
            )
        return value

    return Kind(kind.metavar, parse)


_MTBF = _with_unit_below(1800, positive(DURATION), "seconds", "h")
_CHECKPOINT_SIZE = _with_unit_below(MB, SIZE, "bytes", "GB")
_PRICE = positive(Kind("PRICE", lambda text: NUMBER.parse(text.strip().lstrip("$"))))
_LIMIT = Kind("NAME=RATE", _store_limit)
ByStore = tuple[tuple[str, float], ...]


def _store_price(typed: str) -> tuple[str, float]:
    name, _, price = typed.rpartition("=")
    return name.strip(), NUMBER.parse(price.strip().lstrip("$"))


class Cluster(Struct, frozen=True, kw_only=True):
    gpus: Annotated[int, Option(whole(1, 10_000_000), "The number of GPUs in the job. Required.")]
    gpus_per_host: Annotated[
        int | None,
        Option(
            whole(1, 1024), "The GPUs in each host. Default: as in a recording or a test on GPUs."
        ),
    ] = None
    gpu_price: Annotated[
        float | None,
        Option(_PRICE, "The price of one GPU-hour, from which the monthly cost follows."),
    ] = None
    currency: Annotated[str, Option(text("NAME"), "The currency of the prices, such as EUR.")] = ""
    store_price: Annotated[
        ByStore,
        Option(
            Kind("NAME=PRICE", _store_price),
            "The monthly price of a target's storage. The ranking then uses the total cost. "
            "Repeatable.",
            repeat=True,
        ),
    ] = ()
    store_limit: Annotated[
        ByStore,
        Option(
            _LIMIT,
            "The total throughput that a vendor quotes, such as nfs=40GB/s. Repeatable.",
            repeat=True,
        ),
    ] = ()
    write_limit: Annotated[
        ByStore, Option(_LIMIT, "Like --store-limit, for writes only.", repeat=True)
    ] = ()
    read_limit: Annotated[
        ByStore, Option(_LIMIT, "Like --store-limit, for reads only.", repeat=True)
    ] = ()
    dirty_limit_bytes: Annotated[
        int | None,
        Option(SIZE, "The dirty data that a host's page cache may hold. Default: as in the test."),
    ] = None
    mtbf_s: Annotated[
        float | None,
        Option(
            _MTBF,
            "The whole job's mean time between failures. Default: 50,000 hours divided by --gpus.",
        ),
    ] = None
    restart_time_s: Annotated[
        float,
        Option(
            DURATION,
            "The time from a failure until the load begins. The start-up time of a recorded "
            "restart is added to it. Default: 10min.",
        ),
    ] = 600.0
    checkpoint_size_bytes: Annotated[
        int | None,
        Option(
            _CHECKPOINT_SIZE,
            "The size of the whole job's checkpoint. Default: the full size of the workload.",
        ),
    ] = None

    @property
    def mean_time_between_failures_s(self) -> float:
        return self.mtbf_s or GPU_HOURS_PER_FAILURE * 3600 / self.gpus


class Forecast(Struct, kw_only=True):
    cost_s: float
    """The training time that one checkpoint takes."""
    save_s: float
    load_s: float
    interval_s: float
    """The training time between two checkpoints."""
    goodput: float
    lost_gpu_hours_per_day: float
    cost_per_month: float | None = None
    """Of those hours, and of the store if it has a price."""

    @property
    def loss(self) -> float:
        """What choices are ranked by."""
        return self.cost_per_month or self.lost_gpu_hours_per_day


def forecast(
    cluster: Cluster,
    cost_s: float,
    save_s: float,
    load_s: float,
    *,
    store_price: float = 0.0,
    interval_s: float | None = None,
) -> Forecast:
    """With no interval given, reckon with Young's, which is never shorter than a save."""
    mtbf_s = cluster.mean_time_between_failures_s
    interval_s = interval_s or max(best_interval_s(cost_s, mtbf_s), save_s)
    kept = goodput(mtbf_s, interval_s, cost_s, save_s, cluster.restart_time_s + load_s)
    lost_gpus = (1 - kept) * cluster.gpus
    return Forecast(
        cost_s=cost_s,
        save_s=save_s,
        load_s=load_s,
        interval_s=interval_s,
        goodput=kept,
        lost_gpu_hours_per_day=lost_gpus * 24,
        cost_per_month=(
            cluster.gpu_price and lost_gpus * HOURS_A_MONTH * cluster.gpu_price + store_price
        ),
    )


def goodput(
    mtbf_s: float, interval_s: float, cost_s: float, save_s: float, recovery_s: float
) -> float:
    """Give the share of time that goes to training which is kept, where failures come at random.

    After a recovery, the k-th interval is kept if no failure comes before its save is durable. This
    is the sum of those chances, over the mean time from one recovery to the next.
    """
    period, lag = (interval_s + cost_s) / mtbf_s, max(save_s - cost_s, 0) + recovery_s
    return interval_s / mtbf_s * math.exp(-lag / mtbf_s - period) / -math.expm1(-period)
