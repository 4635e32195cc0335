"""What each stack offers for faster saves and resumes. None of it gives durability up."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptbench.analysis.schema import Tunables
from ckptbench.planning.config import Config
from ckptbench.specs.engines import ENGINES
from ckptbench.specs.stores import S3, client_for
from ckptbench.units import MIB

_SMALL_BLOCK_BYTES, _LARGE_BLOCK_BYTES = 8 * MIB, 200 * MIB
_SHARDS = "The checkpoint is then in shards, which other tools must merge first."
_LINK = "Keep two checkpoints, as it deletes the older before it moves the link."
_SNAPSHOT = "Each rank holds a copy of its state in host memory while it is written."


class Offer(NamedTuple):
    name: str
    settings: Tunables
    lines: tuple[str, ...]
    price: str = ""


def offers(job: Config, now: Callable[[], Config]) -> Iterator[Offer]:
    """Yield them one by one. `now` gives the settings with all that has been kept so far."""
    if job.engine == "lightning":
        yield from _of_lightning(job)
    if job.engine in _SHARDING and job.layout == "rank0" and job.ranks > 1:
        if ENGINES["dcp"].is_installed:
            settings: Tunables = {"engine": "dcp", "strategy": "sync"}
            yield Offer("sharding", settings, _SHARDING[job.engine], _SHARDS)
    elif job.engine in ("torch", "safetensors") and job.strategy_spec.blocks:
        settings = {"engine": "dcp", "strategy": "async"}
        yield Offer("a background save", settings, _DCP_FOR_PLAIN, f"{_SNAPSHOT} {_SHARDS}")
    if job.engine == "dcp":
        yield from _of_dcp(now)
    if job.engine == "megatron" and job.strategy_spec.blocks:
        yield Offer("a background save", {"strategy": "async"}, _MEGATRON_ASYNC, _SNAPSHOT)
    if now().client_spec.is_for_frameworks and job.store_kind is S3:
        yield from _of_s3fs()


def _of_lightning(job: Config) -> Iterator[Offer]:
    if job.save_last and job.store_kind.is_file_system:
        lines: tuple[str, ...] = ('ModelCheckpoint(..., save_last="link")',)
        yield Offer("a link for last.ckpt", {"save_last": False}, lines, _LINK)
    if job.strategy_spec.blocks and not job.sync_in_stall:
        lines = (
            "from lightning.pytorch.plugins.io import AsyncCheckpointIO",
            "Trainer(..., plugins=[AsyncCheckpointIO()])",
        )
        price = f"{_SNAPSHOT} Keep two checkpoints, as it deletes the older before that ends."
        yield Offer("a background save", {"strategy": "async"}, lines, price)


def _of_dcp(now: Callable[[], Config]) -> Iterator[Offer]:
    config = now()
    connector = client_for(S3, "s3torchconnector")
    if config.store_kind is S3 and config.client != connector.name and connector.is_installed:
        lines: tuple[str, ...] = (
            "from s3torchconnector.dcp import S3StorageReader, S3StorageWriter",
            "dcp.save(state, storage_writer=S3StorageWriter(region, url))  # or async_save",
            "dcp.load(state, storage_reader=S3StorageReader(region, url))",
        )
        price = "For a store other than AWS's, set AWS_ENDPOINT_URL."
        yield Offer("AWS's connector", {"client": connector.name}, lines, price)
    threads = 4 * now().dcp_threads
    writer = "FileSystemWriter(folder" if config.store_kind.is_file_system else "FsspecWriter(url"
    if now().client == connector.name:
        writer = "S3StorageWriter(region, url"
    lines = (f"dcp.save(state, storage_writer={writer}, thread_count={threads}))  # or async_save",)
    price = "DCP loses a writer thread's error, so check each checkpoint's files."
    yield Offer(f"{threads} writer threads", {"dcp_threads": threads}, lines, price)
    if not now().dcp_plan_cache:
        lines = ("dcp.save(..., planner=DefaultSavePlanner(enable_plan_caching=True))",)
        yield Offer("the plan cache", {"dcp_plan_cache": True}, lines)
    if now().strategy_spec.blocks:
        lines = (
            "if saving: saving.result()",
            'saving = dcp.async_save(state, ..., process_group=dist.new_group(backend="gloo"))',
        )
        yield Offer("a background save", {"strategy": "async"}, lines, _SNAPSHOT)
    if now().strategy == "async":
        lines = ("dcp.async_save(..., async_checkpointer_type=AsyncCheckpointerType.PROCESS)",)
        price = "The first save takes seconds longer, and the copy needs room in /dev/shm."
        yield Offer("a writer process", {"strategy": "async-process"}, lines, price)
    if not now().strategy_spec.blocks and now().dcp_stager == "fresh":
        config = now()
        on_gpu, shares = config.device == "cuda", config.strategy_spec.needs_process
        lines = (
            f"stager = DefaultStager(StagingOptions({on_gpu}, {shares}, False, {on_gpu}))  # once",
            "dcp.async_save(..., async_stager=stager)",
        )
        price = "The copy stays in host memory between saves."
        yield Offer("a reused stager", {"dcp_stager": "reused"}, lines, price)


def _of_s3fs() -> Iterator[Offer]:
    def setting(option: str) -> tuple[str, ...]:
        return (f'fsspec.config.conf.setdefault("s3", {{}}).update({option})',)

    yield Offer("no read-ahead", {"fsspec_cache": "none"}, setting('default_cache_type="none"'))
    for name, size_bytes in (("smaller", _SMALL_BLOCK_BYTES), ("larger", _LARGE_BLOCK_BYTES)):
        lines = setting(f"default_block_size={size_bytes // MIB} * 2**20")
        yield Offer(f"{name} blocks", {"part_size_bytes": size_bytes}, lines)


_DCP_FOR_PLAIN = (
    "if saving: saving.result()",
    "saving = torch.distributed.checkpoint.async_save(state, checkpoint_id=folder)",
)
_MEGATRON_ASYNC = (
    "queue.maybe_finalize_async_calls(blocking=True)",
    "queue.schedule_async_request(dist_checkpointing.save(..., async_sharded_save=True))",
)
_BY_DCP = ("fully_shard(model)", "torch.distributed.checkpoint.save(state, checkpoint_id=folder)")
_SHARDING = {
    "trainer": (
        'TrainingArguments(..., fsdp=True, fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"})',
    ),
    "lightning": ('Trainer(..., strategy=FSDPStrategy(state_dict_type="sharded"))',),
    "torch": _BY_DCP,
    "safetensors": _BY_DCP,
}
