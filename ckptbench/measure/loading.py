"""One cold load: evict and spoil, read against the clock, then verify."""

import time
from contextlib import suppress

from msgspec import structs

from ckptbench import host
from ckptbench.analysis.schema import Load, RankLoad
from ckptbench.errors import DataError, MissingError
from ckptbench.measure.bench import Bench
from ckptbench.planning.image import payload_bytes

_READS = ("read", "get")


def load(bench: Bench, step: int) -> None:
    link, folder = bench.link, bench.checkpoints.folder(step)
    cached_bytes = 0
    with link.working(f"preparing to load step {step}"):
        bench.state.spoil()
        with suppress(MissingError):  # The read names the file.
            cached_bytes = bench.store.evict([f"{folder}/{n}" for n in bench.engine.names_read()])
    link.meter.take()
    fetched_bytes = host.device_read_bytes()

    start_s = bench.group.clock()
    start_cpu_s = time.process_time()
    with link.working(f"loading step {step}"):
        problems = _read(bench, folder)
    done_s, cpu_s = time.monotonic() - start_s, time.process_time() - start_cpu_s
    load_s = bench.group.clock() - start_s

    tally = link.meter.take()
    own = RankLoad(
        rank=bench.rank,
        start_s=start_s - bench.origin_s,
        done_s=done_s,
        payload_bytes=payload_bytes(bench.state.layout.files),
        cpu_s=cpu_s,
        requests=tally.count,
        retries=tally.retries,
        read_bytes=sum(entry.size_bytes for entry in tally.requests if entry.op in _READS),
        device_read_bytes=host.device_read_bytes() - fetched_bytes,
        cached_bytes=cached_bytes,
    )
    with link.working(f"verifying step {step}"):
        problems = problems or _verify(bench, step)
    problems = {name: why for part in bench.group.gather(problems) for name, why in part.items()}
    if collected := bench.collect("load", own, tally):
        ranks, sample = collected
        read_bytes = sum(rank.read_bytes for rank in ranks)
        result = Load(
            step=step, load_s=load_s, verified=not problems, read_bytes=read_bytes, ranks=ranks
        )
        link.report(structs.replace(sample, load=result, problems=problems))


def _read(bench: Bench, folder: str) -> dict[str, str]:
    try:
        bench.engine.read(folder)
    except (MissingError, DataError) as error:
        return {f"rank {bench.rank}": str(error)}
    return {}


def _verify(bench: Bench, step: int) -> dict[str, str]:
    wrong = {
        bench.engine.file_name(file): f"the tensor {shard.name} differs at byte {index:,}"
        for file, shard, index in bench.state.wrong_tensors(step)
    }
    return wrong | bench.engine.problems()
