"""MLPerf Storage's checkpoint workloads: the same bytes in the same number of files."""

from collections.abc import Iterator

from msgspec import structs

from ckptbench.errors import UsageError
from ckptbench.workloads.llama import TransformerSizes
from ckptbench.workloads.parallel import stage_of_block
from ckptbench.workloads.shards import MAX_RANKS, FilePlan, Shard, Work
from ckptbench.workloads.tables import Positive, read_table

SCHEDULE = {"strategy": ("sync",), "iterations": 10, "warmup": 0, "interval_s": (5.0,)}
"""Ten blocking saves, five seconds apart, and then ten loads. A setting that sweeps is a tuple."""

Part = tuple[str, dict[str, int]]
"""A layer, or the embedding, last norm or head: its name, and its tensors' elements."""


class _Table(TransformerSizes, frozen=True):
    """The `[mlperf]` table of a workload file."""

    tp: Positive
    pp: Positive
    dp: Positive
    zero: Positive


class MlperfWork(Work, frozen=True, kw_only=True, tag="mlperf"):
    """The files of an MLPerf Storage model. Every division rounds down, as in MLPerf's code."""

    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tp: int
    pp: int
    dp: int
    zero: int
    scale: float = 1.0

    @classmethod
    def parse(cls, table: object) -> "MlperfWork":
        values = structs.asdict(read_table(table, _Table))
        return mlperf_work(**values)

    def __post_init__(self) -> None:
        if self.zero not in (1, 3) or not self.pp <= self.layers <= 10_000:
            raise UsageError("zero must be 1 or 3, and layers from pp to 10,000")
        if self.world_size > MAX_RANKS:
            raise UsageError(f"it is past the limit of {MAX_RANKS:,} ranks")

    def played_by(self, ranks: int, world: int, scale: float) -> "MlperfWork":
        """Fit it to a job of `world` ranks, by changing the number of data-parallel ranks."""
        dp, spare = divmod(world, self.tp * self.pp)
        if spare:
            raise UsageError(f"{world} ranks are no multiple of its TP {self.tp} × PP {self.pp}")
        return structs.replace(self, ranks=ranks, dp=dp, scale=scale)

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    def parameters(self) -> int:
        return self._scaled(self._full_parameters)

    def files_of(self, rank: int) -> list[FilePlan]:
        writer = rank if self.zero == 3 else rank % (self.tp * self.pp)
        parts = {
            part: tuple(
                _flat(f"rank{writer}.{part}.{name}", "bfloat16", elements)
                for name, elements in sizes.items()
            )
            for part, sizes in self._parts(rank // self.tp % self.pp)
        }
        if self._has_one_model_file:
            parts = {"model": tuple(shard for shards in parts.values() for shard in shards)}
        states = ("master", "exp_avg", "exp_avg_sq")
        optimizer = (
            _flat(f"rank{rank}.{state}", "float32", self._optimizer_elements) for state in states
        )
        return [
            *(FilePlan(f"rank-{writer:05}/{part}", writer, parts[part]) for part in parts),
            FilePlan(f"rank-{rank:05}/optimizer", rank, tuple(optimizer)),
        ]

    def payload_bytes(self) -> int:
        elements = sum(sum(sizes.values()) for parts in self._written() for _, sizes in parts)
        return 2 * elements + 12 * self._optimizer_elements * self.ranks

    def loaded_bytes(self) -> int:
        stages = [
            sum(sum(sizes.values()) for _, sizes in self._parts(stage)) for stage in range(self.pp)
        ]
        elements = sum(stages[rank // self.tp % self.pp] for rank in range(self.ranks))
        return 2 * elements + 12 * self._optimizer_elements * self.ranks

    def file_count(self) -> int:
        model_files = (1 if self._has_one_model_file else len(parts) for parts in self._written())
        return self.ranks + sum(model_files)

    def heaviest_ranks(self) -> list[int]:
        return [rank for rank in {0, (self.pp - 1) * self.tp} if rank < self.ranks]

    def _written(self) -> Iterator[list[Part]]:
        """Yield the model's parts for each rank that writes them."""
        stages = [list(self._parts(stage)) for stage in range(self.pp)]
        writers = self.ranks if self.zero == 3 else min(self.ranks, self.tp * self.pp)
        return (stages[rank // self.tp % self.pp] for rank in range(writers))

    def _parts(self, stage: int) -> Iterator[Part]:
        hidden, ffn = self.hidden, self.ffn
        shares = self.dp if self.zero == 3 else 1
        norm = self._scaled(hidden // shares)

        def split(elements: int) -> int:
            return self._scaled(elements // self.tp // shares)

        layer = {
            "input_norm": norm,
            "qkv": split(self._qkv),
            "dense": split(hidden * hidden),
            "post_attention_norm": norm,
            "up": split(2 * hidden * ffn),
            "down": split(hidden * ffn),
        }
        if stage == 0:
            yield "embedding", {"weight": split(hidden * self.vocabulary)}
        for number in range(self.layers):
            if stage_of_block(number, self.layers, self.pp) == stage:
                yield f"layer-{number:03}", layer
        if stage == self.pp - 1:
            yield "norm", {"weight": norm}
            yield "head", {"weight": split(hidden * self.vocabulary)}

    @property
    def _has_one_model_file(self) -> bool:
        return self.zero == 3

    @property
    def _qkv(self) -> int:
        return self.hidden * (self.hidden + 2 * (self.hidden // self.heads) * self.kv_heads)

    @property
    def _full_parameters(self) -> int:
        hidden = self.hidden
        layer = 2 * hidden + self._qkv + hidden * hidden + 3 * self.ffn * hidden
        return 2 * self.vocabulary * hidden + hidden + self.layers * layer

    @property
    def _optimizer_elements(self) -> int:
        return self._scaled(self._full_parameters // self.world_size + 5 * self.hidden)

    def _scaled(self, elements: int) -> int:
        return elements if self.scale == 1 else max(1, round(elements * self.scale))


class Zero1Work(MlperfWork, frozen=True, kw_only=True, tag="mlperf-zero1"):
    """As in DLIO, only the first replica reads the model's files.

    Kept checkpoints whose plan is an `MlperfWork` with `zero` 1 have every replica read them.
    """

    def files_of(self, rank: int) -> list[FilePlan]:
        return [file for file in super().files_of(rank) if file.writer == rank]

    def loaded_bytes(self) -> int:
        return self.payload_bytes()

    @property
    def _has_one_model_file(self) -> bool:
        return self.pp == 1


def is_mlperf_preset(workload: str) -> bool:
    return workload in ("mlperf-8b", "mlperf-70b", "mlperf-405b", "mlperf-1t")


def mlperf_work(**sizes: int) -> MlperfWork:
    kind = MlperfWork if sizes["zero"] == 3 else Zero1Work
    return kind(ranks=sizes["tp"] * sizes["pp"] * sizes["dp"], **sizes)


def _flat(name: str, dtype: str, elements: int) -> Shard:
    return Shard.whole(name, dtype, (elements,))
